"""Tokenise a whole corpus quickly, and in constant memory."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from minigpt.data.cache import write_store
from minigpt.data.texts import Piece, Texts, batches
from minigpt.data.tokenizer import Tokenizer, list_characters
from minigpt.settings import SourceSettings
from minigpt.support.errors import errors_in, warn

BATCH_CHARACTERS = 1 << 18
MEMO_BYTES = 64_000_000
MEMO_BYTES_PER_WORD = 150  # what Python spends on one entry, beside its content

# A word and the white space before it, with white space as the regex of ByteLevel defines it.
SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
WORD = re.compile(f"[{SPACE}]*+[^{SPACE}]++|[{SPACE}]++")


def store_texts(texts: Texts, name: str, tokenizer: Tokenizer, settings: SourceSettings, work: Path) -> str:
    """Put the tokens of the source `name` in the cache, and return the fingerprint of their store."""
    with errors_in(name):
        return write_store(_encoded(texts, tokenizer, settings.drop_unknown), tokenizer.dtype, work)


def _encoded(texts: Texts, tokenizer: Tokenizer, drop_unknown: bool) -> Iterator[tuple[bytes, bool]]:
    """Give (packed ids, whether they start a document) for all the text."""
    from tqdm import tqdm

    pieces = texts.pieces()
    if drop_unknown:
        pieces = _known_only(pieces, tokenizer)
    encode = WordMemo(tokenizer).encode
    if not _keeps_words_apart(tokenizer):
        encode = partial(_encode_whole, tokenizer)
    start = _pack(tokenizer, [tokenizer.start_id])
    with tqdm(desc="Tokenising", total=texts.size(), unit="B", unit_scale=True, delay=3, leave=False) as bar:
        for batch in batches(pieces, BATCH_CHARACTERS):
            for piece, ids in zip(batch, encode(batch), strict=True):
                if piece.starts_document:
                    ids = start + ids
                yield ids, piece.starts_document
            bar.update(sum(len(piece.text.encode()) for piece in batch))


def _pack(tokenizer: Tokenizer, ids: list[int]) -> bytes:
    return array(tokenizer.dtype.char, ids).tobytes()


def _known_only(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Leave out the characters that the tokenizer lacks, and say so at the end."""
    dropped: Counter[str] = Counter()
    for text, starts_document in pieces:
        for character in tokenizer.unknown_among(set(text)):
            dropped[character] += text.count(character)
            text = text.replace(character, "")
        yield Piece(text, starts_document)
    if dropped:
        characters = list_characters(sorted(dropped))
        warn(f"leaving out {dropped.total():,} characters that the tokenizer lacks: {characters}.")


class WordMemo:
    """Most words have occurred before, and looking one up is many times faster than tokenising it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.ids_of: dict[str, bytes] = {}
        self.size = 0

    def encode(self, batch: list[Piece]) -> list[bytes]:
        if self.size > MEMO_BYTES:
            self.ids_of.clear()
            self.size = 0
        words_of_pieces = [WORD.findall(piece.text) for piece in batch]
        new = list(set().union(*words_of_pieces).difference(self.ids_of))
        for word, ids in zip(new, self.tokenizer.encode_batch(new), strict=True):
            self.ids_of[word] = packed = _pack(self.tokenizer, ids)
            self.size += MEMO_BYTES_PER_WORD + len(word) + len(packed)
        return [b"".join(map(self.ids_of.__getitem__, words)) for words in words_of_pieces]


def _keeps_words_apart(tokenizer: Tokenizer) -> bool:
    """The memo needs a word to have the same tokens wherever it stands, as in bpe, byte, char and GPT-2."""
    spec = json.loads(tokenizer.to_json())
    if spec["normalizer"] or not all(token["special"] for token in spec["added_tokens"]):
        return False
    splitter = spec["pre_tokenizer"]
    if splitter is None:
        return spec["model"].get("merges") == []
    return splitter["type"] == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]


def _encode_whole(tokenizer: Tokenizer, batch: list[Piece]) -> list[bytes]:
    """SentencePiece marks the start of a text, so a piece from further in gets a lead-in to take the mark."""
    encoded = tokenizer.encode_batch([_lead_in(piece) + piece.text for piece in batch])
    packed = []
    for piece, ids in zip(batch, encoded, strict=True):
        if not piece.starts_document:
            lead_ids = tokenizer.encode(_lead_in(piece))
            if ids[: len(lead_ids)] == lead_ids:
                ids = ids[len(lead_ids) :]
            else:  # the lead-in has merged with the text
                ids = tokenizer.encode(piece.text)
        packed.append(_pack(tokenizer, ids))
    return packed


def _lead_in(piece: Piece) -> str:
    if piece.starts_document:
        return ""
    if piece.text[:1].isspace():
        return "a"
    return "\n"
