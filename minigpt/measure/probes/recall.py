"""How many nats per token easier a passage is when it was planted earlier in the window."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from minigpt.measure.probes.context import Findings, NotApplicable, ProbeContext, Windows, with_interval
from minigpt.measure.statistics import COPIES
from minigpt.model.cache import Cache
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.support.figures import heat_maps, message_figure
from minigpt.support.tables import grouped, pivot, table

TABLES = {"gain": "gain", "versus": "loss on the planted passage minus the first scaling's"}


class Trial(NamedTuple):
    """The losses of one passage in each window, at one distance."""

    distance: int
    planted: np.ndarray
    control: np.ndarray
    documents: np.ndarray

    def row(self) -> dict[str, Any]:
        return (
            {"distance": self.distance}
            | with_interval("gain", self.control - self.planted, self.documents)
            | {"planted_loss": float(self.planted.mean()), "control_loss": float(self.control.mean())}
            | {"samples": len(self.planted), "documents": len(set(self.documents))}
        )


def passage_size(trained: int) -> int:
    return min(48, max(4, 3 * trained // 32))


def default_distances(trained: int) -> list[int]:
    """7/8 of the training length, halved and doubled, so that one lies near the start of any window."""
    doublings = (round(trained * 7 / 8 * 2.0**power) for power in range(-3, 20))
    size = passage_size(trained)
    return [near for near, far in itertools.pairwise(doublings) if min(near, far - near) >= size]


def measure(context: ProbeContext) -> Findings:
    context.require_text()
    cells, distances = context.cells(), context.distances or default_distances(context.inside)
    room = max(cell.length for cell in cells)
    rows, firsts = [], dict[tuple[int, int], Trial]()
    for model, length, keys in cells:
        for trial in trials(model, context, length, distances, room):
            rows.append(keys | trial.row())
            if (first := firsts.setdefault((length, trial.distance), trial)) is not trial:
                rows[-1] |= with_interval("versus", trial.planted - first.planted, trial.documents)
    if not rows:
        raise NotApplicable("every distance is too far for these lengths")
    inside = max(row["gain"] for row in rows if row["distance"] < context.inside or row is rows[0])
    if inside < COPIES:  # the scalings or distances that were asked for may be to blame, so try it as it is
        own = trials(context.model, context, context.inside, default_distances(context.inside))
        inside = max((trial.row()["gain"] for trial in own), default=inside)
    findings = {"rows": rows, "passage": passage_size(context.inside), "copies": inside >= COPIES}
    return findings | {"best_gain_inside": inside, "notes": context.left_out()}


def trials(
    model: Transformer, context: ProbeContext, length: int, distances: list[int], room: int = 0
) -> list[Trial]:
    """Each window holds one passage at each distance, and is the control for the next window's passages."""
    size = passage_size(context.inside)
    distances = [distance for distance in distances if distance + size <= length + 1]
    if not distances:
        return []
    windows = context.windows(length, max(2, context.samples), room)
    passages = _passages(
        context, context.windows(max(room, length), len(windows.tokens)), size, len(distances)
    )
    contexts = windows.tokens[:, :-size].copy()
    for index, distance in enumerate(distances):
        start = contexts.shape[1] - distance
        contexts[:, start : start + size] = passages[:, index]

    asked = np.concatenate([passages, np.roll(passages, -1, axis=0)], axis=1)
    losses = np.array([ending_losses(model, *window) for window in zip(contexts, asked, strict=True)])
    planted, control = losses[:, : len(distances)], np.roll(losses[:, len(distances) :], 1, axis=0)
    return [
        Trial(*columns, windows.documents) for columns in zip(distances, planted.T, control.T, strict=True)
    ]


def ending_losses(model: Transformer, context: np.ndarray, endings: np.ndarray) -> list[float]:
    """The mean loss of each ending, after its first token. The context is read once for all of them."""
    device, cache, losses = model.tokens.device, Cache(len(context) + endings.shape[1] - 1), []
    model.hidden(torch.from_numpy(context)[None].to(device), cache)
    for ending in torch.from_numpy(endings).to(device):
        cache.rewind(len(context))
        hidden = model.hidden(ending[None, :-1], cache)
        losses.append(float(token_losses(model, hidden, ending[None, 1:]).mean()))
    return losses


def _passages(context: ProbeContext, windows: Windows, size: int, count: int) -> np.ndarray:
    """[windows, count, size]: held-out text that is in neither the window nor its control already."""
    tokens = context.data.store.tokens

    def unseen(number: int, index: int) -> np.ndarray:
        random, seen = np.random.default_rng([number, index]), windows.tokens[[number - 1, number]].tobytes()
        for start in random.integers(len(tokens) - size + 1, size=200):
            passage = tokens[start : start + size].astype(np.int64)
            if context.tokenizer.start_id not in passage and passage.tobytes() not in seen:
                return passage
        raise NotApplicable("the text is too short or too repetitive to give fresh passages")

    found = itertools.starmap(unseen, itertools.product(range(len(windows.tokens)), range(count)))
    return np.array(list(found)).reshape(-1, count, size)


def cannot_copy(findings: Findings) -> str:
    return (
        "This model cannot copy even inside its training length: a repeated passage is at most "
        f"{findings['best_gain_inside']:.2f} nats per token easier, where {COPIES} counts as copying."
    )


def meaning(findings: Findings) -> str:
    if not findings["copies"]:
        return cannot_copy(findings)
    reaches = [
        f"{name} {max((row['distance'] for row in rows if row['gain'] >= COPIES), default=0):,}"
        for name, rows in grouped(findings["rows"]).items()
    ]
    return (
        f"A gain of {COPIES} counts as copying. The furthest distance with such a gain: {'; '.join(reaches)}."
    )


def describe(findings: Findings) -> str:
    if not findings["copies"]:
        return ""
    return "\n\n".join(
        f"{name}: {title}, by length\n" + table(*pivot(rows, key, ".2f", "distance", down="length"))
        for key, title in TABLES.items()
        for name, rows in grouped(findings["rows"]).items()
        if key in rows[0]
    )


def draw(findings: Findings) -> Figure:
    if not findings["copies"]:
        return message_figure(cannot_copy(findings))
    return heat_maps(grouped(findings["rows"]), "gain", "nats per token easier with the plant")
