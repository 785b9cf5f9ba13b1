"""Text to ids and back, with nothing lost on the way."""

import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from minigpt.data.cache import digest
from minigpt.support.errors import UserError

START_TOKEN = "<|start|>"
# What other tokenizers call a token that stands between documents, best first.
START_TOKENS = (START_TOKEN, "<|begin_of_text|>", "<s>", "<bos>", "<|endoftext|>", "</s>", "<eos>")
# The library's BPE silently skips a character that it lacks. So an exported tokenizer names this as its
# unknown token. It is not in the vocabulary, and such a character then raises an error.
NO_SUCH_TOKEN = "(a character that this tokenizer lacks)"
BYTE_FALLBACK_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Origin:
    """What a pretrained checkpoint states beyond its vocabulary, kept so that an export can state it too."""

    token_ids: dict[str, Any]  # config.json's bos_token_id, eos_token_id and pad_token_id
    end_ids: list[int]  # the ids at which generation stops. The one that ends a document comes first
    expects_start: bool  # whether its tokenizer puts a start token before every text
    post_processor: Any  # as in its tokenizer.json
    files: dict[str, str]  # the text of files such as the chat template and the generation settings, by name
    rope: dict[str, Any] | None = None  # its RoPE keys, as an export writes them, and its `context`
    learns_end: bool = False  # whether training teaches the model to end a document with its end token


class Tokenizer:
    """This wraps a tokenizer of the `tokenizers` library. It has a start token, and never drops text."""

    def __init__(self, backend: tokenizers.Tokenizer, start_token: str | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):  # a text must always have the same tokens
            backend.model.dropout = None
        if backend.decoder is None and isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
            backend.decoder = tokenizers.decoders.ByteLevel()  # often forgotten in home-made files
        backend.encode_special_tokens = True  # so a "<|start|>" in a text is encoded as ordinary text
        self._backend = backend
        self.start_token, self.start_id = _settle_start_token(backend, start_token)
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        self.dtype = np.min_scalar_type(max(self.vocab_size - 1, 256))  # of a stored token: 2 bytes, or 4
        self._special_ids = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self._representable: set[str] = set()
        self.origin: Origin | None = None  # only a pretrained checkpoint's tokenizer has one
        # SentencePiece puts a space before a text and takes one off when decoding, even the text's own.
        self._loses_first_space = self.decode(self._ids([" a"])[0]) == "a"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._backend.encode_special_tokens = True  # `tokenizers` forgets it in a copy or a pickle

    @classmethod
    def load(cls, path: str | Path, start_token: str | None = None) -> "Tokenizer":
        try:
            return cls.from_json(Path(path).read_text(encoding="utf-8-sig"), start_token)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise UserError(
                f"cannot load the tokenizer {path}: {getattr(error, 'strerror', None) or error}. "
                "It must be a tokenizer.json, as minigpt and the `tokenizers` library write it."
            ) from error

    @classmethod
    def from_json(cls, text: str, start_token: str | None = None) -> "Tokenizer":
        return cls(parsed(text), start_token)

    def to_json(self) -> str:
        return self._backend.to_str()

    @cached_property
    def fingerprint(self) -> str:
        return digest(json.loads(self.to_json()))

    @property
    def expects_start(self) -> bool:
        """Whether the start token belongs before every prompt, as it does for Llama."""
        if self.origin:
            return self.origin.expects_start
        return prepended_token(self._backend) is not None

    @property
    def end_id(self) -> int:
        """The token that a model learns to predict after a document. For our own, it is the start token."""
        if self.origin and self.origin.learns_end:
            for token in self.origin.end_ids:
                if token in self._special_ids:  # a config's default id may stand for a piece of text
                    return token
        return self.start_id

    def ends_text(self, token: int) -> bool:
        """Say whether generation stops at this token."""
        if self.origin:
            return token in self.origin.end_ids
        return not self.token_bytes[token]  # a special token stands for no bytes

    def encode(self, text: str) -> list[int]:
        """Give the ids of the text alone. No start token is added."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode several texts at once, and refuse them if any character would be lost or changed."""
        if unknown := self.unknown_among(set().union(*texts)):
            raise UserError(
                f"the tokenizer cannot represent {list_characters(unknown)}. Remove these characters. "
                "In --data, --drop-unknown does so."
            )
        if self._loses_first_space:
            texts = [re.sub("^ ", "  ", text) for text in texts]
        batch = self._ids(texts)
        for ids in batch:
            if special := self._special_ids.intersection(ids):
                token = self._backend.id_to_token(min(special))
                raise UserError(
                    f"the tokenizer turns part of the text into its special token {token}. "
                    "Use --tokenizer bpe or byte, which represent any text."
                )
        return batch

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens stand for no text, so they are left out."""
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=True)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """Count the bytes of UTF-8 that each id stands for. A token may hold just part of a character."""
        decoder = str(json.loads(self.to_json())["decoder"])
        lengths = np.zeros(self.vocab_size, np.int64)
        for token, i in self._backend.get_vocab(with_added_tokens=False).items():
            if "ByteLevel" in decoder:
                lengths[i] = len(token)  # each byte is spelled as one printable character
            elif "ByteFallback" in decoder and BYTE_FALLBACK_TOKEN.fullmatch(token):
                lengths[i] = 1
            elif "▁" in decoder:  # SentencePiece's sign for a space
                lengths[i] = len(token.replace("▁", " ").encode())
            else:
                lengths[i] = len(token.encode())
        for i in self._backend.get_added_tokens_decoder():
            lengths[i] = len(self.decode([i]).encode())  # which is 0 for a special token
        return lengths

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def unknown_among(self, characters: set[str]) -> list[str]:
        """Find the characters that would be lost. The library skips them silently, so each is tried."""
        self._representable.update(filter(self._survives, characters - self._representable))
        return sorted(characters - self._representable)

    def _survives(self, character: str) -> bool:
        """A character survives if it is still there after it has been encoded and decoded."""
        if unicodedata.category(character) == "Cs":  # half of a surrogate pair is not text
            return False
        decoded = self.decode(self._ids([f"a{character}a"])[0])  # white space is kept only between words
        # Some tokenizers compose accents, which leaves the text the same by Unicode's rules.
        return unicodedata.normalize("NFD", character) in unicodedata.normalize("NFD", decoded)


def parsed(text: str) -> tokenizers.Tokenizer:
    """Make the library's own tokenizer from the text of a tokenizer.json."""
    backend = tokenizers.Tokenizer.from_str(text)
    if getattr(backend.model, "unk_token", None) == NO_SUCH_TOKEN:  # `Tokenizer` has a better error for this
        backend.model.unk_token = None
    return backend


def list_characters(characters: list[str]) -> str:
    listed = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters[:10])
    if len(characters) > 10:
        return f"{listed} and {len(characters) - 10} more"
    return listed


def _settle_start_token(backend: tokenizers.Tokenizer, asked: str | None) -> tuple[str, int]:
    """Find or add the start token, such that the saved tokenizer.json gives the same one again."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    usual = prepended_token(backend) or next((name for name in START_TOKENS if name in special), START_TOKEN)
    token = asked or usual
    if token not in special:
        backend.add_special_tokens([token])
    if token != usual:
        put_first(backend, token)
    return token, backend.get_vocab()[token]


def put_first(backend: tokenizers.Tokenizer, token: str) -> None:
    """Make the library put this special token before a text, whenever it adds special tokens."""
    start = {"id": "start", "ids": [backend.get_vocab()[token]], "tokens": [token]}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=["start", "$A"], special_tokens=[start]
    )


def prepended_token(backend: tokenizers.Tokenizer) -> str | None:
    """Find the special token that this tokenizer puts before a text, if there is one."""
    encoding = backend.encode("a", add_special_tokens=True)
    if encoding.special_tokens_mask[:1] == [1]:
        return encoding.tokens[0]
    return None
