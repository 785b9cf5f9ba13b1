"""Running jobs on this machine, in worker processes that each import torch once and take jobs in turn.

The sweep holds a lock while its jobs may run. It lets go to stop them, as it does if it is killed.
"""

import _thread
import gc
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
from filelock import FileLock

from minigpt.support.devices import pick_device
from minigpt.support.errors import Interrupted, deferred_signals, note
from minigpt.sweep.jobs import Job, SweepState, run_job

# Not multiprocessing, which would run the caller's script again.
SERVE = """import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
from minigpt.sweep.local import serve
serve(*sys.argv[1:])"""
# Sums depend on the number of threads, so with one each, results do not depend on --jobs.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
CGROUP = Path("/sys/fs/cgroup")


def serve(device: str, lock: str) -> None:
    """A worker: it reads a job from each line of stdin, and answers with a line. A failure ends it."""

    def stop_with_the_sweep() -> None:
        with suppress(OSError), FileLock(lock):
            pass
        _thread.interrupt_main()  # as Ctrl-C does, so a training saves its step first

    answers = os.dup(1)  # a job sends stdout to its log
    with suppress(KeyboardInterrupt, BrokenPipeError):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=stop_with_the_sweep, daemon=True).start()
        for line in sys.stdin:
            run_job(Job(**json.loads(line)), device)
            gc.collect()
            torch.cuda.empty_cache()
            os.write(answers, b"\n")
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class Worker:
    """The sweep's end of a worker. It is started by its first job, and again by the next after a failure."""

    def __init__(self, device: str, lock: str, ended: "queue.Queue[tuple[Worker, str]]") -> None:
        self.command, self.ended = [sys.executable, "-P", "-c", SERVE, device, lock], ended
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, job: Job) -> None:
        if not self.process or self.process.poll() is not None:
            env = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self.process = subprocess.Popen(
                self.command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
            )
        threading.Thread(target=self._ask, args=(self.process, job), daemon=True).start()

    def _ask(self, process: subprocess.Popen[bytes], job: Job) -> None:
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):  # it has died, or is being stopped
            process.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
        self.ended.put((self, _describe(0 if process.stdout.readline() else process.wait())))

    def finish(self) -> None:
        if self.process and self.process.stdin:
            self.process.stdin.close()
            self.process.wait()


def run_locally(state: SweepState, devices: list[str]) -> None:
    ended: queue.Queue[tuple[Worker, str]] = queue.Queue()
    running: dict[Worker, Job] = {}
    with deferred_signals() as signals, tempfile.TemporaryDirectory() as scratch:
        lock = str(Path(scratch, "running"))
        workers = [Worker(device, lock, ended) for device in devices]
        try:
            with FileLock(lock):
                while state.left() and not signals:
                    for worker in workers:
                        if worker not in running and (job := next_job(state, list(running.values()))):
                            state.begin(job)
                            running[worker] = job
                            worker.start(job)
                    state.show_progress(list(running.values()))
                    with suppress(queue.Empty):
                        worker, how = ended.get(timeout=0.2)
                        if not signals:  # Ctrl-C reaches the jobs too, and is not their failure
                            state.end(running.pop(worker), how)
            if signals:
                note("Stopping, once each training has saved its step.")
        finally:
            for worker in workers:
                worker.finish()
    if signals:
        raise Interrupted("Stopped. To continue, run the same command again.", signals[0])


def next_job(state: SweepState, running: list[Job]) -> Job | None:
    """Trainings first, since they are long and others wait for them. Timings last, and alone."""
    ready = [job for job in state.left() if state.is_ready(job) and job not in running]
    job = min(ready, key=lambda job: (job.is_timing, job.kind != "train"), default=None)
    if job and running and any(other.is_timing for other in (job, *running)):
        return None
    return job


def _describe(status: int) -> str:
    if status == -9:
        return "its process was killed, as happens when memory runs out. Try fewer --jobs."
    return f"its process was ended by signal {-status}" if status < 0 else f"it ended with status {status}"


def slots(device: str, jobs: int | None) -> list[str]:
    """A device for each job that runs at once. By default there is a job for each GPU, or else each core."""
    kind = pick_device(device).type
    if kind == "cuda" and ":" not in device:
        devices = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    else:
        devices = ["cpu"] * cores() if kind == "cpu" else [str(pick_device(device))]
    return [devices[number % len(devices)] for number in range(jobs or len(devices))]


def cores() -> int:
    """Those that this process may use. A container's quota counts, as well as its affinity."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                count = min(count, max(1, quota // period))
    return count
