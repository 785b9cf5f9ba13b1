"""What is finished, what has failed and what is left of a sweep: in memory, on stderr and in sweep.json."""

from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from minigpt.runs.records import RESULTS, Json, SweepIndex, read_record
from minigpt.support.errors import Damaged, note
from minigpt.support.files import write_json
from minigpt.support.lock import FORMAT_VERSION
from minigpt.support.tables import duration
from minigpt.sweep.estimate import work_of
from minigpt.sweep.jobs import Job

INDEX = "sweep.json"
QUIET_SECONDS = 30  # After so long without a line of progress, the running jobs are named.


class SweepState:
    """An executor takes the jobs that are `left`, and says when each of them begins and ends."""

    def __init__(self, folder: Path, jobs: list[Job], about: Json) -> None:
        """Each job comes after the one that it waits for. `about` has the title, command and baseline."""
        self.folder = folder
        self.jobs = jobs
        self.about = about
        self.running: set[Job] = set()
        self.failures: dict[Job, Json] = {}
        self.finished: dict[Job, float] = {}  # with the seconds that each took
        for job in jobs:
            if self.is_ready(job) and (seconds := job.seconds()) is not None:
                self.finished[job] = seconds
        self._work = {job: work_of(job) for job in self.left()}  # in operations
        self._began = self._shown = monotonic()

    def left(self) -> list[Job]:
        return [job for job in self.jobs if job not in self.finished and job not in self.failures]

    def is_ready(self, job: Job) -> bool:
        return job.after is None or job.after in self.finished

    def begin(self, job: Job) -> None:
        job.file("failed").unlink(missing_ok=True)
        self.running.add(job)

    def end(self, job: Job, cause: str) -> None:
        """Judge a job by its files. `cause` is for one that failed and could not say why itself."""
        self.running.discard(job)
        seconds = job.seconds()
        if seconds is None:
            with suppress(FileNotFoundError):
                cause = job.file("failed").read_text("utf-8", "replace")
            self._fail(job, cause, self._place(job.file("log")))
        else:
            self.finished[job] = seconds
            self._show_outcome(job, f"done in {duration(seconds)}")
        self.save()

    def _fail(self, job: Job, cause: str, log: str | None) -> None:
        """Record a failure, and skip the jobs that wait for it. A job that is skipped has no log."""
        self.failures[job] = {"job": job.name, "cause": cause, "log": log}
        self._show_outcome(job, "FAILED" if log else "skipped")
        for dependant in self.left():
            if dependant.after is job:
                self._fail(dependant, f"skipped, since {job.name} did not finish", None)

    def _show_outcome(self, job: Job, outcome: str) -> None:
        total = str(len(self.jobs))
        self._show(f"[{len(self.finished) + len(self.failures):{len(total)}}/{total}] {job.name}: {outcome}")

    def show_running(self) -> None:
        """Name the jobs now and then, since a training may take minutes."""
        if monotonic() - self._shown > QUIET_SECONDS:
            names = [job.name for job in self.running if job.kind != "train"]
            names += [f"{job.name} ({job.share_done():.0%})" for job in self.running if job.kind == "train"]
            self._show(f"Running {', '.join(sorted(names))}")

    def _show(self, line: str) -> None:
        """Print a line of progress, with the time that is left at the pace so far."""
        self._shown = monotonic()
        begun = sum(self._work[job] * job.share_done() for job in self.running)
        done = sum(self._work.get(job, 0) for job in self.finished) + begun
        left = sum(self._work[job] for job in self.left()) - begun
        # Until a fair part is done, the time spent in starting up would distort the pace.
        if left and done > min(left, max(self._work.values())) / 5:
            line += f". About {duration((self._shown - self._began) * left / done)} left"
        note(line)

    def index(self) -> Json:
        """Return what sweep.json holds. It lists only today's jobs, so nothing stale reaches a report."""
        runs: dict[Path, Json] = {}
        models: dict[Path, Json] = {}
        for job in self.jobs:
            model = job.model
            if job.kind == "train":
                runs[model.folder] = {
                    "folder": self._place(job.folder),
                    "finished": job in self.finished,
                    "results": [],
                }
                continue
            entry = runs.get(model.folder) or models.setdefault(
                model.folder, {"model": model.source, "results": []}
            )
            if job in self.finished:
                entry["results"].append(self._place(job.folder / RESULTS))
        index = {
            "format_version": FORMAT_VERSION,
            **self.about,
            "runs": list(runs.values()),
            "failures": list(self.failures.values()),
            "seconds": sum(self.finished.get(job, 0) for job in self.jobs),
        }
        if models:
            index["models"] = list(models.values())
        return index

    def save(self) -> None:
        """Write sweep.json. One that lists finished work stays until a finished job can take its place."""
        if self.finished or not self.lost_work():
            write_json(self.folder / INDEX, self.index())

    def lost_work(self) -> set[Path]:
        """Return the folders that sweep.json lists as finished, and that no longer count so."""
        try:
            index = read_record(self.folder / INDEX, SweepIndex)
        except Damaged:
            return set()
        listed = {self.folder / run.folder for run in index.runs if run.finished}
        entries: list[Any] = [*index.runs, *index.models]
        for entry in entries:
            listed |= {(self.folder / path).parent for path in entry.results}
        return listed - {job.folder for job in self.finished}

    def _place(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()
