"""Where attention goes by distance, and how spread it is by position, inside and past the training length."""

import itertools
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from minigpt.measure.probes.context import Findings, ProbeContext, batches
from minigpt.model.banded import attention_weights
from minigpt.model.layers import layer_operands
from minigpt.model.transformer import Transformer
from minigpt.support.figures import doubling_axis, legend, new_figure, plot_lines
from minigpt.support.tables import grouped, shown, table

QUERIES = 8  # read at each position, up to it


def measure(context: ProbeContext) -> Findings:
    cells, rows = context.cells(), []
    room = max(cell.length for cell in cells)
    for model, length, keys in cells:
        tokens, _ = context.windows(length, max(1, context.samples // 4), room)
        rows.append(keys | _profile(model, tokens[:, :-1], context.trained))
    return {"rows": rows, "training_length": context.trained, "notes": context.left_out()}


def _profile(model: Transformer, tokens: np.ndarray, trained: int) -> dict[str, Any]:
    """Means over windows, layers and heads. Distances are those from the last queries."""
    length = tokens.shape[1]
    edges = sorted({round(trained * 2 ** (half / 2)) for half in range(-60, 60)} | {length})
    stops = [edge for edge in edges if 0 < edge <= length]
    entropies, by_distance = np.zeros(len(stops)), np.zeros((len(model.blocks), length))
    for ids in batches(tokens, model):
        share = len(ids) / len(tokens)
        for layer, operands in enumerate(layer_operands(model, ids)):
            for index, stop in enumerate(stops):
                weights = attention_weights(operands, slice(stop - min(QUERIES, 1 + stop // 32), stop))
                entropies[index] += (
                    share * float(torch.special.entr(weights).sum(dim=-1).mean()) / len(model.blocks)
                )
            by_distance[layer] += share * _by_distance(weights.mean(dim=(0, 1)).cpu())

    mean, ranges = by_distance.mean(axis=0), list(itertools.pairwise([0, *stops]))
    return {
        "entropy": float(entropies[-1]),
        "mean_distance": float(mean @ np.arange(length)),
        "share_beyond": float(mean[trained:].sum()),
        "by_position": [
            {"position": stop, "entropy": e} for stop, e in zip(stops, entropies.tolist(), strict=True)
        ],
        "by_distance": [
            {
                "start": a,
                "stop": b,
                "share": float(mean[a:b].sum()),
                "by_layer": by_distance[:, a:b].sum(axis=1).tolist(),
            }
            for a, b in ranges
        ],
    }


def _by_distance(weights: Tensor) -> np.ndarray:
    """From [queries, keys] to the mean weight at each distance. Keys ahead of a query have none."""
    count = len(weights)
    return np.mean(
        [np.roll(row[::-1], index + 1 - count) for index, row in enumerate(weights.numpy())], axis=0
    )


def meaning(findings: Findings) -> str:
    row = next(iter(grouped(findings["rows"]).values()))[-1]
    return (
        f"At {row['length']:,} tokens, {row['share_beyond']:.0%} of the attention goes back "
        f"1× or more ({row['label']}). An entropy near {np.log(row['length']):.1f} would be spread evenly."
    )


def describe(findings: Findings) -> str:
    rows = [
        [
            r["label"],
            f"{r['length']:,}",
            shown(r, "mean_distance", ",.0f"),
            shown(r, "share_beyond", ".1%"),
            shown(r, "entropy", ".2f"),
        ]
        for r in findings["rows"]
    ]
    return table(
        ["The last queries", "length", "mean distance", "weight 1× or more away", "entropy (nats)"], rows
    )


def draw(findings: Findings) -> Figure:
    figure, [left, right] = new_figure(2, width=5.5)
    longest = [rows[-1] for rows in grouped(findings["rows"]).values()]
    density = [
        {
            "label": row["label"],
            "x": (b["start"] + b["stop"] + 1) / 2,
            "y": b["share"] / (b["stop"] - b["start"]),
        }
        for row in longest
        for b in row["by_distance"]
    ]
    plot_lines(left, density, "x", "y")
    points = [point | {"label": row["label"]} for row in longest for point in row["by_position"]]
    plot_lines(right, points, "position", "entropy")
    positions = list(grouped(points, "position"))
    right.plot(positions, np.log(positions), color="grey", linestyle=":", label="even attention")
    for axes, name in ((left, "distance + 1"), (right, "position")):
        axes.axvline(findings["training_length"], color="grey", linewidth=0.8, label="training length")
        doubling_axis(axes, name)
    left.set(yscale="log", ylabel="weight on one key", ylim=(max(1e-7, left.dataLim.y0 / 2), 1))
    right.set_ylabel("entropy (nats)")
    legend(right, right)
    return figure
