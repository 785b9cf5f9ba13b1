"""`sweep`: from a sweep file to a folder of runs, and its report."""

import io
import os
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from minigpt.options import SweepOptions, takes
from minigpt.positions.own_code import run_scheme_file
from minigpt.presets import find_toml, read_toml
from minigpt.report.document import Element, Picture, as_text
from minigpt.report.writing import FILES, write_report
from minigpt.study.effects import require_baseline
from minigpt.support.errors import (
    Incomplete,
    UserError,
    errors_in,
    held_warnings,
    note,
    surviving_closed_pipes,
    warn,
)
from minigpt.support.files import PathLike, shipped, write_json
from minigpt.support.lock import require_free, sole_writer
from minigpt.support.pages import Displayed
from minigpt.support.tables import listing
from minigpt.support.validation import flag
from minigpt.sweep.estimate import describe_preview, preview, work_of
from minigpt.sweep.identity import PATHS, missing_source
from minigpt.sweep.jobs import INDEX, SweepState, finished_work
from minigpt.sweep.local import run_locally, slots
from minigpt.sweep.plan import DEFAULTS, Plan
from minigpt.sweep.slurm import require_slurm, run_on_slurm
from minigpt.sweep.spec import FLAGS, as_toml, read_sweep
from minigpt.training.resolve import spelt_out


class Outcome(Displayed):
    """What sweep.json holds, with `folder` and `report`. After a dry run, the runs and their times."""

    opening: Sequence[Element] = ()
    csv = ""

    def summary(self) -> str:
        return describe_preview(self) if "seconds_left" in self else as_text(list(self.opening))

    def to_frame(self) -> Any:
        """The report's results.csv: one metric of one run in each row."""
        import pandas

        return pandas.read_csv(io.StringIO(self.csv)) if self.csv else pandas.DataFrame(self["runs"])

    def _images(self) -> list[bytes | str]:
        return [element.svg for element in self.opening if isinstance(element, Picture)]


@takes(SweepOptions)
@surviving_closed_pipes()
def sweep(file_or_name: PathLike | dict[str, Any] | None = None, *, options: SweepOptions) -> Outcome:
    """Do what is left of a sweep, given as a file, a shipped one's name, a dict, or by `grid` alone."""
    scheme_file, dry_run, device = options.scheme_file, options.dry_run, options.device
    if scheme_file:
        run_scheme_file(Path(scheme_file))
    path = None
    if file_or_name is not None and not isinstance(file_or_name, dict):
        path = find_toml(file_or_name, shipped("configs") / "sweeps", kind="sweep", file_kind="sweep")
    tables = read_toml(path) if path else file_or_name if isinstance(file_or_name, dict) else {}
    spec = read_sweep(tables, options, path or "the sweep")
    varied = [axis for axis, values in spec.grid.items() if len(values) > 1]
    name = path.stem if path else "-".join(["sweep", *varied]).replace("_", "-")[:100]
    title = spec.title or (f"A sweep over {listing(varied)}" if varied and not path else name)
    on_slurm = options.executor == "slurm" and not dry_run
    if on_slurm:
        require_slurm()
    devices = [] if on_slurm else slots(device, options.jobs)  # a login node need not have the nodes' GPUs
    shown = Path(options.out).expanduser() if options.out else Path("runs", name)
    require_free(shown, "sweep", [INDEX, "config.json"])
    require_free(shown, "report", FILES)

    folder, code = shown.resolve(), Path(scheme_file).expanduser().resolve() if scheme_file else None
    tracking = {name: value for name, value in vars(options).items() if name.startswith("wandb") and value}
    with errors_in(path or "the sweep"), held_warnings() as warnings:  # each once, however many runs give it
        plan = Plan(
            spec, folder, code, tracking, evaluates=not spec.evaluate and bool(spec.models or not path)
        )
        baseline = spelt_out(spec.baseline)
        require_baseline(baseline, plan.asked)
    for message in warnings:
        warn(message)
    with nullcontext() if dry_run else sole_writer(shown, "sweep"):
        state = SweepState(folder, list(plan.jobs.values()), title, _command(file_or_name, options), baseline)
        _refuse_if_text_is_missing(state)
        if dry_run:
            return Outcome(preview(plan, state, devices[0], len(devices)), folder=str(shown))
        (folder / "logs").mkdir(exist_ok=True)
        _follow_moves(plan)
        state.save()  # first, since it marks the folder as a sweep's
        if not (folder / DEFAULTS).exists():
            write_json(folder / DEFAULTS, plan.defaults.model_dump())
        state.expect({job.name: work_of(job, plan.settings_of(job)) for job in state.left()})
        left = len(state.left())
        note(f"{state.title}: {len(plan.runs)} runs, with {left} of {len(plan.jobs)} jobs to do, in {shown}")
        if left and on_slurm:
            run_on_slurm(state, spec.slurm, device)
        elif left:
            run_locally(state, devices)
        outcome = Outcome(state.index(), folder=str(shown), report=None)
        if state.seconds:
            _report(outcome, shown)
    if outcome["failures"]:
        first = outcome["failures"][0]
        raise Incomplete(
            f"{len(outcome['failures'])} of {len(plan.jobs)} jobs failed or were skipped, and the same call "
            f"tries them again. The first was {first['job']}: {first['cause']}",
            outcome,
        )
    return outcome


def _refuse_if_text_is_missing(state: SweepState) -> None:
    """Runs are known by their text. Without it, finished ones would seem new and leave the index."""
    if state.earlier_work() <= finished_work(state.index()):
        return
    for job in state.left():
        if source := missing_source(job.arguments, job.contents, state.folder):
            raise UserError(
                f"cannot read {source}, which tells the finished runs in {state.folder} from new ones. "
                "Restore it, or name its new place. The sweep is left as it was."
            )


def _report(outcome: Outcome, folder: Path) -> None:
    page, outcome.opening, outcome.csv = write_report([folder], folder)
    outcome["report"] = str(page)


def _command(source: PathLike | dict[str, Any] | None, options: SweepOptions) -> str:
    """One that does it all again."""
    given = {
        name: value
        for name in (*FLAGS, "grid", "baseline", "scheme_file")
        if (value := getattr(options, name))
    }
    if isinstance(source, dict) or any(isinstance(item, dict) for item in (*options.grid, *options.baseline)):
        code = f"import minigpt; minigpt.sweep({as_toml(source)!r}, **{as_toml(given)!r})"
        return shlex.join(["python", "-c", code.replace(", **{}", "")])
    words = ["minigpt", "sweep", *([] if source is None else [os.fspath(source)])]
    for name, value in given.items():
        words += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join(words)


def _follow_moves(plan: Plan) -> None:
    """A run finds its text and its parent by their paths, which change when they or the sweep are moved."""
    for run in plan.runs.values():
        if run.saved:
            moved = run.saved.settings.replace(**{name: getattr(run.settings, name) for name in PATHS})
            if moved != run.saved.settings:
                run.saved.with_settings(moved)
