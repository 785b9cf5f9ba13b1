"""The table that `evaluate` fills: a row for each series at each length, on a text or on a task.

A series is a scaling, perhaps with a fixed factor. A cell is a series at one length (measure/plan.py).
A task is a source of made-up questions and answers (data/tasks.py), and text_grid.py has the grid for a text.
"""

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minigpt.data.tasks import Task, why_too_short
from minigpt.measure.cost import Part, Passes
from minigpt.measure.driver import NOT_FINITE, Measurement
from minigpt.measure.evaluation.comparison import mark_best
from minigpt.measure.evaluation.display import Evaluation
from minigpt.measure.plan import Cell, Series, label
from minigpt.measure.scoring import held_out_examples, score_answers
from minigpt.measure.statistics import Totals
from minigpt.model.language_model import LanguageModel
from minigpt.model.transformer import Transformer
from minigpt.options import EvaluateOptions
from minigpt.support.devices import seeded
from minigpt.support.errors import UserError
from minigpt.support.tables import Row


class Grid(ABC):
    """The cells of one model's evaluation. A subclass says how a cell is scored and what its row holds."""

    main_metric: str  # by which the best row of a column is marked
    metrics: tuple[str, ...]  # the keys that every row has, measured or not
    passes: dict[int, list[Passes]]  # what a cell of each length runs
    sampling: dict[str, Any]  # the protocol, the stride and the most targets, as the results give them

    def __init__(
        self, measurement: Measurement, options: EvaluateOptions, why_no_room: Callable[[int], str | None]
    ) -> None:
        """`why_no_room` gives the reason why the text or the task does not allow a length, or None."""
        self.measurement = measurement
        self.options = options
        self.settings = measurement.settings
        # For each length that was asked for, the reason why it cannot be measured, if there is one.
        self.obstacles = {n: measurement.model.why_too_long(n) or why_no_room(n) for n in measurement.lengths}
        self.measurable_lengths = [length for length, obstacle in self.obstacles.items() if not obstacle]
        self.cells = [
            series.cell(self.settings, n) for series in measurement.series for n in self.measurable_lengths
        ]
        self.outcomes: dict[Cell, Any] = {}  # what `score` returned for each cell whose loss is finite
        self.totals: list[dict[str, Totals]] = []  # each row's sums by document, under the metric's key

    @abstractmethod
    def score(self, model: LanguageModel, length: int) -> dict[str, Any]:
        """Score the model, which is scaled already, at this length. Return {} if the loss is not finite."""

    @abstractmethod
    def row(self, series: Series, length: int) -> Row:
        """The metrics of a cell that was measured, with the keys `note` and `totals` (for `self.totals`)."""

    def evaluate(self, out: Path | None) -> Evaluation:
        """Measure the cells and save the results.

        Many cells are one computation, such as all those with a factor of 1, or `dynamic` and `ntk` at one
        length. These share a part of the work, which is named after the first of them.
        """
        parts: dict[str, Part] = {}
        part_of_cell: dict[Cell, str] = {}
        part_of_computation: dict[object, str] = {}
        for cell in dict.fromkeys(self.cells):
            model = self.measurement.model.scaled(cell.scaling, cell.factor)
            passes = self.passes[cell.length]
            sizes = sorted({p.length for p in passes})  # windows at the end of a document may be shorter
            computation = cell.length, *(_fingerprint(model, size) for size in sizes)
            name = part_of_computation.setdefault(computation, self._part_name(cell))
            part_of_cell[cell] = name
            parts.setdefault(name, Part(partial(self.score, model, cell.length), passes))

        def assemble(outcomes: dict[str, Any]) -> dict[str, Any]:
            self.outcomes = {cell: outcomes[name] for cell, name in part_of_cell.items() if outcomes[name]}
            return self.sampling | self.results()

        # The request is hashed into the name of the results' folder. A stride that the user gave differs
        # from an equal default, since only the default shrinks in short windows (`TextGrid._windows`).
        request = [self.sampling["stride"], self.sampling["max_tokens"]]
        if self.options.stride:
            request.append("given")
        return self.measurement.carry_out(Evaluation, parts, assemble, request, out)

    def _part_name(self, cell: Cell) -> str:
        name = label(str(cell.scaling), None, self.settings.pos)
        if cell.factor:
            name += f" ×{cell.factor:.12g}"
        return f"{name} at {cell.length:,}"

    def results(self) -> dict[str, Any]:
        """The rows, series and notes that follow from the cells' outcomes."""
        rows = []
        all_series = self.measurement.series
        for series, length in itertools.product(all_series, self.obstacles):
            row: Row = series.keys(self.settings, length) | dict.fromkeys(self.metrics)
            if length in self.measurable_lengths and series.cell(self.settings, length) in self.outcomes:
                row |= self.row(series, length)
            else:
                row["note"] = self.obstacles[length] or NOT_FINITE
            self.totals.append(row.pop("totals", {}))
            rows.append(row)
        mark_best(rows, self.totals, self.main_metric, "length")
        return {
            "rows": rows,
            "series": [{"scaling": name, "fixed_factor": factor} for name, factor in all_series],
            "notes": self.measurement.notes,
        }


class TaskGrid(Grid):
    """Accuracy on a task's held-out examples, which are made to each length."""

    main_metric = "accuracy"
    metrics = (
        *("accuracy", "accuracy_low", "accuracy_high", "exact"),
        *("loss", "ppl", "bpb", "tokens", "examples", "behind_best"),
    )

    def __init__(self, measurement: Measurement, options: EvaluateOptions, task: Task) -> None:
        if options.protocol != "same-targets" or options.stride:
            raise UserError("a task is scored on its answers. Leave out --protocol and --stride.")
        super().__init__(measurement, options, why_too_short)
        self.sampling = {
            "protocol": "task",
            "stride": None,
            "max_tokens": options.max_tokens,
            "chance": task.chance,
        }
        # The longest come first, since they are the likeliest to be refused as too many tokens.
        self.examples = {
            n: held_out_examples(task, n, options.max_tokens) for n in reversed(self.measurable_lengths)
        }
        self.passes = {n: [Passes(len(tokens), n)] for n, (tokens, _) in self.examples.items()}

    def score(self, model: LanguageModel, length: int) -> dict[str, Any]:
        examples = self.examples[length]
        metrics = score_answers(model, self.measurement.tokenizer, examples, self.options.batch_size)
        if not math.isfinite(metrics["loss"]):
            return {}
        return metrics

    def row(self, series: Series, length: int) -> Row:
        row = self.outcomes[series.cell(self.settings, length)] | {"note": ""}
        row["totals"] = {"accuracy": Totals(*np.array(row.pop("mistakes")))}
        return row


@torch.inference_mode()
def _fingerprint(model: LanguageModel, length: int) -> str:
    """A text that stands for all that the model's scaling does at this length.

    Under equal fingerprints, the same weights compute the same.
    """
    if not isinstance(model, Transformer):  # transformers has only scalings of the frequencies
        rope = model.settings.layout.rope
        return _described(rope.scaling.frequencies(rope.parameters(length)))
    with seeded(model.device):
        # A layer's plan holds the rotations and biases that its attention applies (model/banded.py).
        plans = model.plan(torch.arange(length, device=model.device), length)
    return str(list(map(cache(_described), plans)))  # layers often share a plan


def _described(value: Any) -> str:
    """A plan, or a piece of one, as text. Its functions are left out, since no scaling changes them."""
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(value.cpu().numpy().tobytes()).hexdigest()
    if is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        return str(list(map(_described, value)))
    if callable(value):
        return ""
    return repr(value)
