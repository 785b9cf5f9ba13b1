"""`evaluate`: perplexity at each length under each scaling."""

import math
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from minigpt.data.tasks import Task, why_too_short
from minigpt.errors import UserError
from minigpt.evaluation import display
from minigpt.evaluation.measurement import Measurement
from minigpt.evaluation.plan import Series, Windowing
from minigpt.evaluation.protocols import far_targets
from minigpt.evaluation.scoring import (
    TASK_METRICS,
    Score,
    fingerprint,
    held_out_examples,
    score,
    score_answers,
)
from minigpt.evaluation.statistics import interval, usable_length
from minigpt.files import PathLike
from minigpt.options import EvaluateOptions, takes
from minigpt.positions.layers import layer_kinds
from minigpt.positions.scalings import Scaling

Cell = tuple[Scaling, float | None, int]  # with its factor and its length
FEW_TARGETS = 500
NOT_FINITE = "the model's output is not finite"
METRICS = (
    *("loss", "ppl", "bpb", "tokens", "documents", "ppl_low", "ppl_high"),
    *("ratio", "ratio_low", "ratio_high", "ppl_inside"),
    *("versus", "versus_low", "versus_high"),
    *("far_loss", "rest_loss", "far_tokens"),
)


@takes(EvaluateOptions)
def evaluate(model: PathLike, *, options: EvaluateOptions) -> dict[str, Any]:
    """Measure a model, write the results and their plots to a folder, and return the results."""
    m = Measurement("evaluation", model, options, display.FILES)
    with m.computing():
        found = (
            _on_task(m, m.data.task, options)
            if m.data.task
            else _Grid(m, options).measure(m.series, m.lengths)
        )
    return m.save(found, [found["stride"], found["max_tokens"]], display.files)


def _on_task(m: Measurement, task: Task, options: EvaluateOptions) -> dict[str, Any]:
    if options.protocol != "same-targets" or options.stride:
        raise UserError("a task is scored on its answers. Leave out --protocol and --stride.")
    reasons = {length: m.model.why_too_long(length) or why_too_short(length) for length in m.lengths}
    examples = {n: held_out_examples(task, n, options.max_tokens) for n in m.lengths[::-1] if not reasons[n]}

    def row(line: Series, length: int) -> dict[str, Any]:
        cell = line.keys(m.model.settings, length) | dict.fromkeys(TASK_METRICS)
        if reasons[length]:
            return cell | {"note": reasons[length]}
        scaled = m.model.scaled(line.scaling, cell["factor"])
        metrics = score_answers(scaled, m.tokenizer, examples[length], options.batch_size)
        return cell | (metrics | {"note": ""} if math.isfinite(metrics["loss"]) else {"note": NOT_FINITE})

    return {
        **{"protocol": "task", "stride": None, "max_tokens": options.max_tokens, "chance": task.chance},
        "rows": [row(line, length) for line in m.series for length in m.lengths],
        "series": [{"scaling": line.name, "fixed_factor": line.fixed_factor} for line in m.series],
        "notes": [],
    }


class _Grid:
    def __init__(self, m: Measurement, options: EvaluateOptions) -> None:
        self.model, self.tokenizer, self.batch_size = m.model, m.tokenizer, options.batch_size
        self.trained = m.model.settings.context
        self.text = Windowing(m.data.store, m.lengths, self.trained, options)
        self._own = Series(m.model.settings.layout.rope.scaling)
        self.scores: dict[Cell, Score] = {}

    def measure(self, series: list[Series], lengths: list[int]) -> dict[str, Any]:
        possible = [length for length in lengths if not self._why_impossible(length)]
        self.longest = max(possible, default=0)
        self._score_all(series, possible)
        baseline = None if self.text.why_no_baseline else self.scores[self._cell(self._own, self.trained)]
        baseline = baseline if baseline and math.isfinite(baseline.loss) else None
        results: dict[str, Any] = {
            key: getattr(self.text, key) for key in ("protocol", "stride", "max_tokens")
        }
        results |= {
            "baseline_ppl": baseline and baseline.ppl,
            "rows": [],
            "series": [],
            "notes": self._notes(series),
        }
        for line in series:
            rows = [self._row(line, length, baseline, series[0]) for length in lengths]
            usable = usable_length({row["length"]: row["ratio"] for row in rows}, self.trained)
            summary = {"scaling": line.name, "fixed_factor": line.fixed_factor, "usable_length": usable}
            results["rows"] += rows
            results["series"].append(summary | {"loss_by_position": self._by_position(line)})
        return results

    def _notes(self, series: list[Series]) -> list[str]:
        notes = []
        if reason := self.text.why_no_baseline:
            notes.append(f"there are no ratios to 1× and no usable length, since {reason}")
        fewest = min((found.tokens for found in self.scores.values()), default=FEW_TARGETS)
        if fewest < FEW_TARGETS:
            notes.append(f"with only {fewest} targets, these numbers are mostly noise")
        kinds = layer_kinds(self.model.settings.layout)
        if len(series) > 1 and not any(kind.rotates and kind.is_scaled for kind in kinds):
            notes.append(
                "a scaling reaches only layers that do not rotate here, so frequencies change nothing"
            )
        return notes

    def _cell(self, line: Series, length: int) -> Cell:
        return line.scaling, line.factor(self.model.settings, length), length

    def _why_impossible(self, length: int) -> str | None:
        return self.model.why_too_long(length) or self.text.why_too_short(length)

    def _score_all(self, series: list[Series], lengths: list[int]) -> None:
        cells = [self._cell(line, length) for line in series for length in lengths]
        if not self.text.why_no_baseline:  # at 1×: the model as it is, and under each cell's scaling
            cells += [self._cell(self._own, self.trained), *((*cell[:2], self.trained) for cell in cells)]
        cells = list(dict.fromkeys(cells))
        is_far = partial(far_targets, self.text.store, near=self.trained, far=self.text.longest)
        windows = {length: self.text.windows(length) for length in {cell[2] for cell in cells}}
        # Many cells are the same computation: all factors of 1, or `dynamic` and `ntk` at one length.
        alike: dict[object, list[Cell]] = {}
        for cell in cells:
            model, sizes = self.model.scaled(*cell[:2]), sorted({w.length for w in windows[cell[2]]})
            alike.setdefault((cell[2], *(fingerprint(model, n) for n in sizes)), []).append(cell)
        work = sum(window.length for same in alike.values() for window in windows[same[0][2]])
        with tqdm(
            total=work, desc="Scoring", unit=" tokens", unit_scale=True, mininterval=1, leave=False
        ) as bar:
            for same in alike.values():
                scaling, factor, length = same[0]
                found = score(
                    self.model.scaled(scaling, factor),
                    self.text.store,
                    self.tokenizer,
                    windows[length],
                    self.batch_size,
                    by_position=length == self.longest,
                    progress=bar.update,
                    is_far=is_far,
                )
                self.scores |= dict.fromkeys(same, found)

    def _row(self, line: Series, length: int, baseline: Score | None, first: Series) -> dict[str, Any]:
        scaling, factor, _ = cell = self._cell(line, length)
        row = line.keys(self.model.settings, length) | dict.fromkeys(METRICS)
        if reason := self._why_impossible(length):
            return row | {"note": reason}
        found = self.scores[cell]
        if not math.isfinite(found.loss):
            return row | {"note": NOT_FINITE}
        row |= {"loss": found.loss, "ppl": found.ppl, "bpb": found.bpb}
        row |= {"tokens": found.tokens, "documents": found.documents}
        row["far_tokens"] = far = found.far_targets
        row["far_loss"] = found.far_nats / far if far else None
        row["rest_loss"] = (
            (float(found.nats.sum()) - found.far_nats) / (found.tokens - far) if far < found.tokens else None
        )
        row["ppl_low"], row["ppl_high"] = interval(found)
        if baseline:
            row["ratio"] = found.ppl / baseline.ppl
            row["ratio_low"], row["ratio_high"] = interval(found, baseline)
            row["ppl_inside"] = self.scores[scaling, factor, self.trained].ppl
        if line != first and math.isfinite((other := self.scores[self._cell(first, length)]).loss):
            row["versus"] = found.ppl / other.ppl
            row["versus_low"], row["versus_high"] = interval(found, other)
        return row | {"note": self.text.caveat(length)}

    def _by_position(self, line: Series) -> list[dict[str, float]]:
        """In bins that widen with the position, so that far ones are not mere noise."""
        found = self.scores.get(self._cell(line, self.longest))
        if found is None or found.by_position is None or not np.isfinite(found.by_position).all():
            return []
        losses = found.by_position
        edges = {round(self.trained * 2 ** (quarter / 4)) for quarter in range(-16, 100)}
        stops = sorted(edge for edge in edges | {len(losses)} if 0 < edge <= len(losses))
        return [
            {"start": start, "stop": stop, "loss": float(losses[start:stop].mean())}
            for start, stop in zip([0, *stops], stops, strict=False)
        ]
