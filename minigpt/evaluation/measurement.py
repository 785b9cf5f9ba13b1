"""What `evaluate` and `probe` share: opening the model and the text, and saving the results."""

import math
import os
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from minigpt.config import DataSettings
from minigpt.data import Tokenizer, TokenStore, prepare, prepare_scored
from minigpt.data.cache import digest
from minigpt.data.tasks import LONGEST, Task, find_task
from minigpt.devices import require_memory, reuse_freed_memory
from minigpt.errors import UserError, note, warn
from minigpt.evaluation.plan import Series, as_trained, plan_request
from minigpt.files import PathLike, finite, write_atomically, write_json
from minigpt.kernels.products import precision
from minigpt.loading import load, run_of
from minigpt.lock import FORMAT_VERSION, holds, own_names, require_free
from minigpt.model.transformer import Transformer
from minigpt.options import MeasureOptions
from minigpt.positions.own_code import code_hash
from minigpt.runs.folder import Run

DEFAULT_TEXT = "sotu:validation"  # for a model that brings no text of its own
RESULTS = "results.json"


@dataclass(frozen=True)
class EvaluationData:
    name: str
    store: TokenStore
    task: Task | None = None


class Measurement:
    def __init__(
        self,
        kind: Literal["evaluation", "probe"],
        model: PathLike,
        options: MeasureOptions,
        files: Iterable[str],
    ) -> None:
        """`files` are those that it may write beside results.json."""
        self.kind, self.source, self.precision = kind, os.fspath(model), options.precision
        self.out = Path(options.out).expanduser() if options.out else None
        if self.out and holds(self.out, "probe" if kind == "evaluation" else "evaluation"):
            note(f"{self.out / RESULTS} is of another command, and is kept. These go in {self.out / kind}.")
            self.out /= kind
        if self.out:
            require_free(self.out, kind, [RESULTS, *files])
        reuse_freed_memory()
        self.run = run_of(model)
        self.model: Transformer
        self.model, self.tokenizer = load(model, device=options.device)
        self.model.settings = as_trained(self.model.settings, options)
        self.series: list[Series]
        self.series, self.lengths = plan_request(self.model.settings, options)
        self.data = _evaluation_data(self.run, options, self.tokenizer)
        self._refuse_if_too_long()

    def computing(self) -> AbstractContextManager[None]:
        return precision(self.model.tokens.device, self.precision == "bf16")

    def _refuse_if_too_long(self) -> None:
        s, room = self.model.settings, math.inf if self.data.task else np.diff(self.data.store.offsets).max()
        longest = max((n for n in self.lengths if n < room and not self.model.why_too_long(n)), default=0)
        if self.data.task and longest > LONGEST:
            raise UserError(f"a task has at most {LONGEST:,} tokens, not {longest:,}. Lower --lengths.")
        held = 3 * s.dim + max(5 * s.heads * s.head_size, 3 * s.mlp_size)  # for each token, within a layer
        purpose = f"a window of {longest:,} tokens"
        require_memory(4 * held * longest, self.model.tokens.device, purpose, "Lower --lengths.")

    def save(
        self, found: dict[str, Any], asked: object, files: Callable[[dict[str, Any]], dict[str, bytes | str]]
    ) -> dict[str, Any]:
        """The whole results, with their `folder`, which is None if it cannot be written."""
        s, run = self.model.settings, self.run
        results = {
            "format_version": FORMAT_VERSION,
            "model": self.source,
            "run_id": run and run.record["id"],
            "step": run and run.saved_step(),
            "pos": s.pos,
            "training_length": s.context,
            "precision": self.precision,
            "data": self.data.name,
            "data_hash": self.data.store.fingerprint,
            "tokenizer_hash": self.tokenizer.fingerprint,
            "code_hash": code_hash(s.pos, [s.layout.rope.scaling, *(line.scaling for line in self.series)]),
        } | finite(found)
        # Named after what was asked, so that one measurement never replaces a different one.
        cells = [line.keys(s, length) for line in self.series for length in self.lengths]
        asked = asked if self.precision == "fp32" else [asked, self.precision]
        name = digest(
            [results[key] for key in ("step", "data_hash", "code_hash", "training_length")], cells, asked
        )[:6]
        home = run.folder if run else Path("runs") / re.sub(r"[^\w.]+", "-", self.source)[-100:]
        folder = self.out or home / f"{self.kind}s" / "-".join(filter(None, [found.get("protocol"), name]))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for stale in own_names(folder, self.kind) - {RESULTS}:  # of the results that these replace
                (folder / stale).unlink(missing_ok=True)
            # First, since it marks the other files as ours.
            write_json(folder / RESULTS, results)
            for file, content in files(results).items():
                write_atomically(folder / file, content)
        except OSError as error:
            warn(f"cannot write to {folder} ({error.strerror}). Give another folder with --out.")
            return results | {"folder": None}
        return results | {"folder": str(folder)}


def _evaluation_data(run: Run | None, options: MeasureOptions, tokenizer: Tokenizer) -> EvaluationData:
    source = options.data if options.data is not None else run.settings.data if run else DEFAULT_TEXT
    if task := find_task(source):
        return EvaluationData(source, prepare(DataSettings(data=source), tokenizer).val, task)
    if options.data is None and run:
        return EvaluationData(
            run.settings.val_data or f"the held-out part of {source}", run.validation_text()
        )
    return EvaluationData(source, prepare_scored(source, options.reading, tokenizer))
