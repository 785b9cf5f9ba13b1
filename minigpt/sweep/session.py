"""`sweep`: from a sweep file to a folder of runs, and its report."""

import io
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minigpt.options import ReportOptions, SweepOptions, takes
from minigpt.positions.own_code import run_scheme_file
from minigpt.presets import find_toml, read_toml
from minigpt.report.document import Element, Picture, as_text
from minigpt.report.writing import FILES, write_report
from minigpt.runs.folder import Run
from minigpt.runs.records import Json
from minigpt.study.selection import require_baseline, tuned_settings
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
from minigpt.sweep.contents import missing_source
from minigpt.sweep.estimate import describe_preview, preview
from minigpt.sweep.local import run_locally, slots
from minigpt.sweep.plan import DEFAULTS, Plan
from minigpt.sweep.slurm import require_slurm, run_on_slurm
from minigpt.sweep.spec import as_toml, listed, read_sweep
from minigpt.sweep.state import INDEX, SweepState
from minigpt.training.resolve import normalised

PATHS = {"data", "val_data", "tokenizer", "init_from"}  # the settings that may hold a path
SCOPE = (
    "config",
    "seeds",
    "models",
    "grid",
    "baseline",
    "tune",
    "scheme_file",
)  # the flags that say what to do


class Outcome(Displayed):
    """What sweep.json holds, with `folder` and `report`. After a dry run, the runs and their times."""

    opening: Sequence[Element] = ()  # the first part of the report, which `summary` shows
    csv = ""

    def summary(self) -> str:
        if "seconds_left" in self:
            return describe_preview(self)
        return as_text(list(self.opening))

    def to_frame(self) -> Any:
        """Return the report's results.csv, with one metric of one run in each row, or else the runs."""
        import pandas

        if self.csv:
            return pandas.read_csv(io.StringIO(self.csv))
        return pandas.DataFrame(self["runs"])

    def _images(self) -> list[bytes | str]:
        return [element.svg for element in self.opening if isinstance(element, Picture)]


@takes(SweepOptions)
@surviving_closed_pipes()
def sweep(file_or_name: PathLike | Json | None = None, *, options: SweepOptions) -> Outcome:
    """Do what is left of a sweep, given as a file, a shipped one's name, a dict, or by `grid` alone."""
    if options.scheme_file:
        run_scheme_file(options.scheme_file)
    if file_or_name is None or isinstance(file_or_name, dict):
        path = None
        spec = read_sweep(file_or_name or {}, options, "the sweep")
        varied = [name for name, values in spec.grid.items() if len(values) > 1]
        name = "-".join(["sweep", *varied]).replace("_", "-")[:100]
        title = f"A sweep over {listing(varied)}" if varied else name
    else:
        path = find_toml(file_or_name, shipped("configs") / "sweeps", kind="sweep", file_kind="sweep")
        spec = read_sweep(read_toml(path), options, path)
        name = title = path.stem

    # Whatever can be refused is refused before anything is written.
    if options.executor == "slurm" and not options.dry_run:
        require_slurm()
        devices = []  # A login node need not have the GPUs of the others.
    else:
        devices = slots(options.device, options.jobs)
    out = Path(options.out or f"runs/{name}").expanduser()
    require_free(out, "sweep", [INDEX, "config.json"])
    require_free(out, "report", FILES)

    title = spec.title or title
    about: Json = {"title": title, "command": _command(file_or_name, options)}
    with errors_in(path or "the sweep"), held_warnings() as warnings:
        plan = Plan(spec, out.resolve(), options)
        if not spec.evaluate and (spec.models or not path):
            plan.evaluate_as_trained()
        if spec.tune:
            about["tune"] = tuned_settings(spec.tune)
        if plan.defaults.claims if spec.claims is None else spec.claims:
            about["claims"] = True
        if spec.baseline:
            about["baseline"] = normalised(spec.baseline)
            require_baseline(about["baseline"], [run.asked.model_dump() for run in plan.runs])
    for message in warnings:  # each once, however many runs gave it
        warn(message)
    if options.dry_run:
        left = _state_of(plan, about).left()
        return Outcome(title=title, **preview(plan, left, devices[0], len(devices)), folder=str(out))

    with sole_writer(out, "sweep"):
        state = _state_of(plan, about)
        _prepare_folder(plan, state)
        runs = len({run.folder for run in plan.runs})
        note(f"{title}: {runs} runs, with {len(state.left())} of {len(plan.jobs)} jobs to do, in {out}")
        if devices:
            run_locally(state, devices)
        elif state.left():
            run_on_slurm(state, spec.slurm, options.device)
        outcome = Outcome(state.index(), folder=str(out), report=None)
        if state.finished:
            page, outcome.opening, outcome.csv = write_report([out], ReportOptions(out=str(out)))
            outcome["report"] = str(page)
    if failures := outcome["failures"]:
        raise Incomplete(
            f"{len(failures)} of {len(plan.jobs)} jobs failed or were skipped, and the same call tries them "
            f"again. The first was {failures[0]['job']}: {failures[0]['cause']}",
            outcome,
        )
    return outcome


def _state_of(plan: Plan, about: Json) -> SweepState:
    """See which jobs are done. Refuse if finished runs only seem to be new because their text is missing."""
    state = SweepState(plan.folder, list(plan.jobs.values()), about)
    if state.lost_work():
        for job in state.left():
            if source := missing_source(job.arguments, job.contents, plan.folder):
                raise UserError(
                    f"cannot read {source}, which tells the finished runs in {plan.folder} from new ones. "
                    "Restore it, or name its new place. The sweep is left as it was."
                )
    return state


def _prepare_folder(plan: Plan, state: SweepState) -> None:
    """Write what the jobs need, and tell the runs where their texts and parents are, which may have moved."""
    (plan.folder / "logs").mkdir(exist_ok=True)
    state.save()  # before defaults.json, since it marks the folder as a sweep's
    if not (plan.folder / DEFAULTS).exists():
        write_json(plan.folder / DEFAULTS, plan.defaults.model_dump())
    for job in state.jobs:
        if Run.exists(job.folder):
            run = Run.open(job.folder)
            run.with_settings(run.settings.replace(**job.model.settings.model_dump(include=PATHS)))


def _command(source: PathLike | Json | None, options: SweepOptions) -> str:
    """Return a shell command that does the same sweep again."""
    source = as_toml(source)
    given = {name: as_toml(getattr(options, name)) for name in SCOPE if getattr(options, name)}
    if any(isinstance(item, dict) for item in (source, *options.grid, *options.baseline)):
        code = f"import minigpt; minigpt.sweep({source!r}, **{given!r})"
        return shlex.join(["python", "-c", code.replace(", **{}", "")])
    words = ["minigpt", "sweep"]
    if source:
        words.append(source)
    for name, value in given.items():
        words += [flag(name), *map(str, listed(value))]
    return shlex.join(words)
