"""What `evaluate`, `probe` and `inspect` share: opening the model and the text, and saving the results."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from minigpt.data import Tokenizer, TokenStore, prepare, prepare_scored
from minigpt.data.cache import digest
from minigpt.data.corpus import HELD_OUT_PART, TrainedOn, prepare_strings
from minigpt.data.overlap import distinct_sketches
from minigpt.data.tasks import LONGEST, Task, find_task
from minigpt.kernels.products import precision
from minigpt.loading import Model, is_path, opened, run_of, why_not_ours
from minigpt.measure.cost import Work
from minigpt.measure.plan import Series, as_trained, plan_request
from minigpt.measure.room import fits_in_memory, longest_inside, require_window
from minigpt.options import MeasureOptions
from minigpt.positions.own_code import code_hash
from minigpt.runs.checkpoints import checksum
from minigpt.runs.folder import Run, home_of
from minigpt.runs.records import RESULTS
from minigpt.settings import DataSettings
from minigpt.support.devices import reuse_freed_memory
from minigpt.support.errors import Incomplete, UserError, note
from minigpt.support.files import as_json, cache_folder, finite, write_together
from minigpt.support.lock import FORMAT_VERSION, holds, own_names, require_free

DEFAULT_TEXT = "sotu:validation"  # for a model that brings no text of its own
HASHED_TOKENS = 5_000_000
LARGE = 10_000_000  # parameters
Kind = Literal["evaluation", "probe"]
Results = TypeVar("Results", bound=dict[str, Any])
Files = Callable[[dict[str, Any]], dict[str, bytes | str]]


@dataclass(frozen=True)
class EvaluationData:
    name: str
    store: TokenStore
    task: Task | None = None
    start: int | None = None  # the token that replaces the first of each window, if any does


class Measurement:
    def __init__(
        self, kind: Kind, model: Model, options: MeasureOptions, others: Sequence[Model] = ()
    ) -> None:
        """`others` are all the models of a comparison, this one included."""
        reuse_freed_memory()
        self.kind, self.options, self.is_saved = kind, options, is_path(model)
        self.model, self.tokenizer = opened(model, options.device)
        self.source = self.model.source
        self.run = run_of(self.source) if self.source else None
        self.model.settings = as_trained(self.model.settings, options)
        self.data = evaluation_data(self.run, options, self.tokenizer, _runs_among(others))
        # Only a run that began from a Hugging Face model inherits the name of its tokenizer.
        is_tuned = self.run and self.run.settings.init_from and self.run.settings.tokenizer.startswith("hf:")
        self.is_large = sum(p.numel() for p in self.model.parameters()) >= LARGE
        self.needs_sinks = bool(is_tuned) or self.source.startswith("hf:") or self.is_large
        is_ours = not why_not_ours(self.model)
        self.series: list[Series]
        self.series, self.lengths = plan_request(
            self.model.settings, options, bool(others), is_ours, self.needs_sinks
        )
        self.inside = longest_inside(self.model, self._document_lengths())
        self.notes: list[str] = []
        if not options.lengths:
            self._fit_default_lengths()
        for line in self.series:
            self.model.scaled("auto" if line.is_auto else line.scaling)  # which transformers may lack
        self._refuse_if_too_long()

    def _document_lengths(self) -> np.ndarray | None:
        """None where examples are made to any length."""
        if self.data.task or set(getattr(self.options, "probes", ())) == {"passkey"}:
            return None
        return np.diff(self.data.store.offsets) - 1

    def _fit_default_lengths(self) -> None:
        """Lengths that the memory cannot hold are left out. If 1× is out of reach, all are shorter."""
        trained, usual = self.model.settings.context, self.lengths
        if self.inside == trained:
            self.lengths = [n for n in usual if self.model.why_too_long(n) or fits_in_memory(self.model, n)]
        else:
            halvings = {max(1, self.inside // 2**times) for times in range(len(usual))}
            shorter = self.options.replace(lengths=tuple(map(str, halvings)))
            series, self.lengths = plan_request(self.model.settings, shorter, among_others=True)
            if not self.options.factor:  # the default scalings would have nothing to extend
                self.series = series
        if self.lengths != usual:
            self.notes.append(
                f"the lengths end at {self.lengths[-1]:,} tokens, since the text or the memory allows no more"
            )

    def computing(self) -> AbstractContextManager[None]:
        return precision(self.model.tokens.device, self.options.precision == "bf16")

    def _refuse_if_too_long(self) -> None:
        room = math.inf if self.data.task else np.diff(self.data.store.offsets).max()
        longest = max((n for n in self.lengths if n < room and not self.model.why_too_long(n)), default=0)
        if self.data.task and longest > LONGEST:
            raise UserError(f"a task has at most {LONGEST:,} tokens, not {longest:,}. Lower --lengths.")
        require_window(self.model, longest, "Lower --lengths.")

    def plan(self, work: Work) -> dict[str, Any]:
        with self.computing():
            return {"model": self.source, "data": self.data.name} | work.plan()

    def do(self, work: Work, compute: Callable[[str], dict[str, Any]], *asked: object) -> dict[str, Any]:
        def home() -> Path:
            options = self.options.model_dump() | {"out": None, "device": str(self.model.tokens.device)}
            model = checksum(self.model.state_dict()), repr(self.model.settings), self._code_hash()
            key = digest(model, self.data.store.fingerprint, repr(options), list(work.parts), asked)
            return cache_folder() / "unfinished" / key

        with self.computing():
            return work.run(compute, home)

    def _code_hash(self) -> str | None:
        s = self.model.settings
        return code_hash(s.pos, [s.layout.rope.scaling, *(line.scaling for line in self.series)])

    def results(self, found: dict[str, Any]) -> dict[str, Any]:
        """A loaded model may have been changed since, so its results are not its run's."""
        s, run, store = self.model.settings, self.run if self.is_saved else None, self.data.store
        documents = (self.tokenizer.decode(store.document(i).tolist()) for i in range(store.documents))
        return {
            "format_version": FORMAT_VERSION,
            "model": self.source + ("" if self.is_saved else " (as loaded)"),
            "run_id": run and run.record.id,
            "step": run and self.model.step,
            "pos": s.pos,
            "training_length": s.context,
            "precision": self.options.precision,
            "start_token": self.data.start is not None,
            "data": self.data.name,
            "data_hash": store.fingerprint,
            "text_hash": digest(list(documents)) if len(store.tokens) < HASHED_TOKENS else store.fingerprint,
            "tokenizer_hash": self.tokenizer.fingerprint,
            "code_hash": self._code_hash(),
        } | finite(found)

    def own_folder(self, results: dict[str, Any], asked: object) -> Path | None:
        """Named after what was asked, so that one measurement never replaces a different one."""
        if not self.is_saved:
            return None
        cells = [line.keys(self.model.settings, length) for line in self.series for length in self.lengths]
        unusual = ["bf16"] * (results["precision"] == "bf16") + ["start"] * results["start_token"]
        facts = [results[key] for key in ("step", "data_hash", "code_hash", "training_length")]
        name = "-".join(filter(None, [results.get("protocol"), digest(facts, cells, asked, *unusual)[:6]]))
        return home_of(self.source, self.run) / f"{self.kind}s" / name


def _runs_among(models: Sequence[Model]) -> list[Run]:
    loaded = [model[0] if isinstance(model, tuple) else model for model in models]
    sources = [model if is_path(model) else getattr(model, "source", "") for model in loaded]
    return [run for run in map(run_of, filter(None, sources)) if run]


def checked_out(out: str | None, kind: Kind, files: Iterable[str]) -> Path | None:
    """--out, before any work. `files` are those that may be written beside results.json."""
    if not out:
        return None
    folder = Path(out).expanduser()
    if holds(folder, "probe" if kind == "evaluation" else "evaluation"):
        note(f"{folder / RESULTS} is of another command, and is kept. These go in {folder / kind}.")
        folder /= kind
    require_free(folder, kind, [RESULTS, *files])
    return folder


def saved(results: dict[str, Any], folder: Path | None, kind: Kind, files: Files) -> dict[str, Any]:
    """The results with their `folder`. If that cannot be written, it is unchanged and `unsaved` says why."""
    if folder is None:
        return results | {"folder": None}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # results.json comes first, since it marks the other files as ours.
        write_together(folder, {RESULTS: as_json(results)} | files(results), own_names(folder, kind))
    except OSError as error:
        reason = f"the results could not be saved in {folder} ({error.strerror})."
        return results | {
            "folder": None,
            "unsaved": f"{reason} Make room, or give another folder with --out.",
        }
    return results | {"folder": str(folder)}


def delivered(results: Results) -> Results:
    """The results, if they were all saved. Otherwise they go with the error, so that the work is not lost."""
    for part in [results, *results.get("models", [])]:
        if "unsaved" in part:
            raise Incomplete(part["unsaved"], results)
    return results


def evaluation_data(
    run: Run | None, options: MeasureOptions, tokenizer: Tokenizer, others: Sequence[Run] = ()
) -> EvaluationData:
    """The text to score, without any that this run, or any run of a comparison, was trained on."""
    by_default = run is None and tokenizer.expects_start
    start = (
        tokenizer.start_id
        if options.start_token == "on" or (options.start_token == "auto" and by_default)
        else None
    )
    source = options.data if options.data is not None else run.settings.data if run else DEFAULT_TEXT
    if not options.text and (task := find_task(source)):
        return EvaluationData(source, prepare(DataSettings(data=source), tokenizer).val, task)
    if run and options.data is None and not options.text:
        return EvaluationData(
            run.settings.val_data or HELD_OUT_PART + source, run.validation_text(), start=start
        )

    runs = others or ([run] if run else [])  # models side by side are scored on one text
    each = [one.trained_on(options.data) for one in runs]
    validations = {trained_on.validation for trained_on in each}
    sketches = distinct_sketches(sketch for trained_on in each for sketch in trained_on.sketches)
    seen = TrainedOn(sketches, validations.pop() if len(validations) == 1 else None)
    if options.text:
        return EvaluationData(*prepare_strings(options.text, tokenizer, seen), start=start)
    return EvaluationData(*prepare_scored(source, options.reading, tokenizer, seen), start=start)
