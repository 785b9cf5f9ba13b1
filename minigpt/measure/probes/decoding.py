"""The time of a cached decoding step, relative to that of the same weights without positions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from minigpt.measure.probes.context import Context, Findings
from minigpt.measure.probes.explanation import Column, Explanation, Plot
from minigpt.model.cache import Cache
from minigpt.positions.scheme import Scheme
from minigpt.support.tables import pivot, table
from minigpt.support.timing import interleaved

STEPS = 16  # the most decoding steps that are timed together


def measure(context: Context) -> Findings:
    """Time the last steps of a window in each cell, in turns with a model that has no positions."""
    # The base class `Scheme` gives no positions.
    bare = context.model.with_modules(scheme=Scheme(context.model.settings.layout))
    rows = []
    for cell in context.cells():
        tokens, _ = cell.windows(1)
        ids = cell.tensor(tokens[:, :-1])
        steps = min(STEPS, cell.length // 2)
        decoders = {"own": _decoder(cell.model, ids, steps), "bare": _decoder(bare, ids, steps)}
        own_seconds, bare_seconds = interleaved(decoders, context.samples).values()
        rows.append(cell.keys | {"slowdown": own_seconds / bare_seconds, "tokens_per_s": steps / own_seconds})
    return {"rows": rows, "device": str(bare.device)}


def _decoder(model: Any, ids: Tensor, steps: int) -> Callable[[], object]:
    """Fill a cache with all but the last tokens, and return a function that feeds it those one by one."""
    cache = Cache(ids.shape[1])
    model.hidden(ids[:, :-steps], cache)

    def decode() -> None:
        cache.rewind(ids.shape[1] - steps)
        for token in ids[:, -steps:].split(1, dim=1):
            int(model(token, cache).argmax())  # reading the number waits for a GPU to finish

    return decode


def explain(findings: Findings) -> Explanation:
    rows = findings["rows"]
    worst = max(row["slowdown"] for row in rows)
    meaning = f"With positions, a step takes at most {worst:.2f} times as long. At 1 they cost nothing."
    slowdown = Column("slowdown", "time relative to that without positions")
    plot = Plot(rows, Column("length", "tokens in the cache"), slowdown, look={"ylim": (0, 1.2 * worst)})
    return Explanation(meaning, [table(*pivot(rows, "slowdown", ".2f", "length"))], [plot])
