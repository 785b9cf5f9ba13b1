"""From settings to tokens: read, split, build the tokenizer, encode, and remember the result."""

import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from minigpt.data import vocabularies
from minigpt.data.cache import CACHE_VERSION, TokenStore, digest, find_store, workspace, write_store
from minigpt.data.encoder import encode_texts, typecode
from minigpt.data.overlap import Documents, Sketch
from minigpt.data.sources import BUILT_IN_TOKENIZERS, Selection, Selector, select
from minigpt.data.splits import kept_apart, unseen
from minigpt.data.tasks import Task, find_task
from minigpt.data.texts import Piece, Texts
from minigpt.data.tokenizer import Tokenizer
from minigpt.settings import DataSettings, SourceSettings
from minigpt.support.errors import UserError, held_warnings, warn
from minigpt.support.files import cache_folder, read_json, write_atomically, write_json

# A run keeps a sketch of its training text: one span in 8, or fewer, so that they take 2 MB at most.
SKETCHED_EVERY, SKETCHED_SPANS = 8, 1 << 18
HELD_OUT_PART = "the held-out part of "


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenStore
    val: TokenStore
    task: Task | None = None  # if so, the stores hold only a sample, whose hashes stand for the task
    sketch: Sketch | None = None  # of the training text


@dataclass(frozen=True)
class TrainedOn:
    """What a model has been trained on already, and so must not be scored on."""

    sketches: Sequence[Sketch] = ()
    validation: str | None = None  # the fingerprint of the tokens that it was validated on

    def key(self) -> list[str | None]:
        return [self.validation, *(sketch.fingerprint for sketch in self.sketches)] if self.sketches else []


NOTHING = TrainedOn()


@dataclass(frozen=True)
class Prepared:
    """What the cache keeps of one recipe."""

    tokenizer: Tokenizer
    stores: list[TokenStore]
    sketch: Sketch | None = None
    was_trained_on: bool = False  # in part, at least
    warnings: list[str] = field(default_factory=list)


def prepare(
    settings: DataSettings,
    tokenizer: Tokenizer | None = None,
    trained_on: TrainedOn = NOTHING,
    select: Selector = select,
) -> Corpus:
    """The tokens to train and validate on. A fine-tune brings its parent's tokenizer and training text."""
    if task := find_task(settings.data):
        return _task_corpus(task, settings, tokenizer)
    by_content = settings.split == "content"
    data = select(settings.data, settings, by_content)
    val_data = select(settings.val_data, settings, by_content) if settings.val_data else None
    if val_data:
        data = data.without(val_data)
    if tokenizer is None and settings.tokenizer not in BUILT_IN_TOKENIZERS:
        tokenizer = vocabularies.existing_tokenizer(settings.tokenizer)
    trains_bpe = tokenizer is None and settings.tokenizer == "bpe"
    if trains_bpe:
        vocabularies.check_vocab_size(settings.vocab_size)

    drop = settings.drop_unknown

    def recipe() -> list[object]:
        vocabulary = (
            tokenizer.fingerprint if tokenizer else [settings.tokenizer, trains_bpe and settings.vocab_size]
        )
        sources = [data.key(), val_data and val_data.key(), trained_on.key()]
        return [settings.split, *sources, settings.tuning, vocabulary, drop]

    def build(work: Path) -> Prepared:
        train, val = _split(data, val_data, settings, work)
        chosen = tokenizer or _build_tokenizer(settings, train, val)
        name = (val_data or data).name
        val_store, _ = _unseen_store(val, trained_on, chosen, name, work, drop)
        if val_store is None:
            raise UserError(
                f"the parent was trained on all the validation text of {name}. "
                "Name other text with --val-data."
            )
        sketch = Sketch.of(Documents.of(train, work), SKETCHED_SPANS, SKETCHED_EVERY)
        return Prepared(chosen, [_store(train, chosen, data.name, work, drop), val_store], sketch)

    found = _cached(recipe, build, tokenizer)
    train, val = found.stores
    return Corpus(found.tokenizer, train, val, sketch=found.sketch)


def prepare_scored(
    source: str, settings: SourceSettings, tokenizer: Tokenizer, trained_on: TrainedOn = NOTHING
) -> tuple[str, TokenStore]:
    """What to call it, and all of a source that was not trained on. `NAME:train` asks for training text."""
    data, drop = select(source, settings), settings.drop_unknown

    def build(work: Path) -> Prepared:
        texts = data.everything(work)
        if data.split == "train":
            is_seen = unseen(texts, trained_on.sketches, work).size() < texts.size()
            return Prepared(tokenizer, [_store(texts, tokenizer, source, work, drop)], was_trained_on=is_seen)
        store, is_seen = _unseen_store(texts, trained_on, tokenizer, source, work, drop)
        if store is None:
            raise UserError(
                f"the model was trained on all of {source}, so its score would be too good. Name other text "
                f"with --data, or write {source.removesuffix(f':{data.split}')}:train to score training text."
            )
        return Prepared(tokenizer, [store], was_trained_on=is_seen)

    found = _cached(
        lambda: ["scored", data.key(), trained_on.key(), tokenizer.fingerprint, drop], build, tokenizer
    )
    if not found.was_trained_on:
        return source, found.stores[0]
    if data.split == "train":
        return f"{source}, which the model was trained on", found.stores[0]
    return HELD_OUT_PART + source, found.stores[0]


def prepare_strings(
    strings: Sequence[str], tokenizer: Tokenizer, trained_on: TrainedOn
) -> tuple[str, TokenStore]:
    """As `prepare_scored`, for text that is given as strings, each a document. Nothing is cached."""
    name, encoded = "the given text", tokenizer.encode_batch(list(strings))
    with tempfile.TemporaryDirectory() as work:
        texts = Texts.write(map(Piece, strings), Path(work))
        kept = unseen(texts, trained_on.sketches, Path(work))
        if not kept.count():
            raise UserError(
                "the model was trained on this --text, so its score would be too good. Give other text, "
                "or score training text with --data FILE:train."
            )
        if kept.size() < texts.size():
            name, encoded = HELD_OUT_PART + name, tokenizer.encode_batch(list(map("".join, kept.documents())))
    documents = [[tokenizer.start_id, *ids] for ids in encoded]
    return name, TokenStore(
        np.concatenate(documents), np.cumsum([0, *map(len, documents)]), digest(documents)
    )


def text_bytes(settings: DataSettings, most: int) -> int:
    """How much text there is to train on, before any is held out. No more than `most` bytes are read."""
    megabytes = min(most / 1e6, settings.max_data_mb or math.inf)
    data = select(settings.data, settings.replace(max_data_mb=megabytes), settings.split == "content")
    with held_warnings(), workspace(digest("size", settings.data)) as work:  # `prepare` gives the warnings
        return data.training_bytes(work)


def task_tokenizer(task: Task, given: Tokenizer | None = None) -> Tokenizer:
    """A model that is given a task must have been made for that task's words."""
    if given and [given.decode([i]) for i in range(len(task.words))] != list(task.words):
        raise UserError(f"task:{task.name} has its own words. Train a new model with --data task:{task.name}")
    return given or vocabularies.word_tokenizer(task.vocabulary)


def _task_corpus(task: Task, settings: DataSettings, given: Tokenizer | None) -> Corpus:
    if settings.val_data or settings.tuning:
        raise UserError("a task holds out its own examples. Leave out --val-data and --tuning.")

    def sample(held_out: bool) -> TokenStore:
        tokens, _ = task.examples(task.defaults["context"], 0, range(32), held_out)
        return TokenStore(
            tokens.ravel(), np.arange(len(tokens) + 1) * tokens.shape[1], digest(tokens.tolist())
        )

    return Corpus(task_tokenizer(task, given), sample(held_out=False), sample(held_out=True), task)


def _split(
    data: Selection, val_data: Selection | None, settings: DataSettings, work: Path
) -> tuple[Texts, Texts]:
    if val_data is None:
        train, val = data.train_and_validation(work)
    else:
        train, val = data.train_alone(work), val_data.everything(work)
        if settings.split == "content":
            train, val = kept_apart(train, val, work)
    if settings.tuning and train.size() and val.count():
        train, val = data.hold_out(train, work)
    if not train.count() or not val.count():
        raise UserError(
            "no text is left to validate on, since a third or more of each document from "
            f"{(val_data or data).name} is in the training text too. Remove the copies, or name other text "
            "with --val-data. If they only share a template, --split position accepts that."
        )
    if not train.size():
        raise UserError(f"{data.name} is too short to split into training and validation. Give more text.")
    return train, val


def _unseen_store(
    texts: Texts, trained_on: TrainedOn, tokenizer: Tokenizer, name: str, work: Path, drop_unknown: bool
) -> tuple[TokenStore | None, bool]:
    """The tokens that were not trained on, if there are any, and whether the rest were."""
    kept = unseen(texts, trained_on.sketches, work)
    if kept.size() == texts.size():
        return _store(texts, tokenizer, name, work, drop_unknown), False
    if kept.size() > texts.size() / 2:
        whole = _store(texts, tokenizer, name, work, drop_unknown)
        if whole.fingerprint == trained_on.validation:  # that was checked in full, and a sketch is a sample
            return whole, False
    if not kept.size():
        return None, True
    warn(f"{1 - kept.size() / texts.size():.1%} of the text from {name} was trained on, and is not scored.")
    return _store(kept, tokenizer, name, work, drop_unknown), True


def _build_tokenizer(settings: DataSettings, train: Texts, val: Texts) -> Tokenizer:
    if settings.tokenizer == "bpe":
        return vocabularies.train_bpe(train, settings.vocab_size)
    if settings.tokenizer == "char":
        # An alphabet holds no statistics, so nothing leaks; and one rare character must not stop a run.
        return vocabularies.char_tokenizer(train, val)
    return vocabularies.byte_tokenizer()


def _store(texts: Texts, tokenizer: Tokenizer, name: str, work: Path, drop_unknown: bool) -> TokenStore:
    if not texts.size():
        raise UserError(f"there is no text in {name}. Give more text.")
    try:
        return write_store(encode_texts(texts, tokenizer, drop_unknown), typecode(tokenizer), work)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def _cached(
    recipe: Callable[[], object], build: Callable[[Path], Prepared], given: Tokenizer | None
) -> Prepared:
    """Build each recipe once. Of two runs that start together, one builds and the other finds the result."""
    key = digest(CACHE_VERSION, recipe())
    folder = cache_folder() / "recipes" / key
    found = _recall(folder, given)
    if found is None:
        with workspace(key) as work:
            found = _recall(folder, given)
            if found is None:
                with held_warnings() as warnings:
                    found = replace(build(work), warnings=warnings)
                if digest(CACHE_VERSION, recipe()) != key:
                    raise UserError(
                        "the data changed while it was being read. Try again once it is complete."
                    )
                _remember(folder, found, with_tokenizer=given is None)
    for message in found.warnings:
        warn(message)
    return found


def _remember(folder: Path, prepared: Prepared, with_tokenizer: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if with_tokenizer:
        write_atomically(folder / "tokenizer.json", prepared.tokenizer.to_json())
    if prepared.sketch:
        prepared.sketch.save(folder)
    facts = {
        "tokenizer": prepared.tokenizer.fingerprint,
        "stores": [store.fingerprint for store in prepared.stores],
        "sketch": prepared.sketch and prepared.sketch.fingerprint,
        "was_trained_on": prepared.was_trained_on,
        "warnings": prepared.warnings,
    }
    write_json(folder / "stores.json", facts)


def _recall(folder: Path, given: Tokenizer | None) -> Prepared | None:
    """None if any part is missing or damaged: it is then simply built again."""
    with suppress(UserError, KeyError):
        facts = read_json(folder / "stores.json")
        tokenizer = given or Tokenizer.load(folder / "tokenizer.json")
        stores = [store for fingerprint in facts["stores"] if (store := find_store(fingerprint))]
        sketch = Sketch.load(folder, facts["sketch"]) if facts["sketch"] else None
        is_whole = len(stores) == len(facts["stores"]) and bool(sketch) == bool(facts["sketch"])
        if is_whole and tokenizer.fingerprint == facts["tokenizer"]:
            return Prepared(tokenizer, stores, sketch, facts["was_trained_on"], facts["warnings"])
    return None
