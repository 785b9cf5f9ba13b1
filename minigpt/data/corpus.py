"""From settings to tokens: read the source, split it, build the tokenizer, encode, and cache the result.

A store (cache.py) holds tokens, and its fingerprint is a hash of them. A sketch (overlap.py) holds hashes of
short spans of a text, by which copies of that text are known later. A fine-tune's parent is the model that
it starts from.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minigpt.data import vocabularies
from minigpt.data.cache import Facts, TokenStore, build_once, digest, find_store, workspace
from minigpt.data.encoder import Encoder
from minigpt.data.overlap import Sketch
from minigpt.data.sources import BUILT_IN_TOKENIZERS, Selector, Source, select
from minigpt.data.splits import Split, kept_apart, unseen
from minigpt.data.tasks import Task, find_task
from minigpt.data.texts import Piece, Texts
from minigpt.data.tokenizer import START_TOKEN, Tokenizer
from minigpt.settings import DataSettings, SourceSettings
from minigpt.support.errors import Damaged, UserError, held_warnings, warn
from minigpt.support.files import write_atomically

# A run keeps a sketch of its training text: one span in 8, or fewer, so that they take 2 MB at most.
SKETCHED_EVERY = 8
SKETCHED_SPANS = 1 << 18
HELD_OUT_PART = "the held-out part of "  # goes before the name of a text that was partly trained on


@dataclass(frozen=True)
class Corpus:
    """A corpus is what a run trains and validates on."""

    tokenizer: Tokenizer
    train: TokenStore
    val: TokenStore
    task: Task | None = None  # with a made-up task, the stores hold only a few examples, to identify it
    sketch: Sketch | None = None  # of the training text


@dataclass(frozen=True)
class TrainedOn:
    """This stands for the text that a model was trained on, and so must not be scored on."""

    sketches: Sequence[Sketch] = ()
    validation: str | None = None  # the fingerprint of the tokens that it was validated on

    def key(self) -> list[str | None]:
        """Return this object's part of a cache key, since it decides which text is left out."""
        if not self.sketches:
            return []
        return [self.validation, *(sketch.fingerprint for sketch in self.sketches)]


NOTHING = TrainedOn()  # for a model with no known training text


def prepare(
    settings: DataSettings,
    tokenizer: Tokenizer | None = None,
    trained_on: TrainedOn = NOTHING,
    select: Selector = select,
) -> Corpus:
    """Make the tokens to train and validate on.

    A fine-tune passes its parent's `tokenizer`, and what the parent was `trained_on`, which is then left out
    of the validation text. `select` finds the source that a name stands for.
    """
    if task := find_task(settings.data):
        return _task_corpus(task, settings, tokenizer)
    by_content = settings.split == "content"
    data = select(settings.data, settings, by_content)
    val_data = None
    if settings.val_data:
        val_data = select(settings.val_data, settings, by_content)
        data = data.without(val_data)
    if tokenizer is None and settings.tokenizer not in BUILT_IN_TOKENIZERS:
        tokenizer = vocabularies.existing_tokenizer(settings.tokenizer)
    vocabulary = settings.tokenizer  # what stands for the tokenizer in the cache key
    if tokenizer:
        vocabulary = tokenizer.fingerprint
    elif vocabulary == "bpe":
        vocabularies.check_vocab_size(settings.vocab_size)
        vocabulary = f"bpe {settings.vocab_size}"

    def recipe() -> list[object]:
        sources = [data.key(), val_data and val_data.key(), trained_on.key()]
        return [sources, settings.split, settings.tuning, vocabulary, settings.drop_unknown]

    def build(folder: Path, work: Path) -> Facts:
        train, val = _split(data, val_data, settings)
        chosen = tokenizer or vocabularies.new_tokenizer(settings.tokenizer, settings.vocab_size, train, val)
        name = (val_data or data).name
        encoder = Encoder(chosen, settings.drop_unknown, work)
        val_store, _ = _store_unseen(val, name, trained_on, encoder)
        if val_store is None:
            raise UserError(
                f"the parent was trained on all the validation text of {name}. "
                "Name other text with --val-data."
            )
        if tokenizer is None:
            write_atomically(folder / "tokenizer.json", chosen.to_json())
        sketch = Sketch.of(train, SKETCHED_SPANS, SKETCHED_EVERY)
        sketch.save(folder)
        return {
            "tokenizer": chosen.fingerprint,
            "stores": [encoder.store(train, data.name), val_store],
            "sketch": sketch.fingerprint,
        }

    def load(folder: Path, facts: Facts) -> Corpus:
        chosen = tokenizer or Tokenizer.load(folder / "tokenizer.json")
        train, val = map(find_store, facts["stores"])
        sketch = Sketch.load(folder, facts["sketch"])
        if not (train and val and sketch and chosen.fingerprint == facts["tokenizer"]):
            raise Damaged(f"{folder} is damaged. Try again.")
        return Corpus(chosen, train, val, sketch=sketch)

    return build_once(recipe, build, load)


def _split(data: Source, val_data: Source | None, settings: DataSettings) -> Split:
    """Give the training and the validation text that the settings ask for, and refuse an empty one."""
    if val_data is None:
        train, val = data.train_and_validation()
    else:
        train, val = data.train_alone(), val_data.everything()
        if settings.split == "content":
            train, val = kept_apart(train, val)
    if settings.tuning and train.size() and val:
        train, val = data.hold_out(train)
    if not train or not val:
        raise UserError(
            "no text is left to validate on, since a third or more of each document from "
            f"{(val_data or data).name} is in the training text too. Remove the copies, or name other text "
            "with --val-data. If they only share a template, --split position accepts that."
        )
    if not train.size():
        raise UserError(f"{data.name} is too short to split into training and validation. Give more text.")
    return train, val


def prepare_scored(
    source: str, settings: SourceSettings, tokenizer: Tokenizer, trained_on: TrainedOn = NOTHING
) -> tuple[str, TokenStore]:
    """Return a name for the part of a source that was not trained on, and the tokens of that part.

    `NAME:train` asks for training text, so nothing is left out of that.
    """
    data = select(source, settings)

    def recipe() -> list[object]:
        return ["scored", data.key(), trained_on.key(), tokenizer.fingerprint, settings.drop_unknown]

    def build(folder: Path, work: Path) -> Facts:
        texts = data.everything()
        encoder = Encoder(tokenizer, settings.drop_unknown, work)
        if data.split == "train":
            is_seen = unseen(texts, trained_on.sketches).size() < texts.size()
            return {"store": encoder.store(texts, source), "is_seen": is_seen}
        store, is_seen = _store_unseen(texts, source, trained_on, encoder)
        if store is None:
            raise UserError(
                f"the model was trained on all of {source}, so its score would be too good. Name other text "
                f"with --data, or write {source.removesuffix(f':{data.split}')}:train to score training text."
            )
        return {"store": store, "is_seen": is_seen}

    def load(folder: Path, facts: Facts) -> tuple[str, TokenStore]:
        store = find_store(facts["store"])
        if store is None:
            raise Damaged(f"{folder} is damaged. Try again.")
        if not facts["is_seen"]:
            return source, store
        if data.split == "train":
            return f"{source}, which the model was trained on", store
        return HELD_OUT_PART + source, store

    return build_once(recipe, build, load)


def _store_unseen(
    texts: Texts, name: str, trained_on: TrainedOn, encoder: Encoder
) -> tuple[str | None, bool]:
    """Store what was not trained on, if any. Return its fingerprint, and whether text was left out."""
    kept = unseen(texts, trained_on.sketches)
    if kept.size() > texts.size() / 2:
        whole = encoder.store(texts, name)
        # A model's own validation text was checked in full, where a sketch is only a sample.
        if kept.size() == texts.size() or whole == trained_on.validation:
            return whole, False
    if not kept.size():
        return None, True
    warn(f"{1 - kept.size() / texts.size():.1%} of the text from {name} was trained on, and is not scored.")
    return encoder.store(kept, name), True


def prepare_strings(
    strings: Sequence[str], tokenizer: Tokenizer, trained_on: TrainedOn
) -> tuple[str, TokenStore]:
    """Do as `prepare_scored` does for text that is given as strings, each a document. Nothing is cached."""
    name = "the given text"
    encoded = tokenizer.encode_batch(list(strings))  # first, since it refuses what is not text
    texts = Texts.write(map(Piece, strings))
    kept = unseen(texts, trained_on.sketches)
    if not kept:
        raise UserError(
            "the model was trained on this --text, so its score would be too good. Give other text, "
            "or score training text with --data FILE:train."
        )
    if kept.size() < texts.size():
        name = HELD_OUT_PART + name
        encoded = tokenizer.encode_batch(
            [kept.file.read(start, end).decode() for start, end in kept.ranges()]
        )
    return name, TokenStore.of([[tokenizer.start_id, *ids] for ids in encoded])


def text_bytes(settings: DataSettings, most: int) -> int:
    """Measure the text to train on, before any is held out. No more than `most` bytes are read."""
    megabytes = min(most / 1e6, settings.max_data_mb or math.inf)
    data = select(settings.data, settings.replace(max_data_mb=megabytes), settings.split == "content")
    with held_warnings(), workspace(digest("size", settings.data)):  # `prepare` gives the warnings
        return data.training_text().size()


def task_tokenizer(task: Task, given: Tokenizer | None = None) -> Tokenizer:
    """Make a tokenizer of the task's words, or check that the `given` one has them under the same ids."""
    if given and [given.decode([i]) for i in range(len(task.words))] != list(task.words):
        raise UserError(f"task:{task.name} has its own words. Train a new model with --data task:{task.name}")
    return given or vocabularies.word_tokenizer([*task.words, START_TOKEN])


def _task_corpus(task: Task, settings: DataSettings, given: Tokenizer | None) -> Corpus:
    """Draw a few training and held-out examples of a task, so that a run has hashes to record."""
    if settings.val_data or settings.tuning:
        raise UserError("a task holds out its own examples. Leave out --val-data and --tuning.")
    train, _ = task.examples(task.defaults["context"], 0, range(32), held_out=False)
    val, _ = task.examples(task.defaults["context"], 0, range(32), held_out=True)
    return Corpus(
        task_tokenizer(task, given), TokenStore.of(train.tolist()), TokenStore.of(val.tolist()), task
    )
