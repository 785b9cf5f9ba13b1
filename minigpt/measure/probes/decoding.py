"""The time of a cached decoding step, relative to that of the same weights without positions."""

from collections.abc import Callable

import torch
from matplotlib.figure import Figure

from minigpt.measure.probes.context import Findings, ProbeContext
from minigpt.model.cache import Cache
from minigpt.model.transformer import Transformer
from minigpt.positions.scheme import Scheme
from minigpt.support.figures import doubling_axis, legend, new_figure, plot_lines
from minigpt.support.tables import pivot, table
from minigpt.support.timing import interleaved

STEPS = 16


def measure(context: ProbeContext) -> Findings:
    bare, rows = context.model.with_modules(scheme=Scheme(context.model.settings.layout)), []
    for model, length, keys in context.cells():
        ids = torch.from_numpy(context.windows(length, 1).tokens[:, :-1]).to(model.tokens.device)
        steps = min(STEPS, length // 2)
        contestants = {"own": _last_steps(model, ids, steps), "bare": _last_steps(bare, ids, steps)}
        seconds = interleaved(contestants, context.samples)
        rows.append(
            keys | {"slowdown": seconds["own"] / seconds["bare"], "tokens_per_s": steps / seconds["own"]}
        )
    return {"rows": rows, "device": str(context.model.tokens.device), "notes": context.left_out()}


def _last_steps(model: Transformer, ids: torch.Tensor, steps: int) -> Callable[[], object]:
    cache, read = Cache(ids.shape[1]), ids.shape[1] - steps
    model.hidden(ids[:, :read], cache)

    def decode() -> None:
        cache.rewind(read)
        for at in range(read, ids.shape[1]):
            int(model(ids[:, at : at + 1], cache).argmax())  # waits for a GPU

    return decode


def meaning(findings: Findings) -> str:
    row = max(findings["rows"], key=lambda row: row["slowdown"])
    return (
        f"With positions, a step takes at most {row['slowdown']:.2f} times as long. At 1 they cost nothing."
    )


def describe(findings: Findings) -> str:
    return table(*pivot(findings["rows"], "slowdown", ".2f", "length"))


def draw(findings: Findings) -> Figure:
    figure, [axes] = new_figure()
    plot_lines(axes, findings["rows"], "length", "slowdown")
    legend(axes, axes)
    doubling_axis(axes, "tokens in the cache")
    axes.set(ylabel="time relative to that without positions", ylim=(0, 1.2 * axes.get_ylim()[1]))
    return figure
