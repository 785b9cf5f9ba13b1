"""Data sets on the Hugging Face hub, or in a folder laid out like one, streamed through `datasets`."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, starmap
from pathlib import Path
from typing import Any

from minigpt.data.cache import digest, workspace
from minigpt.data.columns import as_text, record_texts
from minigpt.data.folders import content_key, visible_files
from minigpt.data.texts import Piece, Texts, batches, limited
from minigpt.support.errors import Damaged, UserError, note, warn
from minigpt.support.files import cache_folder, read_json, write_atomically, write_json

DEFAULT_MEGABYTES = 1000.0  # read of each split, without --max-data-mb
PART_CHARACTERS = 2_000_000  # a download is cached in parts of about this size
SPLIT_NAMES = {"valid": "validation", "val": "validation", "dev": "validation"}
WIKITEXT_TITLE = re.compile(r" ?= [^=].* =\s*")  # a section has two or more equals signs


@dataclass(frozen=True)
class HubSet:
    """A data set on the hub. What it reads is cached, so another tokenizer needs no second download."""

    dataset: str
    config: str | None
    text_column: str | None
    max_data_mb: float | None

    @property
    def megabytes(self) -> float:
        return float(self.max_data_mb or DEFAULT_MEGABYTES)

    def key(self) -> str:
        """Hash what decides the text: the name and the settings, and for a local folder its files too."""
        content = None
        if Path(self.dataset).is_dir():
            content = content_key(visible_files(Path(self.dataset)))
        return digest(self.dataset, self.config, self.text_column, self.megabytes, content)

    def splits(self) -> list[str]:
        """Ask for the names of the splits once, and keep them in the cache."""
        path = self._downloads / "splits.json"
        with suppress(Damaged, KeyError):
            return read_json(path)["splits"]
        with self._explaining_failure():
            splits = list(self._streams())
        self._downloads.mkdir(parents=True, exist_ok=True)
        write_json(path, {"splits": splits})
        return splits

    def read(self, split: str) -> Texts:
        """Copy one split up to the size limit, with a document for each row or WikiText article."""
        rows = self._rows(split)
        pieces: Iterator[Piece] = map(Piece, filter(str.strip, rows))
        if self.config and self.config.startswith("wikitext-"):
            pieces = _wikitext_articles(rows)
        with workspace(digest(self._downloads.name, split)):  # so that two runs do not both download it
            texts = Texts.write(limited(pieces, self.megabytes))
        if texts.size() > self.megabytes * 1e6 - 4:  # a character at the limit has up to 4 bytes
            warn(
                f"using the first {self.megabytes:g} MB of {self.dataset} ({split}). --max-data-mb sets this."
            )
        return texts

    @cached_property
    def _downloads(self) -> Path:
        return cache_folder() / "downloads" / self.key()

    def _rows(self, split: str) -> Iterator[str]:
        """Give the text of each row: from the cache as far as that goes, and then from the stream.

        The cache has them in parts, each named after its first row, and an empty part marks the end. A part
        also holds the stream's state, from which a download resumes. zlib's checksum shows any damage.
        """
        folder = self._downloads / split
        count = 0
        state = None
        with suppress(OSError, zlib.error):
            while True:
                texts, state = json.loads(zlib.decompress((folder / f"{count}.part").read_bytes()))
                if not texts:
                    return
                count += len(texts)
                yield from texts

        note(f"Reading the {split} split of {self.dataset}")
        folder.mkdir(parents=True, exist_ok=True)
        with self._explaining_failure():
            stream = self._streams()[split]
            if stream.features:
                stream = stream.decode(False)  # sound and images stay as they are
            if state:
                stream.load_state_dict(state)
            records = ((f"{self.dataset}, {split} row {n}", row) for n, row in enumerate(stream, count + 1))
            rows = map(Piece, starmap(as_text, record_texts(records, self.text_column)))
            for part in chain(batches(rows, min(PART_CHARACTERS, self.megabytes * 1e6)), [[]]):
                texts = [row.text for row in part]
                content = json.dumps([texts, stream.state_dict()]).encode()
                write_atomically(folder / f"{count}.part", zlib.compress(content, level=1))
                count += len(texts)
                yield from texts

    def _streams(self) -> dict[str, Any]:
        """Open a stream for each split. One that is called `valid` or `dev` goes by the usual name."""
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even a local folder is reported to the hub
        streams = datasets.load_dataset(self.dataset, self.config, streaming=True)
        if "validation" in streams:
            return streams
        return {SPLIT_NAMES.get(name, name): stream for name, stream in streams.items()}

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        """Turn any error of `datasets` into one message with a remedy."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # `datasets` passes on the errors of a dozen libraries
            reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
            remedy = (
                "Check the name (hf:ID or hf:ID:CONFIG), the network and HF_HUB_OFFLINE. "
                "The default corpus, --data sotu, needs no network."
            )
            if Path(self.dataset).is_dir():
                remedy = "Check its files, or name the folder without hf: to have minigpt read them."
            raise UserError(f"cannot read the data set {self.dataset}: {reason}. {remedy}") from error


def _wikitext_articles(rows: Iterable[str]) -> Iterator[Piece]:
    """Join WikiText's rows, which are lines, into articles. Each starts at a title between blank lines."""
    # The hub stores the blank lines of the original files, " \n", as empty rows.
    lines = (row.removesuffix("\n") + "\n" if row.strip() else " \n" for row in rows)
    previous = " \n"
    started = False
    for line, following in pairwise(chain(lines, [" \n"])):
        # The blank lines tell a title from a table's legend, such as " = Won ; L = ".
        is_title = previous.isspace() and following.isspace() and bool(WIKITEXT_TITLE.fullmatch(line))
        if started or not line.isspace():
            yield Piece(line, starts_document=is_title or not started)
            started = True
        previous = line
