"""Tokenise a whole corpus quickly, and in constant memory.

Text arrives in pieces (texts.py), and a long document is many of them. Ids are packed when they are bytes
of the tokenizer's `dtype`, as a store (cache.py) holds them.
"""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from minigpt.data.cache import write_store
from minigpt.data.texts import Piece, Texts, batches
from minigpt.data.tokenizer import Tokenizer, list_characters
from minigpt.support.errors import errors_in, warn

BATCH_CHARACTERS = 1 << 18
MEMO_BYTES = 64_000_000  # the memo of words that are already tokenised is emptied at this size
MEMO_BYTES_PER_WORD = 150  # what Python spends on one entry, beside its content

# A word and the white space before it, with white space as the regex of ByteLevel defines it.
SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
WORD = re.compile(f"[{SPACE}]*+[^{SPACE}]++|[{SPACE}]++")


class Encoder:
    """An encoder puts the tokens of texts into the cache, by way of the scratch folder `work`."""

    def __init__(self, tokenizer: Tokenizer, drop_unknown: bool, work: Path) -> None:
        self.tokenizer = tokenizer
        self.drop_unknown = drop_unknown
        self.work = work
        self.memo: dict[str, bytes] = {}  # the packed ids of each word so far
        self.memo_size = 0

    def store(self, texts: Texts, name: str) -> str:
        """Encode text from the source `name`, and return the fingerprint of its store."""
        with errors_in(name):
            return write_store(self._encode(texts), self.tokenizer.dtype, self.work)

    def _encode(self, texts: Texts) -> Iterator[tuple[bytes, bool]]:
        """Give (packed ids, whether they start a document) for each piece of the text."""
        from tqdm import tqdm

        pieces = self._known_only(texts) if self.drop_unknown else texts.pieces()
        if _keeps_words_apart(self.tokenizer):
            encode_batch = self._by_words
        else:
            encode_batch = self._by_pieces
        start = self._pack([self.tokenizer.start_id])
        progress = tqdm(
            desc="Tokenising", total=texts.size(), unit="B", unit_scale=True, delay=3, leave=False
        )
        with progress:
            for batch in batches(pieces, BATCH_CHARACTERS):
                for piece, ids in zip(batch, encode_batch(batch), strict=True):
                    if piece.starts_document:
                        ids = start + ids
                    yield ids, piece.starts_document
                progress.update(sum(len(piece.text.encode()) for piece in batch))

    def _known_only(self, texts: Texts) -> Iterator[Piece]:
        """Leave out the characters that the tokenizer lacks, and say so at the end."""
        dropped: Counter[str] = Counter()
        for text, starts_document in texts.pieces():
            for character in self.tokenizer.unknown_among(set(text)):
                dropped[character] += text.count(character)
                text = text.replace(character, "")
            yield Piece(text, starts_document)
        if dropped:
            characters = list_characters(sorted(dropped))
            warn(f"leaving out {dropped.total():,} characters that the tokenizer lacks: {characters}.")

    def _by_words(self, batch: list[Piece]) -> Iterator[bytes]:
        """Encode through the memo. Most words recur, and a look-up is many times faster than tokenising."""
        if self.memo_size > MEMO_BYTES:
            self.memo.clear()
            self.memo_size = 0
        words_of_pieces = [WORD.findall(piece.text) for piece in batch]
        new = list(set().union(*words_of_pieces).difference(self.memo))
        for word, ids in zip(new, self.tokenizer.encode_batch(new), strict=True):
            self.memo[word] = packed = self._pack(ids)
            self.memo_size += MEMO_BYTES_PER_WORD + len(word) + len(packed)
        for words in words_of_pieces:
            yield b"".join(map(self.memo.__getitem__, words))

    def _by_pieces(self, batch: list[Piece]) -> Iterator[bytes]:
        """Encode each piece whole.

        SentencePiece puts a space at the start of any text, which is wrong in the middle of a document. So
        such a piece is encoded after a short lead-in, whose tokens are then taken off.
        """
        encoded = self.tokenizer.encode_batch([_lead_in(piece) + piece.text for piece in batch])
        for piece, ids in zip(batch, encoded, strict=True):
            if not piece.starts_document:
                lead_ids = self.tokenizer.encode(_lead_in(piece))
                if ids[: len(lead_ids)] == lead_ids:
                    ids = ids[len(lead_ids) :]
                else:  # the lead-in has merged with the text
                    ids = self.tokenizer.encode(piece.text)
            yield self._pack(ids)

    def _pack(self, ids: list[int]) -> bytes:
        return array(self.tokenizer.dtype.char, ids).tobytes()


def _keeps_words_apart(tokenizer: Tokenizer) -> bool:
    """Say whether a word has the same tokens wherever it stands, as in bpe, byte, char and GPT-2."""
    spec = json.loads(tokenizer.to_json())
    if spec["normalizer"] or not all(token["special"] for token in spec["added_tokens"]):
        return False
    splitter = spec["pre_tokenizer"]
    if splitter is None:
        return spec["model"].get("merges") == []
    return splitter["type"] == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]


def _lead_in(piece: Piece) -> str:
    """Choose some text that is unlikely to merge with the start of this piece."""
    if piece.starts_document:
        return ""
    if piece.text[:1].isspace():
        return "a"
    return "\n"
