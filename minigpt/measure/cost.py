"""What work on a model costs, and how long work is announced, followed and taken up after an interruption.

Costs are counted in floating-point operations. One real pass turns them into seconds. A sweep's dry run
counts in the same way.
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from minigpt.model.language_model import LanguageModel
from minigpt.model.loss import token_losses
from minigpt.settings import ModelSettings
from minigpt.support.errors import Damaged, note, warn
from minigpt.support.files import read_json, write_atomically
from minigpt.support.tables import duration, table

QUICK = 3e11  # operations. Less is over in seconds, and is neither announced nor kept
TIMED = 1.5e11  # the most operations that the timed pass may take
HOUR = 3600


class Passes(NamedTuple):
    """Some forward passes over sequences of one length."""

    times: float
    length: int
    scored: float = 0  # how many tokens of each go through the output layer
    calls: float = 0  # how many calls they take, if they are so short that a call's own cost counts

    def flops(self, s: ModelSettings, vocab_size: int) -> float:
        """Two operations for each weight that a token meets, and for each dimension of each key."""
        attention = s.layers * max(s.dim, s.heads * s.head_size) * self.length  # causal, so half is skipped
        trunk = self.length * (s.trunk_parameters(vocab_size=0) + attention)
        return 2 * self.times * (trunk + self.scored * vocab_size * s.dim)


class Part(NamedTuple):
    """A piece of work whose outcome can be kept by itself."""

    compute: Callable[[], dict[str, Any]]  # it returns what JSON can hold, and perhaps arrays
    passes: list[Passes]  # roughly what it runs
    is_timing: bool = False  # if so, no progress bar may slow its layers


def fastest_time(action: Callable[[], object]) -> float:
    """The seconds of the fastest of four tries, or of fewer if they are slow."""
    times: list[float] = []
    while len(times) < 4 and sum(times) < 4:
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return min(times)


class Work:
    """The named parts of one measurement."""

    def __init__(self, model: LanguageModel, parts: dict[str, Part], how_to_shorten: str) -> None:
        self.model = model
        self.parts = parts
        self.advice = f"To make it smaller, {how_to_shorten}."
        self.flops = {name: sum(map(self._flops, part.passes)) for name, part in parts.items()}
        self.is_quick = sum(self.flops.values()) < QUICK
        self.outcomes: dict[str, Any] = {}

    def _flops(self, passes: Passes) -> float:
        return passes.flops(self.model.settings, len(self.model.tokens))

    def _left(self) -> list[str]:
        return [name for name in self.parts if name not in self.outcomes]

    def estimate(self) -> dict[str, Any]:
        """The time of each part that is left, and of them all. This is what --dry-run returns."""
        shortest = Passes(1, 2, 1)
        self._time(shortest)  # the first pass may build the kernels
        seconds_per_call = self._time(shortest)
        sample = self._sample()
        seconds_per_flop = self._time(sample) / self._flops(sample)
        plan: list[dict[str, Any]] = []
        for name in self._left():
            passes = self.parts[name].passes
            tokens = sum(p.times * p.length for p in passes)
            seconds = self.flops[name] * seconds_per_flop + sum(p.calls for p in passes) * seconds_per_call
            plan.append({"part": name, "tokens": round(tokens), "seconds": seconds})
        total = sum(row["seconds"] for row in plan)
        advice = self.advice if total >= HOUR else None
        return {"plan": plan, "seconds": total, "device": str(self.model.device), "advice": advice}

    def _sample(self) -> Passes:
        """One batch that is like the longest of the work, but small enough to be timed."""
        longest = max((p.length for part in self.parts.values() for p in part.passes), default=1)
        length = min(2048, longest)
        while True:
            one = Passes(1, length, max(1, length // 4))
            rows = min(4096 // length, TIMED // self._flops(one))
            if rows or length <= 64:
                return one._replace(times=max(1, rows))
            length //= 2

    @torch.inference_mode()
    def _time(self, batch: Passes) -> float:
        ids = torch.ones(int(batch.times), batch.length, dtype=torch.long, device=self.model.device)
        scored = slice(-int(batch.scored), None)

        def forward() -> float:  # reading the sum waits for a GPU
            return float(token_losses(self.model, self.model.hidden(ids)[:, scored], ids[:, scored]).sum())

        return fastest_time(forward)

    def run(self, keep: Callable[[str], None] | None = None) -> dict[str, Any]:
        """Compute the parts that are left, and return the outcome of each. `keep` hears of each new one."""
        with tqdm(
            total=sum(self.flops[name] for name in self._left()),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left",
            mininterval=1 if sys.stderr.isatty() else 30,  # a log keeps every update
            miniters=0,
            smoothing=0,
            leave=False,
        ) as bar:
            for name in self._left():
                self.outcomes[name] = self._compute(name, bar)
                if keep:
                    keep(name)
        return {name: self.outcomes[name] for name in self.parts}

    def run_resumably(self, folder: Path) -> dict[str, Any]:
        """Say how long the work will take, and run it. Finished parts wait in the folder for the rest."""
        paths = {name: folder / f"{number}.json" for number, name in enumerate(self.parts)}
        for name, path in paths.items():
            with suppress(Damaged):
                self.outcomes[name] = read_json(path)

        def keep(name: str) -> None:
            with suppress(OSError):  # a full cache must not end the work
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(paths[name], json.dumps(self.outcomes[name], default=np.ndarray.tolist))

        self._announce()
        try:
            outcomes = self.run(keep)
        except KeyboardInterrupt:
            if self.outcomes:
                kept = f"{len(self.outcomes)} of {len(paths)} parts are kept"
                note(f"{kept}. The same command goes on from there.")
            raise
        shutil.rmtree(folder, ignore_errors=True)
        return outcomes

    def _announce(self) -> None:
        estimate = self.estimate()
        to_do = "; ".join(self._left())
        if self.outcomes:
            to_do += f" ({len(self.outcomes)} more are kept from an earlier try)"
        note(f"To do: {to_do}.\nThat takes about {duration(estimate['seconds'])} on {self.model.device}.")
        if estimate["advice"]:
            warn(f"this is long. {self.advice} --dry-run lists the time of each part.")

    def _compute(self, name: str, bar: tqdm) -> dict[str, Any]:
        """Compute one part. The bar moves with each layer, since one window can take minutes."""
        part, blocks = self.parts[name], self.model.blocks
        end = min(bar.total, bar.n + self.flops[name])

        def advance(flops: float) -> None:
            bar.update(max(0, min(flops, end - bar.n)))

        def after_layer(block: object, inputs: object, output: Any) -> None:
            if isinstance(output, tuple | list):  # as some layers of transformers return
                output = output[0]
            advance(self._flops(Passes(*output.shape[:2])) / len(blocks))

        bar.set_description_str(name, refresh=False)
        with ExitStack() as hooks:
            if not part.is_timing:
                for block in blocks:
                    hooks.enter_context(block.register_forward_hook(after_layer))
            outcome = part.compute()
        advance(end)
        return outcome


def describe_plan(estimate: dict[str, Any]) -> str:
    """What --dry-run prints."""
    rows = [[row["part"], f"{row['tokens']:,}", duration(row["seconds"])] for row in estimate["plan"]]
    total = f"About {duration(estimate['seconds'])} on {estimate['device']}. {estimate['advice'] or ''}"
    heading = f"{estimate['model']} on {estimate['data']}"
    return "\n".join([heading, table(["Part", "Tokens read", "Time"], rows), total.strip()])
