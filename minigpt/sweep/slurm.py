"""Running jobs on a Slurm cluster, through submitit. The queue is the record of what was submitted."""

import getpass
import shutil
import subprocess
import time
from collections import Counter
from importlib.util import find_spec
from typing import Any

import torch

from minigpt.data.cache import digest
from minigpt.support.errors import Interrupted, UserError, deferred_signals, note, warn
from minigpt.sweep.jobs import Job, SweepState, run_job
from minigpt.sweep.spec import Slurm

POLL_SECONDS = 5.0
PATIENCE = 60  # polls in a row that may fail, as they do while a controller restarts
LATE_POLLS = 12  # that a job's files may take to show here: NFS remembers for a minute that one is absent
REQUEUES = 100
NO_CAUSE = "Slurm ended it, as it does on scancel and at the limits of time and memory. See slurm/."


class ClusterJob:
    """What submitit runs on a node."""

    def __call__(self, job: Job, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        run_job(job, device)

    def checkpoint(self, *arguments: Any) -> Any:
        """At its time limit, a job goes back in the queue. Training resumes from its last save."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def require_slurm() -> None:
    if not find_spec("submitit"):
        raise UserError("--executor slurm needs submitit. Run: pip install 'submitit>=1.5'")
    if missing := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
        raise UserError(f"{missing[0]} is not on this machine. Use a login node, or --executor local.")


def run_on_slurm(state: SweepState, options: Slurm, device: str) -> None:
    queued = _queue()
    with deferred_signals() as signals:
        new = [job for job in state.left() if _label(job) not in queued]
        note(f"Submitting {len(new)} jobs. {len(state.left()) - len(new)} are in the queue already.")
        ids = {job.name: queued[_label(job)] for job in state.left() if job not in new}
        for job in new:
            if not signals:
                state.begin(job)
                ids[job.name] = _submit(job, ids.get(job.after or ""), options, device)
        _follow(state, signals)
    if signals:
        waiting = " ".join(ids[job.name] for job in state.left() if job.name in ids)
        raise Interrupted(
            "The jobs stay in the queue. To follow them, run the same command again. "
            f"To end them, run: scancel {waiting}",
            signals[0],
        )


def _follow(state: SweepState, signals: list[int]) -> None:
    misses = 0
    late: Counter[str] = Counter()
    while state.left():
        time.sleep(POLL_SECONDS)
        if signals:
            return
        try:
            queued, misses = _queue(), 0
        except UserError as error:
            if (misses := misses + 1) > PATIENCE:
                raise
            if misses == 1:
                warn(str(error))
            continue
        for job in state.left():
            if _label(job) not in queued and state.is_ready(job):
                late[job.name] += 1
                if job.seconds() is not None or job.cause_of_failure() or late[job.name] > LATE_POLLS:
                    state.end(job, NO_CAUSE)


def _submit(job: Job, after: str | None, options: Slurm, device: str) -> str:
    import submitit
    from submitit.core.utils import FailedJobError

    executor = submitit.SlurmExecutor(
        f"{job.sweep}/slurm", max_num_timeout=REQUEUES if job.kind == "train" else 3
    )
    executor.update_parameters(
        **options.model_dump(exclude={"gpus", "timeout_min"}, exclude_none=True),
        time=options.timeout_min,
        gpus_per_node=options.gpus or None,
        job_name=_label(job),
        dependency=after and f"afterok:{after}",
        stderr_to_stdout=True,
        additional_parameters={"kill-on-invalid-dep": "yes"},  # or a failure's dependants would wait for ever
        srun_args=[f"--cpus-per-task={options.cpus_per_task}"],  # some releases of srun do not inherit it
    )
    try:
        return executor.submit(ClusterJob(), job, device, options.cpus_per_task).job_id
    except FailedJobError as error:
        raise UserError(
            f"Slurm refused {job.name}: {' '.join(str(error).split())}. Check [slurm], and try again."
        ) from error


def _label(job: Job) -> str:
    """Its name in the queue, where another sweep may have the same job."""
    return f"{job.name}.{digest(job.sweep)[:6]}"


def _queue() -> dict[str, str]:
    """The id of each job that waits or runs, by name. Unlike sacct, squeue needs no accounting database."""
    command = ["squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %j"]
    # In its own session, so that Ctrl-C does not make it fail.
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", start_new_session=True)
    if answer.returncode:
        raise UserError(f"squeue failed: {' '.join(answer.stderr.split())}. Check that Slurm is running.")
    return {name: number for number, _, name in (line.partition(" ") for line in answer.stdout.splitlines())}
