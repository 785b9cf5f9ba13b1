"""What the tests of data share. They use the byte tokenizer, whose tokens can be read back as text."""

import csv
import io
import json

from minigpt.data import prepare, prepare_scored
from minigpt.data.vocabularies import byte_tokenizer
from minigpt.settings import DataSettings, SourceSettings

BYTES = byte_tokenizer()


def texts_of(store):
    return [bytes(store.document(i)[1:].tolist()).decode() for i in range(store.documents)]


def documents_in(source, **settings):
    return texts_of(prepare_scored(str(source), SourceSettings(**settings), BYTES)[1])


def split(source, **settings):
    """The documents that are trained on, and those that are validated on."""
    corpus = prepare(DataSettings(data=str(source), tokenizer="byte", **settings))
    return [texts_of(corpus.train), texts_of(corpus.val)]


def saved(path, content):
    """Write text or bytes as they are, and any other items as JSON Lines."""
    if not isinstance(content, str | bytes):
        content = json_lines(content)
    if isinstance(content, str):
        content = content.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(rows, **dialect):
    output = io.StringIO()
    csv.writer(output, lineterminator="\n", **dialect).writerows(rows)
    return output.getvalue()
