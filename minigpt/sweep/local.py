"""Running jobs on this machine, in worker processes that each import torch once and take jobs in turn.

Each worker is a loky pool of one process, so a job that crashes takes no other with it. The sweep holds a
file lock while its jobs may run. It lets go to stop them, as the system does if the sweep is killed.
"""

import _thread
import gc
import multiprocessing
import os
import re
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import loky
import torch
from filelock import FileLock
from tqdm import tqdm

from minigpt.support.devices import pick_device
from minigpt.support.errors import Interrupted, deferred_signals, note
from minigpt.sweep.jobs import Job, run_job
from minigpt.sweep.state import SweepState

ENVIRONMENT = {
    # Sums depend on the number of threads, so with one each, results do not depend on --jobs.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",  # so that what a job prints reaches its own log
    "PYTHONSAFEPATH": "1",  # so that a tokenize.py in the working folder is not taken for Python's
}
MOST_CORES = 128  # Each worker costs the sweep 7 open files, of the 1,024 that are usually allowed.
_BUSY = threading.Lock()  # held by a worker while it has a job


def slots(device_name: str, jobs: int | None) -> list[str]:
    """Give a device to each job that runs at once. By default, each GPU or else each core has one."""
    device = pick_device(device_name)
    if device.type == "cpu":
        devices = ["cpu"] * min(loky.cpu_count(), MOST_CORES)  # which heeds a container's quota
    elif device.type == "cuda" and ":" not in device_name:
        devices = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    else:
        devices = [str(device)]
    return [devices[slot % len(devices)] for slot in range(jobs or len(devices))]


def run_locally(state: SweepState, devices: list[str]) -> None:
    """Do the jobs that are left, with one worker for each of `devices`."""
    running: dict[Future[None], tuple[int, Job]] = {}
    idle = list(range(len(devices)))
    warnings.filterwarnings("ignore", "A worker was restarted")  # by loky, after a job that took much memory
    with (
        deferred_signals() as signals,
        patch.dict(os.environ, ENVIRONMENT),
        TemporaryDirectory() as scratch,
        _workers() as workers,
        FileLock(Path(scratch, "running")) as lock,
    ):
        while state.left() and not signals:
            while idle and (job := next_job(state)):
                state.begin(job)
                slot = idle.pop(0)
                arguments = job, devices[slot], lock.lock_file
                try:
                    future = workers[slot].submit(_run_in_worker, *arguments)
                except (KeyError, loky.BrokenProcessPool):  # It has not been started, or it has ended.
                    workers[slot] = loky.ProcessPoolExecutor(max_workers=1)
                    future = workers[slot].submit(_run_in_worker, *arguments)
                running[future] = slot, job
            state.show_running()
            for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                slot, job = running.pop(future)
                idle.insert(0, slot)
                if not signals:  # Ctrl-C reaches the jobs too, and is not their failure.
                    state.end(job, _cause(future))
        if signals:
            note("Stopping, once each training has saved its step.")
            raise Interrupted("Stopped. To continue, run the same command again.", signals[0])
        for worker in workers.values():  # before the lock is let go, so that they end in the ordinary way
            worker.shutdown()


@contextmanager
def _workers() -> Iterator[dict[int, loky.ProcessPoolExecutor]]:
    """Yield a place for the workers, by slot, and wait at the end for those that are in it.

    Python forbids children to a daemonic process, such as one of a `multiprocessing.Pool`, lest they outlive
    it. Ours cannot, so the ban is lifted.
    """
    workers: dict[int, loky.ProcessPoolExecutor] = {}
    process = multiprocessing.current_process()
    was_daemon, process.daemon = process.daemon, False
    try:
        yield workers
    finally:
        process.daemon = was_daemon
        for worker in workers.values():
            worker.shutdown()


def next_job(state: SweepState) -> Job | None:
    """Trainings go first, since they are long and others wait for them. Timings go last, and alone."""
    ready = [job for job in state.left() if state.is_ready(job) and job not in state.running]
    job = min(ready, key=lambda job: (job.is_timing, job.kind != "train"), default=None)
    if job and state.running and any(other.is_timing for other in (job, *state.running)):
        return None
    return job


def _cause(future: Future[None]) -> str:
    """Say why a job has failed, in case it could not do so itself."""
    report = " ".join(str(future.exception()).split())
    if "SIGKILL" in report:
        return "its process was killed, as happens when memory runs out. Try fewer --jobs."
    if signal := re.search(r"SIG[A-Z]+(?=\()", report):
        return f"its process was ended by {signal[0]}."
    return f"its process has ended. {report}"


def _run_in_worker(job: Job, device: str, lock: str) -> None:
    """Do one job. If it fails, the worker ends, and the sweep starts another."""
    _watch_the_sweep(lock)
    with _BUSY:
        try:
            run_job(job, device)
        except SystemExit:  # loky would keep the process, but a failure may have left its GPU unusable.
            os._exit(1)
    gc.collect()
    torch.cuda.empty_cache()


@cache
def _watch_the_sweep(lock: str) -> None:
    """Start a thread, once, that ends this worker when the sweep lets go of its lock."""

    def watch() -> None:
        with suppress(OSError), FileLock(lock):
            pass
        if not _BUSY.acquire(blocking=False):
            _thread.interrupt_main()  # as Ctrl-C does, so that a training saves its step first
            _BUSY.acquire()
        os._exit(0)

    tqdm.set_lock(threading.RLock())  # tqdm's own lock is a semaphore, which an abrupt end leaks.
    threading.Thread(target=watch, daemon=True).start()
