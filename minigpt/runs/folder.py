"""A run folder: its record, settings, tokenizer and text. Nothing in it is ever executed or unpickled.

A run is one training of one model, and its record is its config.json. A sketch (data/overlap.py) holds hashes
of a text, by which copies of it are known. A fine-tune's parent is the model that it started from.
This module needs no torch. checkpoints.py reads and writes the weights.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from minigpt.data import Corpus, Tokenizer, TokenStore, find_store, prepare
from minigpt.data.cache import copy_store, digest
from minigpt.data.corpus import TrainedOn
from minigpt.data.overlap import Sketch
from minigpt.data.sources import BUILT_IN_TOKENIZERS, Selector, select
from minigpt.data.tasks import find_task
from minigpt.data.tokenizer import Origin
from minigpt.runs import migrations
from minigpt.runs.records import RESTORE, Hashes, Json, RunRecord, Summary, read_record
from minigpt.settings import Settings
from minigpt.support.errors import Damaged, UserError, errors_in
from minigpt.support.files import PathLike, as_argument, read_json, write_atomically, write_json
from minigpt.support.lock import FORMAT_VERSION


@dataclass(frozen=True)
class Run:
    """A run folder. It can be used wherever a path can."""

    folder: Path
    record: RunRecord  # config.json

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Run({str(self)!r})"

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / "config.json").is_file()

    @classmethod
    def create(cls, folder: Path, settings: Settings, tokenizer: Tokenizer, facts: Json) -> "Run":
        """Begin a run in this folder. `facts` are the keys of its record that the other arguments lack."""
        record = RunRecord(
            format_version=FORMAT_VERSION,
            settings=settings.model_dump(),
            start_token=tokenizer.start_token,
            **facts,
        )
        if tokenizer.origin:
            record.token_origin = asdict(tokenizer.origin)
        write_atomically(folder / "tokenizer.json", tokenizer.to_json())
        write_json(folder / "config.json", record.as_stored())  # last, since it marks the folder as a run
        return cls(folder, record)

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        """Open a run of any release. Its files stay as they are."""
        folder = Path(path).expanduser()
        remedy = "Give a folder made by train, or hf:ID for a hub model."
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. {remedy}")
        if not cls.exists(folder):
            raise UserError(f"{folder} has no config.json. {remedy}")
        return cls(folder, migrations.read_run(folder / "config.json"))

    @cached_property
    def settings(self) -> Settings:
        """The record's settings, checked."""
        with errors_in(self.folder / "config.json"):
            return Settings(**self.record.settings)

    def with_settings(self, settings: Settings) -> "Run":
        """Save what a resumption has changed, such as where the text now is, for the next one."""
        if settings == self.settings:
            return self
        return self.with_record(settings=settings.model_dump())

    def with_record(self, **changes: Any) -> "Run":
        """Change some keys of config.json, and return the run as it then is."""
        record = self.record.model_copy(update=changes)
        if record.model_dump() != self.record.model_dump():
            write_json(self.folder / "config.json", record.as_stored())
        return Run(self.folder, record)

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").is_file()

    @property
    def summary(self) -> Json:
        """The final metrics: val_loss, val_ppl, val_bpb, parameters, train_seconds and more."""
        resume = f"train {resume_flags(self.folder)}"
        if not self.finished:
            raise UserError(f"{self} is not finished. Continue with {resume}")
        return read_record(self.folder / "summary.json", Summary, f"{resume} writes it again.").as_stored()

    @property
    def is_untouched(self) -> bool:
        """Whether the run failed before its first step, and so holds nothing to lose."""
        saved = ("model.safetensors", "summary.json", "checkpoints")
        return not read_metrics(self.folder) and not any((self.folder / name).exists() for name in saved)

    def tokenizer(self) -> Tokenizer:
        """Return the run's tokenizer. That of a fine-tune has the special tokens of its pretrained parent."""
        path = self.folder / "tokenizer.json"
        fingerprint = None
        with suppress(Damaged):
            # The file itself is hashed, since a later `tokenizers` may spell the same tokenizer otherwise.
            fingerprint = digest(read_json(path))
        if fingerprint != self.record.hashes.tokenizer:
            raise Damaged(
                f"{path} is missing, or is not the tokenizer that this run was trained with. {RESTORE}"
            )
        tokenizer = Tokenizer.load(path, self.record.start_token)
        origin = self.record.token_origin
        if origin:
            # In our text, the next start token is what ends a document.
            end_ids: Any = [*origin["end_ids"], tokenizer.start_id]
            tokenizer.origin = Origin(**origin | {"end_ids": end_ids})
        return tokenizer

    def keep_text(self, corpus: Corpus, sketches: Sequence[Sketch]) -> "Run":
        """Store the validation tokens, and the sketches of the text that the run and its parents train on."""
        if corpus.task:
            return self
        if self.kept_validation() is None:
            copy_store(corpus.val, self.folder / "validation")
        for sketch in sketches:
            sketch.save(self.folder / "trained-on")
        return self.with_record(trained_on=[sketch.fingerprint for sketch in sketches])

    def kept_validation(self) -> TokenStore | None:
        """Return the run's own copy of its validation tokens, unless that is missing or damaged."""
        return find_store(self.record.hashes.validation, self.folder / "validation")

    def validation_text(self) -> TokenStore:
        """Return the very tokens that the run was validated on: its copy, the cache's, or made again."""
        wanted = self.record.hashes.validation
        remedy = "Name a text to score with --data."
        try:
            store = self.kept_validation() or find_store(wanted) or self.read_text(self.settings).val
        except UserError as error:
            raise UserError(f"the run's own text cannot be read: {error} {remedy}") from error
        if store.fingerprint != wanted:
            source = self.settings.val_data or self.settings.data
            raise UserError(f"{source} has changed since this run was trained. {remedy}")
        return store

    def read_text(self, settings: Settings, tokenizer: Tokenizer | None = None) -> Corpus:
        """Read and split the text of these settings as the run's was. The caller compares the hashes."""
        tokenizer = tokenizer or self.tokenizer()

        def read(settings: Settings, selector: Selector) -> Corpus:
            if settings.tokenizer in BUILT_IN_TOKENIZERS and not settings.init_from:
                with suppress(UserError):
                    corpus = prepare(settings, select=selector)  # as training did, so the cache has it
                    if corpus.tokenizer.fingerprint == tokenizer.fingerprint:
                        return corpus
            return prepare(settings, tokenizer, select=selector)

        return migrations.text_as_it_was_read(self.record, settings, read) or read(settings, select)

    def trained_on(self, scored: str | None = None) -> TrainedOn:
        """Return sketches of the training text of the run and its parents, which must not be scored.

        `scored` is the source that is about to be scored. It helps to find that text if sketches are missing.
        """
        kept = [Sketch.load(self.folder / "trained-on", name) for name in self.record.trained_on]
        sketches = list(filter(None, kept))
        are_missing = not kept or None in kept
        if are_missing and not find_task(self.settings.data):
            sketches += migrations.sketch_again(self.record, self.settings, scored, self.read_text)
            parent = self.settings.init_from
            if parent and Run.exists(Path(parent)) and not self.folder.samefile(parent):
                sketches += Run.open(parent).trained_on(scored).sketches
        return TrainedOn(sketches, self.record.hashes.validation)


def hashes(corpus: Corpus) -> Hashes:
    """Return the fingerprints by which a run knows this corpus again."""
    return Hashes(
        tokenizer=corpus.tokenizer.fingerprint,
        train=corpus.train.fingerprint,
        validation=corpus.val.fingerprint,
    )


def fresh_folder(name: str) -> Path:
    """Make runs/NAME, or else runs/NAME-2 and so on. Making the folder is what settles a race for it."""
    folder = Path("runs", name)
    folder.parent.mkdir(exist_ok=True)
    number = 1
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        number += 1
        folder = Path("runs", f"{name}-{number}")


def home_of(source: str, run: Run | None) -> Path:
    """Return the folder for a model's measurements: its run's, or else one in runs/ named after `source`."""
    if run:
        return run.folder
    return Path("runs", re.sub(r"[^\w.]+", "-", source)[-100:])


def read_metrics(folder: Path) -> list[Json]:
    """Read metrics.jsonl, which has one line for each step. A damaged line is left out."""
    return _metrics_in(_lines_of_metrics(folder))


def read_curve(folder: Path, steps: int) -> list[list[float]] | None:
    """Return the tokens seen and the loss at each validation, or None if some of the steps are lost."""
    lines = _lines_of_metrics(folder)
    rows = _metrics_in([line for line in lines if b"val_loss" in line])  # To parse them all would be slow.
    if len(lines) < steps or not _metrics_in(lines[-1:]):
        return None
    return [[row["tokens"], row["val_loss"]] for row in rows]


def _lines_of_metrics(folder: Path) -> list[bytes]:
    with suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_bytes().splitlines()
    return []


def _metrics_in(lines: list[bytes]) -> list[Json]:
    rows = []
    for line in lines:
        with suppress(ValueError, RecursionError):  # a kill can cut the last line short
            row = json.loads(line)
            if isinstance(row, dict) and {"step", "loss", "tokens"} <= row.keys():
                rows.append(row)
    return rows


def resume_flags(folder: PathLike | None) -> str:
    """Return the flags of `train` that continue this run, for the user to paste."""
    return f"--resume --out {as_argument(str(folder))}"
