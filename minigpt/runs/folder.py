"""Opening a run folder: its settings, tokenizer and weights. Nothing in it is ever executed or unpickled."""

import itertools
import json
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from minigpt.config import Settings
from minigpt.data import Corpus, Tokenizer, TokenStore, find_store, prepare
from minigpt.data.cache import digest
from minigpt.data.tokenizer import Origin
from minigpt.devices import seeded
from minigpt.errors import Damaged, UserError, warn
from minigpt.files import parse_json, read_json, write_atomically, write_json
from minigpt.lock import FORMAT_VERSION
from minigpt.model.transformer import Transformer
from minigpt.presets import typed
from minigpt.runs.checkpoints import read_facts, read_tensors

RESTORE = "Restore it from a copy, or train again with another --out."
READER = 2  # the rules by which a new run's text is read. The first release's runs name none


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
        record |= {"start_token": tokenizer.start_token, "reader": READER}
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
        try:
            record = json.loads(raw := config.read_bytes())
            if "model_type" in record:
                raise UserError(f"it describes a Hugging Face model. Write hf:{folder}")
            if record["format_version"] != FORMAT_VERSION:
                raise UserError(
                    f"its format_version is {record['format_version']}, and this minigpt reads "
                    f"{FORMAT_VERSION}. Upgrade minigpt to open it."
                )
            for key in ("vocab_size", "start_token", "hashes", "id"):
                record[key]
            parse_json(raw)  # its checksum
            return cls(folder, Settings(**typed(record["settings"], saved=True)), record)
        except UserError as error:
            raise UserError(f"{config}: {error}") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            reason = f"{type(error).__name__}: {error}"
            raise Damaged(f"{config} is damaged ({reason}). {RESTORE}") from error

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").is_file()

    @property
    def summary(self) -> dict[str, Any]:
        """The final metrics: val_loss, val_ppl, val_bpb, parameters, train_seconds and more."""
        if not self.finished:
            raise UserError(f"{self.folder} is not finished. Continue with train {resume_flags(self.folder)}")
        try:
            summary = read_json(self.folder / "summary.json")
            if not {"val_loss", "train_seconds"} <= summary.keys():
                raise Damaged(f"{self.folder / 'summary.json'} is damaged")
        except Damaged as error:
            raise Damaged(f"{error}. train {resume_flags(self.folder)} writes it again.") from error
        return summary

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
                tokenizer = Tokenizer.load(path, self.record["start_token"])
                if origin := self.record.get("token_origin"):
                    ends = [*origin["end_ids"], tokenizer.start_id]  # which ends a document in our text
                    tokenizer.origin = Origin(**origin | {"end_ids": ends})
                return tokenizer
        raise Damaged(f"{path} is missing, or is not the tokenizer that this run was trained with. {RESTORE}")

    def saved_step(self) -> int | None:
        return read_facts(self.folder / "model.safetensors").get("step")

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
        record = self.record | {"settings": asdict(settings)}
        if record != self.record:
            write_json(self.folder / "config.json", record)
        return Run(self.folder, settings, record)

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
        if facts.get("step", self.settings.steps) < self.settings.steps:
            warn(f"{self.folder} is unfinished: these weights are from step {facts['step']}.")
        return model.eval()

    def find_text(self, read: Callable[[bool], Corpus]) -> Corpus:
        """By the rules that it was first read by, or else by today's. The caller compares the hashes."""
        if "reader" not in self.record:
            with suppress(UserError):
                if (corpus := read(True)).val.fingerprint == self.record["hashes"]["validation"]:
                    return corpus
        return read(False)

    def validation_text(self) -> TokenStore:
        """The very tokens that the run was validated on: from the cache, or made again."""
        wanted = self.record["hashes"]["validation"]
        remedy = "Name a text to score with --data."
        try:
            store = (
                find_store(wanted)
                or self.find_text(lambda lenient: prepare(self.settings, self.tokenizer(), lenient)).val
            )
        except UserError as error:
            raise UserError(f"the run's own text cannot be read: {error} {remedy}") from error
        if store.fingerprint != wanted:
            source = self.settings.val_data or self.settings.data
            raise UserError(f"{source} has changed since this run was trained. {remedy}")
        return store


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
            if {"step", "loss", "tokens"} <= (row := parse_json(line)).keys():
                rows.append(row)
    return rows


def resume_flags(folder: str | Path | None) -> str:
    return f"--resume --out {shlex.quote(str(folder))}"


def hashes(corpus: Corpus) -> dict[str, str]:
    return {
        "tokenizer": corpus.tokenizer.fingerprint,
        "train": corpus.train.fingerprint,
        "validation": corpus.val.fingerprint,
    }
