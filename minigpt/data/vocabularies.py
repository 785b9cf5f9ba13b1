"""Build or fetch the tokenizer that --tokenizer names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from minigpt.data.texts import Texts
from minigpt.data.tokenizer import START_TOKEN, Tokenizer
from minigpt.support.errors import UserError, note, warn

SMALLEST_BPE = 257  # every byte, and the start token
LARGEST_BPE = 1_000_000
# Merges are ranked by frequency, which a sample gives well enough. Rare ones need a larger sample.
SAMPLE_BYTES = 16_000_000
SAMPLE_BYTES_PER_TOKEN = 1000
# The trainer keeps each distinct word, at about 60 bytes a character, and words as long as these hardly
# recur. So a sample with too many characters in them is made smaller and cut up, to bound the memory.
LONG_WORD = re.compile(r"\w{48,}+|[^\w\s]{48,}+")
LONG_WORD_CHARACTERS = 2_000_000


def new_tokenizer(kind: str, vocab_size: int, train: Texts, val: Texts) -> Tokenizer:
    """Make a bpe, char or byte tokenizer for this text."""
    if kind == "bpe":
        return train_bpe(train, vocab_size)
    if kind == "char":
        # The validation text counts too, so that one rare character in it cannot stop a run. Nothing leaks,
        # since an alphabet holds no statistics.
        return char_tokenizer(train, val)
    return byte_tokenizer()


def check_vocab_size(vocab_size: int) -> None:
    if not SMALLEST_BPE <= vocab_size <= LARGEST_BPE:
        raise UserError(
            f"--vocab-size must be from {SMALLEST_BPE} (every byte and a start token) to {LARGEST_BPE:,}, "
            f"not {vocab_size}. For a smaller vocabulary use --tokenizer char."
        )


def train_bpe(train: Texts, vocab_size: int) -> Tokenizer:
    """Learn a byte-level BPE vocabulary from the text, or from an even sample of a large one."""
    note(f"Training a BPE vocabulary of {vocab_size:,} tokens")
    size = min(train.size(), max(SAMPLE_BYTES, SAMPLE_BYTES_PER_TOKEN * vocab_size))
    sample = _even_sample(train, size)
    in_long_words = sum(len(word) for text in _even_sample(train, size) for word in LONG_WORD.findall(text))
    if in_long_words > LONG_WORD_CHARACTERS:
        smaller = _even_sample(train, size * LONG_WORD_CHARACTERS // in_long_words)
        sample = (text[at : at + 1000] for text in smaller for at in range(0, len(text), 1000))
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # also the bytes that this text lacks
        special_tokens=[START_TOKEN],
        show_progress=False,
    )
    backend = _byte_level(models.BPE())
    backend.train_from_iterator(sample, trainer)
    tokenizer = Tokenizer(backend)
    if tokenizer.vocab_size < vocab_size:
        warn(f"the text is only varied enough for {tokenizer.vocab_size:,} of {vocab_size:,} tokens.")
    return tokenizer


def _even_sample(texts: Texts, size: int) -> Iterator[str]:
    """Take about `size` bytes from all over the text."""
    share = size / max(texts.size(), size)
    seen = taken = 0
    for text, _ in texts.pieces():
        if taken <= share * seen:
            taken += len(text)
            yield text
        seen += len(text)


def byte_tokenizer() -> Tokenizer:
    """Make a tokenizer with one token for each byte, whose id is the byte's value."""
    # ByteLevel spells a printable byte as itself, and the others, in order, as U+0100 and up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: ord(symbol) for symbol in alphabet if ord(symbol) < 256}
    others = [byte for byte in range(256) if chr(byte) not in alphabet]
    vocabulary |= {chr(256 + place): byte for place, byte in enumerate(others)}
    return Tokenizer(_byte_level(models.BPE(vocabulary, merges=[])))


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def char_tokenizer(*splits: Texts) -> Tokenizer:
    """Make a tokenizer with one token for each character that occurs."""
    alphabet: set[str] = set()
    for split in splits:
        for piece in split.pieces():
            alphabet.update(piece.text)
    return word_tokenizer(sorted(alphabet))


def word_tokenizer(words: Sequence[str]) -> Tokenizer:
    """Make a tokenizer in which the id of a word is its place in the list.

    The words' letters get ids after those, since `Tokenizer` checks a prompt one character at a time.
    """
    ordinary = [word for word in words if word != START_TOKEN]
    tokens = dict.fromkeys([*words, *sorted(set("".join(ordinary)))])
    backend = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    backend.add_tokens([word for word in ordinary if len(word) > 1])
    backend.decoder = decoders.Fuse()
    return Tokenizer(backend)


def existing_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer.json, or the one in a folder, or that of a model on the hub."""
    location = name.removeprefix("hf:")
    path = Path(location).expanduser()
    if path.is_dir():
        return Tokenizer.load(path / "tokenizer.json")
    if path.exists() or path.suffix == ".json" or path.is_absolute():
        return Tokenizer.load(path)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        file = try_to_load_from_cache(location, "tokenizer.json")
        if not isinstance(file, str):
            file = hf_hub_download(location, "tokenizer.json")
    except Exception as error:  # a bad name, no such model, no access or no network
        raise UserError(
            f"--tokenizer {name!r} is not bpe, byte, char or a file, and the hub gave no tokenizer.json for "
            f"it ({type(error).__name__}). Check the name and the network; bpe needs no network."
        ) from error
    return Tokenizer.load(file)
