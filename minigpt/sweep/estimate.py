"""--dry-run: the runs, their states, and the time left, from their arithmetic and a few real steps."""

import math
import time
from pathlib import Path
from typing import Any

import torch

from minigpt.measure.plan import SAME_TARGETS, default_stride, plan_request
from minigpt.model.transformer import Transformer
from minigpt.options import DEFAULT_PROBES, EvaluateOptions, ProbeOptions
from minigpt.positions.registry import SCHEMES
from minigpt.runs.folder import read_metrics
from minigpt.settings import ModelSettings, Settings
from minigpt.support.devices import pick_device
from minigpt.support.errors import UserError
from minigpt.support.tables import duration, table
from minigpt.sweep.identity import identity
from minigpt.sweep.jobs import Job, SweepState
from minigpt.sweep.plan import Plan
from minigpt.training.distributed import ProcessGroup
from minigpt.training.gradients import SummedLoss, compute_gradients
from minigpt.training.hardware import micro_batch_size, refuse_if_too_big, settled_precision
from minigpt.training.loop import SAMPLED_TARGETS
from minigpt.training.optimizer import Optimizer

# Guesses, since a dry run reads no text.
VALIDATION_TOKENS = 250_000
PROBED_TOKENS = 200_000  # by one probe
START_SECONDS = 1.0
TIMED_LAYERS, TIMED_CPU_TOKENS = 3, 2048  # a larger model is timed in part, so that a dry run stays quick


class Estimator:
    def __init__(self, device: str) -> None:
        self.device = pick_device(device)
        self._speeds: dict[Settings, float] = {}

    def seconds(self, job: Job, s: Settings, steps_done: int = 0) -> float | None:
        """None if the model is too big to time here."""
        try:
            return START_SECONDS + work_of(job, s, steps_done) / self._speed(s)
        except UserError:
            return None

    def _speed(self, s: Settings) -> float:
        """Operations a second. Runs of one shape share a timing."""
        rows = micro_batch_size(s, 1)
        if self.device.type == "cpu":
            rows = min(rows, max(1, TIMED_CPU_TOKENS // s.context))
        shape = Settings(**s.part(ModelSettings)).replace(
            pos=s.pos if s.pos in SCHEMES else "none",  # as in a model that transformers runs
            layers=min(s.layers, TIMED_LAYERS),
            rope_theta=Settings().rope_theta,
            vocab_size=_vocabulary(s),
            batch_size=rows,
            micro_batch_size=rows,
            optimizer=s.optimizer,
            precision=settled_precision(s, self.device),
        )
        if shape not in self._speeds:
            work = 3 * rows * s.context * _flops(shape, s.context)  # the backward pass costs two forward ones
            self._speeds[shape] = work / self._time_a_step(shape)
        return self._speeds[shape]

    def _time_a_step(self, s: Settings) -> float:
        refuse_if_too_big(s, s.vocab_size, self.device, 1)
        model = Transformer(s, s.vocab_size).to(self.device)
        optimizer = Optimizer(model, s)
        tokens = torch.randint(s.vocab_size, (s.batch_size, s.context + 1), generator=torch.Generator())
        model.hidden(tokens[:1, :2].to(self.device))  # which may first build the kernels
        times: list[float] = []
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as a job has
        try:
            while len(times) < 4 and sum(times) < 3:
                began = time.perf_counter()
                optimizer.zero_grad()
                compute_gradients(
                    SummedLoss(model), (tokens[:, :-1], tokens[:, 1:]), s, ProcessGroup(self.device)
                )
                optimizer.step(len(times) + 1)
                optimizer.clip()  # last, since reading the norm waits for the device
                times.append(time.perf_counter() - began)
        finally:
            torch.set_num_threads(threads)
        return min(times)


def work_of(job: Job, s: Settings, steps_done: int = 0) -> float:
    """In operations."""
    if job.kind == "train":
        validated = VALIDATION_TOKENS + (s.steps // s.eval_every * SAMPLED_TARGETS if s.eval_every else 0)
        return (3 * (s.steps - steps_done) * s.batch_size * s.context + validated) * _flops(s, s.context)
    if job.kind == "evaluate":
        return _evaluation_flops(job, s)
    length = max(plan_request(s, ProbeOptions(**job.arguments))[1])
    return len(job.arguments.get("probes", DEFAULT_PROBES)) * PROBED_TOKENS * _flops(s, length)


def _vocabulary(s: Settings) -> int:
    small = s.tokenizer in ("byte", "char") or s.data.startswith("task:")
    return 257 if small else s.vocab_size


def _flops(s: Settings, length: int) -> float:
    """For one token's forward pass, in a window of this length."""
    lookup = 0 if s.tie_embeddings else _vocabulary(s) * s.dim
    return 2 * (s.trunk_parameters(_vocabulary(s)) - lookup) + 2 * s.layers * s.heads * s.head_size * length


def _evaluation_flops(job: Job, s: Settings) -> float:
    asked = EvaluateOptions(**job.arguments)
    series, lengths = plan_request(s, asked)
    targets = asked.max_tokens or (SAME_TARGETS if asked.protocol == "same-targets" else VALIDATION_TOKENS)
    work = 0.0
    for length in lengths:
        strides = {"same-targets": default_stride(s.context, length), "sliding": length / 2, "chunks": length}
        work += math.ceil(targets / (asked.stride or strides[asked.protocol])) * length * _flops(s, length)
    return work * (len(series) + 0.5)  # `window` at the longest length is about half of a series


def preview(plan: Plan, state: SweepState, device: str, at_once: int) -> dict[str, Any]:
    estimator, left, runs = Estimator(device), state.left(), []
    alone, shared = 0.0, [0.0]
    for run in [*plan.runs.values(), *plan.models]:
        jobs = [job for job in left if job.run == run.job.run]
        steps_done = len(read_metrics(run.job.folder)) if run.saved else 0
        seconds = [estimator.seconds(job, run.settings, steps_done) for job in jobs]
        for job, estimate in zip(jobs, seconds, strict=True):
            if job.is_timing:
                alone += estimate or 0
            else:
                shared.append(estimate or 0)
        stage = (
            "new"
            if not (run.saved or run.job.model)
            else "cut off"
            if run.job in jobs
            else "trained"
            if jobs
            else "finished"
        )
        settings = identity(run.settings, {}, plan.defaults)
        row = {"folder": run.job.run, "state": stage, "settings": settings, "jobs_left": len(jobs)}
        runs.append(row | {"seconds_left": None if None in seconds else sum(filter(None, seconds))})
    known = all(run["seconds_left"] is not None for run in runs)
    wait = alone + max(sum(shared) / at_once, *shared)
    return {"title": state.title, "runs": runs, "jobs": at_once, "seconds_left": wait if known else None}


def describe_preview(plan: dict[str, Any]) -> str:
    def about(seconds: float | None) -> str:
        return "unknown" if seconds is None else duration(seconds)

    rows = [
        [Path(run["folder"]).name, run["state"], str(run["jobs_left"]), about(run["seconds_left"])]
        for run in plan["runs"]
    ]
    wait = f"roughly {about(plan['seconds_left'])} on this machine, with --jobs {plan['jobs']}"
    if plan["seconds_left"] is None:
        wait = "unknown, since a model does not fit in this machine's memory"
    return (
        f"{plan['title']}: {len(rows)} run{'s' * (len(rows) != 1)} in {Path(plan['folder'], 'runs')}\n\n"
        f"{table(['Run', 'State', 'Jobs left', 'Time left'], rows)}\n\nTime left: {wait}."
    )
