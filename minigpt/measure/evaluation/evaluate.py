"""`evaluate`: perplexity at each length under each scaling, for one model or for several side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minigpt.data import Tokenizer
from minigpt.data.cache import digest
from minigpt.loading import Model
from minigpt.measure.driver import Measurement, free_out_folder
from minigpt.measure.evaluation import comparison
from minigpt.measure.evaluation.display import FILES, Evaluation
from minigpt.measure.evaluation.grid import Grid, TaskGrid
from minigpt.measure.evaluation.text_grid import TextGrid
from minigpt.options import EvaluateOptions, takes
from minigpt.support.errors import Incomplete, UserError
from minigpt.support.lock import FORMAT_VERSION


@takes(EvaluateOptions)
def evaluate(model: Model | Sequence[Model], *others: Model, options: EvaluateOptions) -> Evaluation:
    """Measure one model or several, write the results and their plots to a folder, and return the results."""
    models: list[Any] = [model, *others]
    # A pair with a tokenizer is one model, as minigpt.load returns it.
    if isinstance(model, list | tuple) and not any(isinstance(item, Tokenizer) for item in model):
        models = [*model, *others]
    if not models:
        raise UserError("there is no model to evaluate. Give a run folder, or hf: and a hub id.")
    out = free_out_folder(options.out, "evaluation", FILES)
    if len(models) == 1:
        return _grid(Measurement(models[0], options), options).evaluate(out)
    return _compare(models, options, out)


def _grid(measurement: Measurement, options: EvaluateOptions, shortest_1x: int | None = None) -> Grid:
    if measurement.data.task:
        return TaskGrid(measurement, options, measurement.data.task)
    return TextGrid(measurement, options, shortest_1x)


def _compare(models: list[Model], options: EvaluateOptions, out: Path | None) -> Evaluation:
    """Evaluate each model, and put all their rows in one table."""
    still_open, shortest_1x = _check_all(models, options)
    evaluations, totals = [], []
    failure = None
    for number, model in enumerate(models):
        grid = _grid(still_open.get(number) or Measurement(model, options, models), options, shortest_1x)
        try:
            evaluations.append(grid.evaluate(out=None))
        except Incomplete as error:  # one folder that cannot be written must not cost the others' results
            evaluations.append(error.result)
            failure = str(error)
        totals += grid.totals
        del grid  # so that a large model has left the memory before the next one comes

    names = comparison.short_names([evaluation["model"] for evaluation in evaluations])
    if options.dry_run:
        plan = []
        for name, evaluation in zip(names, evaluations, strict=True):
            plan += [{"model": name} | row for row in evaluation["plan"]]
        return Evaluation(models=evaluations, plan=plan, seconds=sum(row["seconds"] for row in plan))

    rows = comparison.side_by_side(evaluations, names)
    if comparison.share_a_text(evaluations):
        comparison.mark_best(rows, totals, comparison.main_metric(evaluations).key, comparison.across(rows))
    protocol = evaluations[0]["protocol"]
    results = Evaluation(
        format_version=FORMAT_VERSION, run_id=None, protocol=protocol, models=evaluations, rows=rows
    )
    folders = [evaluation["folder"] for evaluation in evaluations]
    if all(folders):  # the models have folders of their own only without --out
        out = Path("runs", "comparisons", digest(folders)[:6])
    results.save(out)
    if failure:
        raise Incomplete(failure, results)
    return results


def _check_all(models: list[Model], options: EvaluateOptions) -> tuple[dict[int, Measurement], int | None]:
    """Open each model in turn, so that every mistake is met before any work.

    Returns the measurements of the small models, by number. Each large one may fill the memory, so it is let
    go, and opened again when its turn comes.

    Also returns the shortest training length (1×), if the models have the same tokens and the same longest
    length. With one stride that follows from it, they are all scored on the same tokens.
    """
    still_open, tasks, texts_and_lengths, training_lengths = {}, set(), set(), []
    for number, model in enumerate(models):
        measurement = Measurement(model, options, models)
        data = measurement.data
        tasks.add(data.task and data.task.name)
        texts_and_lengths.add((data.store.fingerprint, measurement.lengths[-1]))
        training_lengths.append(measurement.settings.context)
        if not measurement.is_large:
            still_open[number] = measurement
        del measurement  # before the next model is opened
    if len(tasks) > 1:
        raise UserError("these models are of different tasks, or of a task and of text. Evaluate them apart.")
    if len(texts_and_lengths) > 1:
        return still_open, None
    return still_open, min(training_lengths)
