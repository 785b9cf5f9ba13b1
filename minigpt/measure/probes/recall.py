"""How many nats per token easier a passage is when it was planted earlier in the window."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from minigpt.measure.plan import plan_lengths
from minigpt.measure.probes.context import Context, Findings, NotApplicable, with_interval
from minigpt.measure.probes.explanation import Column, Explanation, Plot
from minigpt.measure.statistics import COPYING_GAIN
from minigpt.model.cache import Cache
from minigpt.model.loss import token_losses
from minigpt.support.errors import UserError
from minigpt.support.tables import grouped, pivot, table

TABLES = {"gain": "gain", "versus": "loss on the planted passage minus the first scaling's"}


class Trial(NamedTuple):
    """The losses on a passage that ends a window, with an entry for each window in each array.

    For `planted`, the passage also stands `distance` tokens earlier. For `control`, it does not.
    """

    distance: int
    planted: np.ndarray
    control: np.ndarray
    documents: np.ndarray

    def row(self) -> Findings:
        return {
            "distance": self.distance,
            **with_interval("gain", self.control - self.planted, self.documents),
            "planted_loss": float(self.planted.mean()),
            "control_loss": float(self.control.mean()),
            "samples": len(self.planted),
            "documents": len(set(self.documents)),
        }


def passage_size(trained: int) -> int:
    """The tokens in a passage: 3/32 of the training length, from 4 to 48."""
    return min(48, max(4, 3 * trained // 32))


def default_distances(trained: int) -> list[int]:
    """7/8 of the training length, halved and doubled, so that one lies near the start of any window.

    A distance is left out if its passage would overlap the ending or the next passage.
    """
    doublings = (round(trained * 7 / 8 * 2**power) for power in range(-3, 20))
    size = passage_size(trained)
    return [near for near, far in itertools.pairwise(doublings) if min(near, far - near) >= size]


def plan_distances(given: tuple[str, ...], trained: int) -> list[int] | None:
    """--distances in tokens, or None for the default ones. Two passages must not overlap."""
    distances = plan_lengths(given, trained)
    size = passage_size(trained)
    if any(np.diff(distances, prepend=0) < size):
        raise UserError(
            f"a passage has {size} tokens, so --distances must be at least {size}, and that far apart."
        )
    return distances or None


def measure(context: Context) -> Findings:
    """Run the trials in each cell. Those inside the training length tell whether the model copies at all."""
    context.require_text()
    rows = []
    first_scaling: dict[tuple[int, int], Trial] = {}
    for cell in context.cells():
        for trial in trials(cell, context.distances):
            row = cell.keys | trial.row()
            first = first_scaling.setdefault((cell.length, trial.distance), trial)
            if first is not trial:
                row |= with_interval("versus", trial.planted - first.planted, trial.documents)
            rows.append(row)
    if not rows:
        raise NotApplicable("every distance is too far for these lengths")
    # The first row counts wherever it lies, so that there is always one.
    best = max(row["gain"] for row in rows if row["distance"] < context.inside or row is rows[0])
    # The scalings or distances that were asked for may be to blame, so the model is tried as it is.
    if best < COPYING_GAIN:
        best = max((trial.row()["gain"] for trial in trials(context)), default=best)
    size = passage_size(context.inside)
    return {"rows": rows, "passage": size, "copies": best >= COPYING_GAIN, "best_gain_inside": best}


def trials(cell: Context, distances: list[int] | None = None) -> list[Trial]:
    """A trial for each distance that fits. context.py defines a cell, and its `inside` and `room`.

    Each window holds one passage at each distance, and is the control for the next window's passages.
    """
    size = passage_size(cell.inside)
    distances = distances or default_distances(cell.inside)
    room = cell.length + 1
    if cell.data.start is not None:  # a passage must not take the start token's place
        room -= 1
    distances = [distance for distance in distances if distance + size <= room]
    if not distances:
        return []
    count = max(2, cell.samples)  # a control needs another window
    # Passages must not be in their windows already. They are checked against the longest windows, so that
    # they are the same at every length.
    longest_windows, documents = replace(cell, length=cell.room or cell.length).windows(count)
    passages = _unseen_passages(cell, longest_windows, len(distances), size)
    prefixes = cell.windows(count)[0][:, :-size]
    for index, distance in enumerate(distances):
        prefixes[:, -distance:][:, :size] = passages[:, index]

    endings = np.hstack([passages, np.roll(passages, -1, axis=0)])  # a window's own, and then the next one's
    prefixes_and_endings = zip(cell.tensor(prefixes), cell.tensor(endings), strict=True)
    losses = np.array([ending_losses(cell.model, *window) for window in prefixes_and_endings])
    planted, control = np.hsplit(losses, 2)  # each is [windows, distances]
    control = np.roll(control, 1, axis=0)  # back to the window that holds those passages
    return [Trial(*columns, documents) for columns in zip(distances, planted.T, control.T, strict=True)]


def ending_losses(model: Any, prefix: Tensor, endings: Tensor) -> list[float]:
    """The mean loss of each ending, after its first token. The prefix is read once for all of them."""
    cache = Cache(len(prefix) + endings.shape[1] - 1)
    model.hidden(prefix[None], cache)
    losses = []
    for ending in endings.split(1):
        cache.rewind(len(prefix))
        losses.append(float(token_losses(model, model.hidden(ending[:, :-1], cache), ending[:, 1:]).mean()))
    return losses


def _unseen_passages(context: Context, windows: np.ndarray, count: int, size: int) -> np.ndarray:
    """Passages [windows, count, size] of held-out text, which neither their window nor its control holds."""
    text = context.data.store.tokens
    passages = np.zeros((len(windows), count, size), np.int64)
    for number, index in np.ndindex(len(windows), count):
        seen = windows[[number - 1, number]].tobytes()
        passage = passages[number, index]  # a view, which each try fills in
        for start in np.random.default_rng([number, index]).integers(len(text) - size + 1, size=200):
            passage[:] = text[start : start + size]
            if context.tokenizer.start_id not in passage and passage.tobytes() not in seen:
                break
        else:
            raise NotApplicable("the text is too short or too repetitive to give fresh passages")
    return passages


def explain(findings: Findings) -> Explanation:
    if not findings["copies"]:
        return Explanation(
            "This model cannot copy even inside its training length: a repeated passage is at most "
            f"{findings['best_gain_inside']:.2f} nats per token easier, "
            f"where {COPYING_GAIN} counts as copying."
        )
    by_label = grouped(findings["rows"])
    reaches = []
    for label, rows in by_label.items():
        furthest = max((row["distance"] for row in rows if row["gain"] >= COPYING_GAIN), default=0)
        reaches.append(f"{label} {furthest:,}")
    meaning = (
        f"A gain of {COPYING_GAIN} counts as copying. "
        f"The furthest distance with such a gain: {'; '.join(reaches)}."
    )
    tables = []
    for (key, title), (label, rows) in itertools.product(TABLES.items(), by_label.items()):
        if key in rows[0]:
            cells = pivot(rows, key, ".2f", across="distance", down="length")
            tables.append(f"{label}: {title}, by length\n{table(*cells)}")
    gain = Column("gain", "nats per token easier with the plant")
    return Explanation(meaning, tables, heat_map=Plot(findings["rows"], Column("distance"), gain))
