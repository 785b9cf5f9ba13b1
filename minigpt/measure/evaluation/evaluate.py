"""`evaluate`: perplexity at each length under each scaling."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from minigpt.data import Tokenizer
from minigpt.data.cache import digest
from minigpt.data.tasks import Task, why_too_short
from minigpt.loading import Model, why_not_ours
from minigpt.measure.cost import Passes, Work
from minigpt.measure.driver import Measurement, checked_out, delivered, saved
from minigpt.measure.evaluation import display
from minigpt.measure.evaluation.comparison import (
    across,
    main_metric,
    mark_best,
    share_a_text,
    short_names,
    side_by_side,
)
from minigpt.measure.plan import Series, Windowing, label, window_baseline
from minigpt.measure.protocols import far_targets
from minigpt.measure.scoring import (
    TASK_METRICS,
    Score,
    fingerprint,
    held_out_examples,
    score,
    score_answers,
)
from minigpt.measure.statistics import Totals, interval, mean_interval, usable_length
from minigpt.options import EvaluateOptions, takes
from minigpt.positions.layout import layer_kinds
from minigpt.positions.scalings import Scaling
from minigpt.support.errors import UserError
from minigpt.support.lock import FORMAT_VERSION

Cell = tuple[Scaling, float | None, int]  # with its factor and its length
RowTotals = list[dict[str, Totals]]  # for each row, by metric. A row that was not measured has none
SMALLER = "give fewer --lengths (such as 1x 2x), fewer --scalings, or --max-tokens 2048"
FEW_TARGETS = 500
NOT_FINITE = "the model's output is not finite"
METRICS = (
    *("loss", "ppl", "bpb", "tokens", "documents", "ppl_low", "ppl_high"),
    *("ratio", "ratio_low", "ratio_high", "ppl_inside"),
    *("versus", "versus_low", "versus_high"),
    *("versus_window", "versus_window_low", "versus_window_high", "behind_best"),
    *("far_loss", "rest_loss", "far_tokens", "bpb_low", "bpb_high"),
)


@takes(EvaluateOptions)
def evaluate(model: Model | Sequence[Model], *others: Model, options: EvaluateOptions) -> display.Evaluation:
    """Measure one model or several, write the results and their plots to a folder, and return the results."""
    is_pair = isinstance(model, tuple) and len(model) == 2 and isinstance(model[1], Tokenizer)
    models: list[Any] = (
        [*model, *others] if isinstance(model, list | tuple) and not is_pair else [model, *others]
    )
    if not models:
        raise UserError("there is no model to evaluate. Give a run folder, or hf: and a hub id.")
    out = checked_out(options.out, "evaluation", display.FILES)
    if len(models) == 1:
        found, _ = _evaluate_one(Measurement("evaluation", models[0], options), out, own=not out)
        return delivered(display.Evaluation(found))

    def opened(model: Model) -> Measurement:  # one at a time, since each may fill the memory
        return Measurement("evaluation", model, options, others=models)

    tasks, samples, trained = set(), set(), []
    for m in map(opened, models):  # so that every mistake is met before any work
        tasks.add(m.data.task)
        samples.add((m.data.store.fingerprint, m.lengths[-1]))
        trained.append(m.model.settings.context)
        del m
    if len(tasks) > 1:
        raise UserError("these models are of different tasks, or of a task and of text. Evaluate them apart.")
    shortest_1x = min(trained) if len(samples) == 1 else None  # if the models can share their targets
    parts, totals = [], []
    for model in models:
        part, its_totals = _evaluate_one(opened(model), None, not out, shortest_1x)
        parts.append(part)
        totals += its_totals
    names = short_names([part["model"] for part in parts])
    if options.dry_run:
        plan = [
            {"model": name} | row for name, part in zip(names, parts, strict=True) for row in part["plan"]
        ]
        return display.Evaluation(models=parts, plan=plan, seconds=sum(part["seconds"] for part in parts))
    results = {"format_version": FORMAT_VERSION, "run_id": None, "protocol": parts[0]["protocol"]}
    rows = side_by_side(parts, names)
    if share_a_text(parts):
        mark_best(rows, totals, main_metric(parts)[0], across(rows))
    results |= {"models": parts, "rows": rows}
    folders = [part["folder"] for part in parts]
    folder = out or (Path("runs", "comparisons", digest(folders)[:6]) if all(folders) else None)
    return delivered(display.Evaluation(saved(results, folder, "evaluation", display.files)))


def _evaluate_one(
    m: Measurement, out: Path | None, own: bool, shortest_1x: int | None = None
) -> tuple[dict[str, Any], RowTotals]:
    """With `own`, the files go to the model's own folder."""
    options = cast(EvaluateOptions, m.options)
    grid = _TaskGrid(m, m.data.task, options) if m.data.task else _Grid(m, options, shortest_1x)
    if options.dry_run:
        return m.plan(grid.work), []
    results = m.results(grid.results(m.do(grid.work, grid.compute)))
    mark_best(results["rows"], grid.totals, main_metric([results])[0], "length")
    asked = [results["stride"], results["max_tokens"]]
    if options.stride:  # short windows keep a given stride, and not the default one
        asked.append("given")
    folder = m.own_folder(results, asked) if own else out
    return saved(results, folder, "evaluation", display.files), grid.totals


class _TaskGrid:
    def __init__(self, m: Measurement, task: Task, options: EvaluateOptions) -> None:
        if options.protocol != "same-targets" or options.stride:
            raise UserError("a task is scored on its answers. Leave out --protocol and --stride.")
        self.m, self.task, self.options = m, task, options
        self.totals: RowTotals = []
        self.reasons = {length: m.model.why_too_long(length) or why_too_short(length) for length in m.lengths}
        possible = [length for length in m.lengths if not self.reasons[length]]
        self.examples = {n: held_out_examples(task, n, options.max_tokens) for n in possible[::-1]}
        self.cells = {self._name(line, n): (line, n) for line in m.series for n in possible}
        parts = {name: [Passes(len(self.examples[n][0]), n)] for name, (_, n) in self.cells.items()}
        self.work = Work(m.model, parts, SMALLER)

    def _name(self, line: Series, length: int) -> str:
        return f"{label(line.name, line.fixed_factor)} at {length:,}"

    def compute(self, name: str) -> dict[str, Any]:
        (line, length), model = self.cells[name], self.m.model
        scaled = model.scaled(line.scaling_at(model.settings, length), line.factor(model.settings, length))
        metrics = score_answers(scaled, self.m.tokenizer, self.examples[length], self.options.batch_size)
        return metrics | {"note": ""} if math.isfinite(metrics["loss"]) else {"note": NOT_FINITE}

    def results(self, found: dict[str, Any]) -> dict[str, Any]:
        m = self.m
        rows = [
            line.keys(m.model.settings, length)
            | dict.fromkeys([*TASK_METRICS, "behind_best"])
            | found.get(self._name(line, length), {"note": self.reasons[length]})
            for line in m.series
            for length in m.lengths
        ]
        for row in rows:
            self.totals.append({})
            if "by_example" in row:
                counts = row.pop("by_example")
                self.totals[-1]["accuracy"] = Totals(np.array(counts["wrong"]), np.array(counts["asked"]))
        return {
            **{
                "protocol": "task",
                "stride": None,
                "max_tokens": self.options.max_tokens,
                "chance": self.task.chance,
            },
            "rows": rows,
            "series": [{"scaling": line.name, "fixed_factor": line.fixed_factor} for line in m.series],
            "notes": m.notes,
        }


class _Grid:
    def __init__(self, m: Measurement, options: EvaluateOptions, shortest_1x: int | None) -> None:
        self.m, self.model, self.batch_size = m, m.model, options.batch_size
        self.trained = m.model.settings.context
        self.text = Windowing(m.data.store, m.lengths, self.trained, options, shortest_1x or self.trained)
        self._own = Series(m.model.settings.at(self.trained).layout.rope.scaling)
        self._window = Series(window_baseline(m.needs_sinks))
        self.scores: dict[Cell, Score] = {}
        self.totals: RowTotals = []
        possible = [length for length in m.lengths if not self._why_impossible(length)]
        self.longest = max(possible, default=0)
        cells = [self._cell(line, length) for line in m.series for length in possible]
        if not self.text.why_no_baseline:  # at 1×: the model as it is, and under each cell's scaling
            cells.append(self._cell(self._own, self.trained))
            cells += [self._inside(line, length) for line in m.series for length in possible]
            # A scaling of the model's own would be lost under `window`, and transformers lacks it.
            if self.longest > self.trained and m.model.settings.is_unscaled and not why_not_ours(m.model):
                cells.append(self._cell(self._window, self.longest))
        self.windows = {length: self.text.windows(length) for length in {cell[2] for cell in cells}}
        self.alike = self._grouped(list(dict.fromkeys(cells)))
        self.work = Work(
            m.model, {name: self._passes(same[0][2]) for name, same in self.alike.items()}, SMALLER
        )

    def _grouped(self, cells: list[Cell]) -> dict[str, list[Cell]]:
        """Many cells are the same computation: all factors of 1, or `dynamic` and `ntk` at one length."""
        alike: dict[object, list[Cell]] = {}
        for cell in cells:
            model, sizes = self.model.scaled(*cell[:2]), sorted({w.length for w in self.windows[cell[2]]})
            alike.setdefault((cell[2], *(fingerprint(model, n) for n in sizes)), []).append(cell)

        def name(scaling: Scaling, factor: float | None, length: int) -> str:
            times = f" ×{factor:.12g}" if factor else ""
            return f"{label(str(scaling), None, self.model.settings.pos)}{times} at {length:,}"

        return {name(*same[0]): same for same in alike.values()}

    def _passes(self, length: int) -> list[Passes]:
        shapes = Counter(
            (w.length, w.length if w.length == self.longest else w.scored) for w in self.windows[length]
        )
        return [Passes(count, *shape) for shape, count in shapes.items()]

    def compute(self, name: str) -> dict[str, Any]:
        (scaling, factor, length), store = self.alike[name][0], self.text.store
        return score(
            self.model.scaled(scaling, factor),
            store,
            self.m.tokenizer,
            self.windows[length],
            self.batch_size,
            by_position=length == self.longest,
            is_far=partial(far_targets, store, near=self.trained, far=self.text.longest),
            start=self.m.data.start,
        ).plain()

    def results(self, found: dict[str, Any]) -> dict[str, Any]:
        series, lengths = self.m.series, self.m.lengths
        self.scores = {
            cell: Score.from_plain(found[name]) for name, same in self.alike.items() for cell in same
        }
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
            self.totals += [self._totals(line, length) for length in lengths]
            results["series"].append(summary | {"loss_by_position": self._by_position(line)})
        return results

    def _notes(self, series: list[Series]) -> list[str]:
        notes = list(self.m.notes)
        if reason := self.text.why_no_baseline:
            notes.append(f"there are no ratios to 1× and no usable length, since {reason}")
        fewest = min((found.tokens for found in self.scores.values()), default=FEW_TARGETS)
        if fewest < FEW_TARGETS:
            notes.append(f"with only {fewest} targets, these numbers are mostly noise")
        if any(found.ppl > (vocabulary := self.m.tokenizer.vocab_size) for found in self.scores.values()):
            notes.append(f"a perplexity above {vocabulary:,} is worse than guessing evenly among the tokens")
        if self.m.data.start is not None:
            notes.append("every window begins with the start token, in place of its first token")
        kinds = layer_kinds(self.model.settings.layout)
        if len(series) > 1 and not any(kind.rotates and kind.is_scaled for kind in kinds):
            notes.append(
                "a scaling reaches only layers that do not rotate here, so frequencies change nothing"
            )
        return notes

    def _cell(self, line: Series, length: int) -> Cell:
        s = self.model.settings
        return line.scaling_at(s, length), line.factor(s, length), length

    def _inside(self, line: Series, length: int) -> Cell:
        """The cell at 1× that keeps this length's factor."""
        s = self.model.settings
        return line.scaling_at(s, self.trained), line.factor(s, length), self.trained

    def _why_impossible(self, length: int) -> str | None:
        return self.model.why_too_long(length) or self.text.why_too_short(length)

    def _row(self, line: Series, length: int, baseline: Score | None, first: Series) -> dict[str, Any]:
        row = line.keys(self.model.settings, length) | dict.fromkeys(METRICS)
        if reason := self._why_impossible(length):
            return row | {"note": reason}
        found = self.scores[self._cell(line, length)]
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
        _, row["bpb_low"], row["bpb_high"] = mean_interval(found.nats / math.log(2), found.bytes)
        if baseline:
            row["ratio"] = found.ppl / baseline.ppl
            row["ratio_low"], row["ratio_high"] = interval(found, baseline)
            row["ppl_inside"] = self.scores[self._inside(line, length)].ppl
        if line != first and math.isfinite((other := self.scores[self._cell(first, length)]).loss):
            row["versus"] = found.ppl / other.ppl
            row["versus_low"], row["versus_high"] = interval(found, other)
        window = self.scores.get(self._cell(self._window, length))
        if window and math.isfinite(window.loss) and self.model.settings.is_unscaled:
            row["versus_window"] = found.ppl / window.ppl
            row["versus_window_low"], row["versus_window_high"] = interval(found, window)
        return row | {"note": self.text.caveat(length)}

    def _totals(self, line: Series, length: int) -> dict[str, Totals]:
        found = self.scores.get(self._cell(line, length))
        if self._why_impossible(length) or found is None or not math.isfinite(found.loss):
            return {}
        return {"ppl": Totals(found.nats, found.targets), "bpb": Totals(found.nats, found.bytes)}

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
