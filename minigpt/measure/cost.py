"""What a measurement will cost, its progress, and the parts of it that outlive an interruption."""

import json
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.support.errors import Damaged, note, warn
from minigpt.support.files import read_json, write_atomically
from minigpt.support.tables import duration, table
from minigpt.support.timing import interleaved

QUICK = 3e11  # operations. Less is over in seconds, and is neither announced nor kept
TIMED = 1.5e11  # the most that the timed pass may take
HOUR = 3600


class Passes(NamedTuple):
    times: float
    length: int
    scored: float = 0  # tokens of each that go through the output layer
    calls: float = 0  # if they are so short that a call's own cost counts


class Work:
    """The named parts of one measurement, each some passes through the model."""

    def __init__(self, model: Transformer, parts: dict[str, list[Passes]], remedy: str) -> None:
        self.model, self.parts, self.remedy, s = model, parts, remedy, model.settings
        self._weights = sum(p.numel() for p in model.blocks.parameters())
        self._width = s.layers * max(s.dim, s.heads * s.head_size)
        self.flops = {name: sum(map(self._flops, passes)) for name, passes in parts.items()}

    def _flops(self, p: Passes) -> float:
        trunk = p.length * (self._weights + self._width * p.length)  # attention is causal, so half is skipped
        return 2 * p.times * (trunk + p.scored * self.model.output_weight.numel())

    @cached_property
    @torch.inference_mode()
    def call_seconds(self) -> float:
        ids = torch.ones(1, 2, dtype=torch.long, device=self.model.tokens.device)
        return interleaved({"": lambda: float(self.model(ids).sum())}, rounds=3)[""]

    @cached_property
    @torch.inference_mode()
    def speed(self) -> float:
        """Operations per second, from one real pass."""
        length = min(2048, max((p.length for passes in self.parts.values() for p in passes), default=1))
        while length > 64 and self._flops(Passes(1, length, length / 4)) > TIMED:
            length //= 2
        rows = max(1, int(min(4096 // length, TIMED // self._flops(Passes(1, length, length / 4)))))
        ids, times = torch.ones(rows, length, dtype=torch.long, device=self.model.tokens.device), [0.0]
        _ = self.call_seconds  # first, since it may build the kernels
        while len(times) < 4 and sum(times) < 4:  # the first pass also wakes the libraries
            began, scored = time.perf_counter(), -max(1, length // 4)
            float(token_losses(self.model, self.model.hidden(ids)[:, scored:], ids[:, scored:]).sum())
            times.append(time.perf_counter() - began)
        return self._flops(Passes(rows, length, length / 4)) / min(times[1:])

    def plan(self) -> dict[str, Any]:
        """What --dry-run returns."""
        rows: list[dict[str, Any]] = [
            {"part": name, "tokens": round(sum(p.times * p.length for p in passes))}
            | {"seconds": self.flops[name] / self.speed + sum(p.calls for p in passes) * self.call_seconds}
            for name, passes in self.parts.items()
        ]
        seconds = sum(row["seconds"] for row in rows)
        advice = f"To make it smaller, {self.remedy}." if seconds >= HOUR else None
        return {"plan": rows, "seconds": seconds, "device": str(self.model.tokens.device), "advice": advice}

    def run(
        self, compute: Callable[[str], dict[str, Any]], home: Callable[[], Path]
    ) -> dict[str, dict[str, Any]]:
        """Each part's result, which must fit in JSON. In long work, they wait in `home` for the rest."""
        folder, found = None, {}
        if sum(self.flops.values()) >= QUICK:
            folder = home()
            for number, name in enumerate(self.parts):
                with suppress(Damaged):
                    found[name] = read_json(folder / f"{number}.json")
            self._announce([name for name in self.parts if name not in found])
        left = sum(flops for name, flops in self.flops.items() if name not in found)
        look = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
        seconds = 1 if sys.stderr.isatty() else 30  # a log keeps every update
        try:
            with tqdm(
                total=left, bar_format=look, mininterval=seconds, miniters=0, smoothing=0, leave=False
            ) as bar:
                for number, name in enumerate(self.parts):
                    if name not in found:
                        found[name] = self._followed(name, compute, bar)
                        _keep(folder and folder / f"{number}.json", found[name])
        except KeyboardInterrupt:
            if folder and found:
                note(
                    f"{len(found)} of {len(self.parts)} parts are kept. The same command goes on from there."
                )
            raise
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return {name: found[name] for name in self.parts}

    def _announce(self, left: list[str]) -> None:
        plan = self.plan()
        rows = [row for row in plan["plan"] if row["part"] in left]
        kept = f" ({len(self.parts) - len(left)} more are kept from an earlier try)" * (
            len(left) < len(self.parts)
        )
        seconds = sum(row["seconds"] for row in rows)
        note(f"To do: {'; '.join(left)}{kept}.\nThat takes about {duration(seconds)} on {plan['device']}.")
        if seconds >= HOUR:
            warn(f"this is long. {plan['advice']} --dry-run lists the time of each part.")

    def _followed(self, name: str, compute: Callable[[str], dict[str, Any]], bar: Any) -> dict[str, Any]:
        """The bar moves with each layer, since one window of a large model can take minutes."""
        end, blocks = min(bar.total, bar.n + self.flops[name]), list(self.model.blocks)

        def after(block: object, inputs: tuple[Tensor, ...], output: Any) -> None:
            x = output[0] if isinstance(output, tuple | list) else output
            bar.update(max(0, min(end - bar.n, self._flops(Passes(*x.shape[:2])) / len(blocks))))

        bar.set_description_str(name, refresh=False)
        with ExitStack() as hooks:
            for block in blocks if name != "decoding" else []:  # which is a timing
                hooks.enter_context(block.register_forward_hook(after))
            found = compute(name)
        bar.update(max(0, end - bar.n))
        return found


def _keep(path: Path | None, result: dict[str, Any]) -> None:
    with suppress(OSError):  # a full cache must not end the work
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(result))


def describe_plan(found: dict[str, Any]) -> str:
    rows = [[row["part"], f"{row['tokens']:,}", duration(row["seconds"])] for row in found["plan"]]
    total = f"About {duration(found['seconds'])} on {found['device']}. {found['advice'] or ''}".strip()
    return f"{found['model']} on {found['data']}\n{table(['Part', 'Tokens read', 'Time'], rows)}\n{total}"
