"""A sweep's jobs, each a training, an evaluation or a probe, and its state. A cluster runs the same."""

import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

import minigpt
from minigpt.measure.evaluation.display import FILES
from minigpt.options import PROBES
from minigpt.positions.own_code import run_scheme_file
from minigpt.runs.checkpoints import is_whole
from minigpt.runs.folder import Run
from minigpt.runs.records import RESULTS, SweepIndex, read_record, read_results
from minigpt.support.errors import Damaged, Interrupted, UserError, note
from minigpt.support.files import read_json, write_atomically, write_json
from minigpt.support.lock import FORMAT_VERSION
from minigpt.support.tables import duration
from minigpt.sweep.identity import local_contents

RECEIPT = "receipt.json"
INDEX = "sweep.json"
QUIET_SECONDS = 30


@dataclass(frozen=True)
class Job:
    """Plain values, since it travels to its process as JSON."""

    name: str
    kind: str  # train, evaluate or probe
    sweep: str  # the sweep's folder
    run: str  # the run's folder, within the sweep's
    out: str  # where it writes, within the sweep's folder
    arguments: dict[str, Any]
    contents: dict[str, str] = field(default_factory=dict)  # of its local files, when it was planned
    after: str | None = None  # the job that makes the model which it needs
    scheme_file: str | None = None
    model: str | None = None  # an existing one, which it measures in place of a run

    @property
    def folder(self) -> Path:
        return Path(self.sweep, self.out)

    @property
    def is_timing(self) -> bool:
        """It measures speed, so it needs the machine to itself."""
        return "decoding" in self.arguments.get("probes", [])

    def file(self, suffix: str) -> Path:
        return Path(self.sweep, "logs", f"{self.name}.{suffix}")

    def seconds(self) -> float | None:
        """How long it took. None unless it is finished, and with the weights that the run has now."""
        try:
            if self.model:  # its folder is named after its weights
                return read_receipt(self.folder)["seconds"] if read_results(self.folder / RESULTS) else None
            run, receipt = Run.open(Path(self.sweep, self.run)), read_receipt(self.folder)
            if self.kind == "train":
                # A run that was copied in has no receipt, and a resumed one's covers only its last part.
                return max(receipt.get("seconds", 0), run.summary["train_seconds"]) if is_whole(run) else None
            results = read_results(self.folder / RESULTS)
            current = (results["run_id"], results["step"]) == (run.record.id, run.settings.steps)
            return receipt["seconds"] if current else None
        except (OSError, ValueError, KeyError):
            return None

    def share_done(self) -> float:
        log = self.folder / "metrics.jsonl"
        return log.read_bytes().count(b"\n") / self.arguments["steps"] if log.is_file() else 0.0

    def cause_of_failure(self) -> str | None:
        path = self.file("failed")
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else None


def read_receipt(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / RECEIPT)
    except Damaged:
        return {}


def run_job(job: Job, device: str) -> None:
    """Its output goes to its log, and a failure ends the process with status 1."""
    with job.file("log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        with FileLock(job.file("lock")):  # a killed sweep's process may still be saving this very job
            if job.seconds() is None:
                _work(job, device)
    except KeyboardInterrupt as stop:
        note(str(stop) or "Stopped.")
        if isinstance(stop, Interrupted) and stop.signal == getattr(signal, "SIGUSR2", None):
            signal.raise_signal(stop.signal)  # now that the step is saved, submitit may queue the job again
        sys.exit(130)
    except Exception as error:
        if isinstance(error, UserError):
            note(f"error: {error}")
        else:
            traceback.print_exc()
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        write_atomically(job.file("failed"), " ".join(cause.split()))
        sys.exit(1)


def _work(job: Job, device: str) -> None:
    began = time.monotonic()
    if local_contents(job.arguments) != job.contents:
        raise UserError("its files have changed since the sweep began. Run the sweep again.")
    if job.scheme_file:
        run_scheme_file(job.scheme_file)
    if job.kind == "train":
        minigpt.train(resume=True, out=job.folder, device=device, **job.arguments)
    else:
        for name in (RECEIPT, RESULTS, *FILES, *(f"{probe}.png" for probe in PROBES)):
            (job.folder / name).unlink(missing_ok=True)  # cut off, damaged, or of weights that are gone
        measure = getattr(minigpt, job.kind)
        measure(job.model or Path(job.sweep, job.run), out=job.folder, device=device, **job.arguments)
    write_json(job.folder / RECEIPT, {"seconds": time.monotonic() - began, "contents": job.contents})


class SweepState:
    """What is finished, what has failed and what is left: in memory, on stderr, and in sweep.json."""

    def __init__(
        self, folder: Path, jobs: list[Job], title: str, command: str, baseline: dict[str, Any] | None = None
    ) -> None:
        self.baseline, self._work = baseline, dict[str, float]()
        self._begun: set[str] = set()
        self._began = self._shown = time.monotonic()
        self.folder, self.jobs, self.title, self.command = folder, jobs, title, command
        self.seconds: dict[str, float] = {}  # of the finished jobs
        self.failures: dict[str, dict[str, str | None]] = {}
        for job in jobs:
            if self.is_ready(job) and (seconds := job.seconds()) is not None:
                self.seconds[job.name] = seconds

    def left(self) -> list[Job]:
        return [job for job in self.jobs if job.name not in self.seconds and job.name not in self.failures]

    def is_ready(self, job: Job) -> bool:
        return job.after is None or job.after in self.seconds

    def begin(self, job: Job) -> None:
        job.file("failed").unlink(missing_ok=True)
        self._begun.add(job.name)

    def end(self, job: Job, how_it_ended: str) -> None:
        """A job is judged by its files. `how_it_ended` is the cause if it could not leave one."""
        if (seconds := job.seconds()) is not None:
            self.seconds[job.name] = seconds
            self._show(job, f"done in {duration(seconds)}")
        else:
            log = job.file("log").relative_to(self.folder).as_posix()
            self._fail(job, job.cause_of_failure() or how_it_ended, log)
        self.save()

    def _fail(self, job: Job, cause: str, log: str | None) -> None:
        self.failures[job.name] = {"job": job.name, "cause": cause, "log": log}
        self._show(job, "FAILED" if log else "skipped")
        for dependant in self.left():
            if dependant.after == job.name:
                self._fail(dependant, f"skipped, since {job.name} did not finish", None)

    def _show(self, job: Job, outcome: str) -> None:
        total, over = str(len(self.jobs)), len(self.seconds) + len(self.failures)
        note(f"[{over:{len(total)}}/{total}] {job.name}: {outcome}{self._time_left()}")

    def expect(self, work: dict[str, float]) -> None:
        """The arithmetic in each job that is left. The time left follows from the pace so far."""
        self._work, self._began = work, time.monotonic()

    def show_progress(self, running: list[Job]) -> None:
        """Now and then, since a training may say nothing for minutes."""
        if time.monotonic() - self._shown > QUIET_SECONDS:
            names = ", ".join(
                f"{job.name} ({job.share_done():.0%})" if job.kind == "train" else job.name for job in running
            )
            note(f"Running {names}{self._time_left()}")

    def _time_left(self) -> str:
        self._shown, work = time.monotonic(), self._work
        begun = sum(
            work.get(job.name, 0) * job.share_done() for job in self.left() if job.name in self._begun
        )
        done = begun + sum(work.get(name, 0) for name in self.seconds)
        left = sum(work.get(job.name, 0) for job in self.left()) - begun
        is_telling = left and done > min(left, max(work.values())) / 5  # at first, starting up would count
        return f". About {duration((self._shown - self._began) * left / done)} left" if is_telling else ""

    def index(self) -> dict[str, Any]:
        """Only what the sweep file asks for now, so that nothing stale reaches a report."""
        runs: dict[str, dict[str, Any]] = {}
        models: dict[str, dict[str, Any]] = {}
        for job in self.jobs:
            if job.kind == "train":
                runs[job.run] = {"folder": job.run, "finished": job.name in self.seconds, "results": []}
            elif job.model:
                results = models.setdefault(job.run, {"model": job.model, "results": []})["results"]
                results += [f"{job.out}/results.json"] * (job.name in self.seconds)
            elif job.name in self.seconds:
                runs[job.run]["results"].append(f"{job.out}/results.json")
        index = {"format_version": FORMAT_VERSION, "title": self.title, "command": self.command}
        index |= {"runs": list(runs.values()), "failures": list(self.failures.values())}
        index |= {
            key: value
            for key, value in (("models", list(models.values())), ("baseline", self.baseline))
            if value
        }
        return index | {"seconds": sum(self.seconds.get(job.name, 0) for job in self.jobs)}

    def save(self) -> None:
        """An earlier index stays until there is a finished job to put in its place."""
        if self.seconds or not self.earlier_work():
            write_json(self.folder / INDEX, self.index())

    def earlier_work(self) -> set[str]:
        """The finished runs and results that sweep.json lists."""
        try:
            index = read_record(self.folder / INDEX, SweepIndex)
        except Damaged:
            return set()
        return finished_work(index.as_stored())


def finished_work(index: dict[str, Any]) -> set[str]:
    results = (path for part in [*index["runs"], *index.get("models", [])] for path in part["results"])
    return {*results, *(run["folder"] for run in index["runs"] if run["finished"])}
