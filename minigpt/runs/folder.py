"""Opening a run folder: its settings, tokenizer and weights. Nothing in it is ever executed or unpickled."""

import itertools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from minigpt.data import Corpus, Tokenizer, TokenStore, find_store, prepare
from minigpt.data.cache import copy_store, digest
from minigpt.data.corpus import TrainedOn
from minigpt.data.overlap import Sketch
from minigpt.data.sources import BUILT_IN_TOKENIZERS, Selector, absolute_source, is_on_the_hub, select
from minigpt.data.tasks import find_task
from minigpt.data.tokenizer import Origin
from minigpt.model.transformer import Transformer
from minigpt.presets import blaming, typed
from minigpt.runs import migrations
from minigpt.runs.checkpoints import read_tensors
from minigpt.runs.records import RunConfig, Summary, read_record
from minigpt.settings import Settings
from minigpt.support.devices import seeded
from minigpt.support.errors import Damaged, UserError, held_warnings, warn
from minigpt.support.files import as_argument, read_json, write_atomically, write_json
from minigpt.support.lock import FORMAT_VERSION

RESTORE = "Restore it from a copy, or train again with another --out."
VALIDATION, TRAINED_ON = "validation", "trained-on"  # folders in the run's


@dataclass(frozen=True)
class Run:
    """A run folder. It can be used wherever a path can."""

    folder: Path
    settings: Settings
    record: dict[str, Any]  # all of config.json

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / "config.json").is_file()

    @classmethod
    def create(cls, folder: Path, settings: Settings, tokenizer: Tokenizer, facts: dict[str, Any]) -> "Run":
        record = {"format_version": FORMAT_VERSION, "settings": asdict(settings)} | facts
        record |= {"start_token": tokenizer.start_token}
        record |= {"token_origin": asdict(tokenizer.origin)} if tokenizer.origin else {}
        write_atomically(folder / "tokenizer.json", tokenizer.to_json())
        write_json(folder / "config.json", record)  # last, since it marks the folder as a run
        return cls(folder, settings, record)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        folder = Path(path).expanduser()
        config = folder / "config.json"
        if not cls.exists(folder):
            problem = "has no config.json" if folder.is_dir() else "is not a folder"
            raise UserError(f"{folder} {problem}. Give a folder made by train, or hf:ID for a hub model.")
        record = migrations.current_run(read_record(config, RunConfig, RESTORE))
        with blaming(config):
            settings = Settings(**typed(record["settings"], saved=True))
        return cls(folder, settings, record | {"settings": asdict(settings)})

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").is_file()

    @property
    def summary(self) -> dict[str, Any]:
        """The final metrics: val_loss, val_ppl, val_bpb, parameters, train_seconds and more."""
        if not self.finished:
            raise UserError(f"{self.folder} is not finished. Continue with train {resume_flags(self.folder)}")
        remedy = f"train {resume_flags(self.folder)} writes it again."
        return read_record(self.folder / "summary.json", Summary, remedy)

    @property
    def is_untouched(self) -> bool:
        """It failed before its first step, so it holds nothing to lose."""
        saved = ("model.safetensors", "summary.json", "checkpoints")
        return not read_metrics(self.folder) and not any((self.folder / name).exists() for name in saved)

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "tokenizer.json"
        with suppress(Damaged):
            # Of the file, since a later `tokenizers` may spell the same tokenizer in another way.
            if digest(read_json(path)) == self.record["hashes"]["tokenizer"]:
                return self.with_origin(Tokenizer.load(path, self.record["start_token"]))
        raise Damaged(f"{path} is missing, or is not the tokenizer that this run was trained with. {RESTORE}")

    def with_origin(self, tokenizer: Tokenizer) -> Tokenizer:
        """A fine-tune's tokenizer, with its pretrained parent's special tokens."""
        if origin := self.record.get("token_origin"):
            ends = [*origin["end_ids"], tokenizer.start_id]  # which ends a document in our text
            tokenizer.origin = Origin(**origin | {"end_ids": ends})
        return tokenizer

    def is_whole(self) -> bool:
        """Finished, with its final weights in good order."""
        try:
            return (
                bool(self.summary)
                and read_tensors(self.folder / "model.safetensors")[1]["step"] == self.settings.steps
            )
        except (UserError, FileNotFoundError, KeyError):
            return False

    def with_settings(self, settings: Settings) -> "Run":
        """Keep what a resumption may change, such as where the text now is, for the next one."""
        return replace(self.with_record(settings=asdict(settings)), settings=settings)

    def with_record(self, **changes: Any) -> "Run":
        record = self.record | changes
        if record != self.record:
            write_json(self.folder / "config.json", record)
        return replace(self, record=record)

    def model(self) -> Transformer:
        path, resume = self.folder / "model.safetensors", f"train {resume_flags(self.folder)}"
        if not path.exists():
            raise UserError(f"{self.folder} has no weights yet. Continue it with {resume}")
        model = new_model(self.settings, self.record["vocab_size"])
        try:
            weights, facts = read_tensors(path)
            model.load_state_dict(weights)
        except Damaged as error:
            raise UserError(f"{error}. {resume} writes it again from the last checkpoint.") from error
        except RuntimeError as error:
            raise UserError(f"{path} does not fit config.json: {' '.join(str(error).split())}") from error
        model.step = facts.get("step")
        if facts.get("step", self.settings.steps) < self.settings.steps:
            warn(f"{self.folder} is unfinished: these weights are from step {facts['step']}.")
        return model.eval()

    def keep_text(self, corpus: Corpus, sketches: Sequence[Sketch]) -> "Run":
        """Store the validation tokens, and the sketches of what the run and its parents train on."""
        if corpus.task:
            return self
        if self.kept_validation() is None:
            copy_store(corpus.val, self.folder / VALIDATION)
        for sketch in sketches:
            sketch.save(self.folder / TRAINED_ON)
        return self.with_record(trained_on=[sketch.fingerprint for sketch in sketches])

    def kept_validation(self) -> TokenStore | None:
        return find_store(self.record["hashes"]["validation"], self.folder / VALIDATION)

    def validation_text(self) -> TokenStore:
        """The very tokens that the run was validated on: its own copy, the cache's, or made again."""
        wanted = self.record["hashes"]["validation"]
        remedy = "Name a text to score with --data."
        try:
            store = self.kept_validation() or find_store(wanted) or self.read_text(self.settings).val
        except UserError as error:
            raise UserError(f"the run's own text cannot be read: {error} {remedy}") from error
        if store.fingerprint != wanted:
            source = self.settings.val_data or self.settings.data
            raise UserError(f"{source} has changed since this run was trained. {remedy}")
        return store

    def read_text(self, s: Settings, tokenizer: Tokenizer | None = None) -> Corpus:
        """The text that `s` names, read and split as this run's was. The caller compares the hashes."""
        tokenizer = tokenizer or self.tokenizer()

        def read(selector: Selector) -> Corpus:
            if s.tokenizer in BUILT_IN_TOKENIZERS and not s.init_from:
                with suppress(UserError):
                    corpus = prepare(s, select=selector)  # the form in which the cache has it
                    if corpus.tokenizer.fingerprint == tokenizer.fingerprint:
                        return corpus
            return prepare(s, tokenizer, select=selector)

        for selector in migrations.run_selectors(self.record, s):
            with suppress(UserError), held_warnings():
                corpus = read(selector)
                if self._has_training_text(corpus):
                    return corpus
        return read(select)

    def trained_on(self, scored: str | None = None) -> TrainedOn:
        """The text that must not be scored. `scored` is the source that is about to be."""
        kept = [Sketch.load(self.folder / TRAINED_ON, name) for name in self.record["trained_on"]]
        sketches = [sketch for sketch in kept if sketch]
        if (not kept or None in kept) and not find_task(self.settings.data):
            sketches += self._sketch_again(scored)
        return TrainedOn(sketches, self.record["hashes"]["validation"])

    def _sketch_again(self, scored: str | None) -> list[Sketch]:
        """From the run's source. If that has moved, the scored source may be where it went."""
        own, found = self.settings.data, []
        is_own = scored is not None and scored.partition(":")[0] == own.partition(":")[0]
        if not is_on_the_hub(own) or is_own:  # other text is not worth a download
            with suppress(UserError), held_warnings():
                found = [self.read_text(self.settings)]
            if scored and not any(map(self._has_training_text, found)):
                with suppress(UserError), held_warnings():
                    moved = self.read_text(replace(self.settings, data=absolute_source(scored)))
                    found = [moved] if self._has_training_text(moved) else found
            if not found:
                warn(f"{own} cannot be read, so this text is not checked against the run's training text.")
        sketches = [corpus.sketch for corpus in found if corpus.sketch]
        parent = Path(self.settings.init_from or "")
        if self.settings.init_from and Run.exists(parent) and parent.resolve() != self.folder.resolve():
            sketches += Run.open(parent).trained_on(scored).sketches
        return sketches

    def _has_training_text(self, corpus: Corpus) -> bool:
        return corpus.train.fingerprint == self.record["hashes"]["train"]


def new_model(s: Settings, vocab_size: int) -> Transformer:
    """From the run's seed, in loading too: a scheme may draw what it does not save."""
    with seeded(torch.device("cpu"), s.seed):
        return Transformer(s, vocab_size, s.seed)


def fresh_folder(name: str) -> Path:
    """runs/NAME, or runs/NAME-2 and so on. Making the folder is what settles a race for it."""
    for number in itertools.count(1):
        folder = Path("runs") / (name if number == 1 else f"{name}-{number}")
        folder.parent.mkdir(exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """metrics.jsonl has one line for each step. A damaged line is left out."""
    path = folder / "metrics.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, RecursionError):  # a kill can cut the last line short
            row = json.loads(line)
            if isinstance(row, dict) and {"step", "loss", "tokens"} <= row.keys():
                rows.append(row)
    return rows


def resume_flags(folder: str | Path | None) -> str:
    return f"--resume --out {as_argument(str(folder))}"


def hashes(corpus: Corpus) -> dict[str, str]:
    return {
        "tokenizer": corpus.tokenizer.fingerprint,
        "train": corpus.train.fingerprint,
        "validation": corpus.val.fingerprint,
    }
