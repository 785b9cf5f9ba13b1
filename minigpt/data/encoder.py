"""Tokenise a whole corpus quickly, and in constant memory."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from minigpt.data.texts import Piece, Texts
from minigpt.data.tokenizer import Tokenizer, listed
from minigpt.support.errors import warn

BATCH_CHARACTERS = 1 << 18
MEMO_BYTES = 64_000_000
MEMO_BYTES_PER_WORD = 150  # what Python spends on one entry, beside its content

# A word and the white space before it, with white space as the regex of ByteLevel defines it.
SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
WORD = re.compile(f"[{SPACE}]*+[^{SPACE}]++|[{SPACE}]++")


def typecode(tokenizer: Tokenizer) -> str:
    """The smallest unsigned integer that holds every id, as `array` and numpy both spell it."""
    return "H" if tokenizer.vocab_size <= 1 << 16 else "I"


def encode_texts(
    texts: Texts, tokenizer: Tokenizer, drop_unknown: bool = False
) -> Iterator[tuple[bytes, bool]]:
    """(packed ids, whether they start a document) for each piece of the text."""
    from tqdm import tqdm

    encode = (
        WordMemo(tokenizer).encode if _keeps_words_apart(tokenizer) else partial(_encode_whole, tokenizer)
    )
    start = array(typecode(tokenizer), [tokenizer.start_id]).tobytes()
    with tqdm(desc="Tokenising", total=texts.size(), unit="B", unit_scale=True, delay=3, leave=False) as bar:
        for batch in _batches(_known_only(texts.pieces(), tokenizer) if drop_unknown else texts.pieces()):
            for piece, ids in zip(batch, encode(batch), strict=True):
                yield (start + ids if piece.starts_document else ids), piece.starts_document
            bar.update(sum(len(piece.text.encode()) for piece in batch))


def _known_only(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Piece]:
    dropped: Counter[str] = Counter()
    for piece in pieces:
        unknown = tokenizer.unknown_among(set(piece.text))
        dropped.update({character: piece.text.count(character) for character in unknown})
        yield piece._replace(text=piece.text.translate(dict.fromkeys(map(ord, unknown))))
    if dropped:
        warn(
            f"leaving out {dropped.total():,} characters that the tokenizer lacks: {listed(sorted(dropped))}."
        )


class WordMemo:
    """Most words have occurred before, and looking one up is many times faster than tokenising it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.ids_of: dict[str, bytes] = {}
        self.size = 0

    def encode(self, batch: list[Piece]) -> list[bytes]:
        if self.size > MEMO_BYTES:
            self.ids_of, self.size = {}, 0
        words_of_pieces = [WORD.findall(piece.text) for piece in batch]
        new = list(set().union(*words_of_pieces).difference(self.ids_of))
        code = typecode(self.tokenizer)
        for word, ids in zip(new, self.tokenizer.encode_batch(new), strict=True):
            self.ids_of[word] = packed = array(code, ids).tobytes()
            self.size += MEMO_BYTES_PER_WORD + len(word) + len(packed)
        return [b"".join(map(self.ids_of.__getitem__, words)) for words in words_of_pieces]


def _keeps_words_apart(tokenizer: Tokenizer) -> bool:
    """Whether a word has the same tokens wherever it stands: true of bpe, byte, char and GPT-2."""
    spec = json.loads(tokenizer.to_json())
    if spec["normalizer"] or not all(token["special"] for token in spec["added_tokens"]):
        return False
    splitter = spec["pre_tokenizer"]
    if splitter is None:
        return spec["model"].get("merges") == []
    return splitter["type"] == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]


def _encode_whole(tokenizer: Tokenizer, batch: list[Piece]) -> list[bytes]:
    """SentencePiece marks the start of a text, so a piece from further in gets a lead-in to take the mark."""
    lead_ins = ["" if p.starts_document else "a" if p.text[:1].isspace() else "\n" for p in batch]
    encoded = tokenizer.encode_batch([lead + p.text for lead, p in zip(lead_ins, batch, strict=True)])
    packed = []
    for piece, lead_in, ids in zip(batch, lead_ins, encoded, strict=True):
        lead_ids = tokenizer.encode(lead_in) if lead_in else []
        stayed_apart = ids[: len(lead_ids)] == lead_ids
        own_ids = ids[len(lead_ids) :] if stayed_apart else tokenizer.encode(piece.text)
        packed.append(array(typecode(tokenizer), own_ids).tobytes())
    return packed


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
