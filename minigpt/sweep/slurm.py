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
from minigpt.sweep.jobs import Job, run_job
from minigpt.sweep.spec import Slurm
from minigpt.sweep.state import SweepState

POLL_SECONDS = 5.0
PATIENCE = 60  # This many polls in a row may fail, as they do while a controller restarts.
# A job's files may take this many polls to show, since NFS remembers for a minute that one is absent.
LATE_POLLS = 12
REQUEUES = {"train": 100, "evaluate": 3, "probe": 3}  # how often a job may reach its time limit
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
    for program in ("sbatch", "squeue", "srun"):
        if not shutil.which(program):
            raise UserError(f"{program} is not on this machine. Use a login node, or --executor local.")


def run_on_slurm(state: SweepState, options: Slurm, device: str) -> None:
    """Submit the jobs that are left and not yet in the queue, and wait for all of them."""
    queue = _queue()
    ids: dict[Job | None, str] = {job: queue[_label(job)] for job in state.left() if _label(job) in queue}
    note(f"Submitting {len(state.left()) - len(ids)} jobs. {len(ids)} are in the queue already.")
    late: Counter[Job] = Counter()
    with deferred_signals() as signals:
        for job in state.left():
            if job not in ids and not signals:
                state.begin(job)
                ids[job] = _submit(job, ids.get(job.after), options, device)

        # A job has ended once it is out of the queue, and its files say how.
        failed_polls = 0
        while state.left() and not signals:
            time.sleep(POLL_SECONDS)
            try:
                queue = _queue()
            except UserError as error:
                failed_polls += 1
                if failed_polls > PATIENCE:
                    raise
                if failed_polls == 1:
                    warn(str(error))
                continue
            failed_polls = 0
            for job in state.left():
                if _label(job) not in queue and state.is_ready(job):
                    late[job] += 1
                    if job.seconds() is not None or job.file("failed").exists() or late[job] > LATE_POLLS:
                        state.end(job, NO_CAUSE)
    if state.left():
        waiting = " ".join(ids[job] for job in state.left() if job in ids)
        raise Interrupted(
            "The jobs stay in the queue. To follow them, run the same command again. "
            f"To end them, run: scancel {waiting}",
            signals[0],
        )


def _submit(job: Job, after: str | None, options: Slurm, device: str) -> str:
    """Queue a job to run after the one with that id, and return its own id."""
    import submitit
    from submitit.core.utils import FailedJobError

    executor = submitit.SlurmExecutor(job.sweep / "slurm", max_num_timeout=REQUEUES[job.kind])
    executor.update_parameters(
        **options.model_dump(exclude={"gpus", "timeout_min"}, exclude_none=True),
        time=options.timeout_min,
        gpus_per_node=options.gpus or None,
        job_name=_label(job),
        dependency=after and f"afterok:{after}",
        stderr_to_stdout=True,
        additional_parameters={"kill-on-invalid-dep": "yes"},  # or a failure's dependants would wait for ever
        srun_args=[f"--cpus-per-task={options.cpus_per_task}"],  # Some releases of srun do not inherit it.
    )
    try:
        return executor.submit(ClusterJob(), job, device, options.cpus_per_task).job_id
    except FailedJobError as error:
        raise UserError(
            f"Slurm refused {job.name}: {' '.join(str(error).split())}. Check [slurm], and try again."
        ) from error


def _label(job: Job) -> str:
    """Return the job's name in the queue, where another sweep may have the same job."""
    return f"{job.name}.{digest(str(job.sweep))[:6]}"


def _queue() -> dict[str, str]:
    """Return the id of each job that waits or runs, by name. Unlike sacct, squeue needs no database."""
    command = ["squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %j"]
    # It has its own session, so that Ctrl-C does not make it fail.
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", start_new_session=True)
    if answer.returncode:
        raise UserError(f"squeue failed: {' '.join(answer.stderr.split())}. Check that Slurm is running.")
    lines = (line.partition(" ") for line in answer.stdout.splitlines())
    return {name: number for number, _, name in lines}
