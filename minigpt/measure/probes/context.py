"""The model under a probe, the settings to try it in, and the text to try it on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minigpt.data import Tokenizer
from minigpt.data.tasks import why_too_short
from minigpt.measure.plan import Series, label
from minigpt.measure.scoring import BATCH_TOKENS
from minigpt.measure.statistics import mean_interval
from minigpt.measure.subject import EvaluationData
from minigpt.model.transformer import Transformer

Findings = dict[str, Any]  # at least `rows` and `notes`


class NotApplicable(Exception):
    """This probe has nothing to say about this model or text. The others still run."""


class Cell(NamedTuple):
    model: Transformer  # under the cell's scaling
    length: int
    keys: dict[str, Any]  # the start of each of its rows


class Windows(NamedTuple):
    tokens: np.ndarray  # [count, length + 1]
    documents: np.ndarray  # the one that each comes from


@dataclass(frozen=True)
class ProbeContext:
    model: Transformer
    tokenizer: Tokenizer
    data: EvaluationData
    series: list[Series]
    lengths: list[int]
    inside: int  # 1×, or a shorter length if the text or the memory has no room for that
    samples: int
    distances: list[int] | None = None  # for `recall`
    own_pairs: list[tuple[str, str]] | None = None  # for `pairs`

    @property
    def trained(self) -> int:
        return self.model.settings.context

    def cells(self, reads_text: bool = True) -> list[Cell]:
        """Each scaling at each length that can be measured."""
        lengths = [length for length in self.lengths if not self.why_impossible(length, reads_text)]
        if not lengths:
            raise NotApplicable(self.why_impossible(self.lengths[0], reads_text))
        return [self._cell(line, length, length) for line in self.series for length in lengths]

    def variants(self) -> list[Cell]:
        """Each scaling inside 1×: the model's own as trained, and others with the longest length's factor."""
        own, longest = self.model.settings.layout.rope.scaling, self.lengths[-1]
        return [
            self._cell(
                line, self.inside, self.inside if self.model.settings.resolved(line.name) == own else longest
            )
            for line in self.series
        ]

    def _cell(self, line: Series, length: int, scaled_for: int) -> Cell:
        keys = line.keys(self.model.settings, scaled_for) | {"length": length}
        if length != scaled_for:  # the factor is not this length's own
            keys["fixed_factor"] = keys["factor"]
        keys["label"] = label(line.name, keys["fixed_factor"], self.model.settings.pos)
        scaling = line.cell(self.model.settings, length).scaling
        keys["resolved"] = str(scaling)
        return Cell(self.model.scaled(scaling, keys["factor"]), length, keys)

    def why_impossible(self, length: int, reads_text: bool = True) -> str | None:
        if self.data.task:
            return self.model.why_too_long(length) or why_too_short(length)
        longest = int(np.diff(self.data.store.offsets).max()) - 1
        too_short = f"the documents are too short for {length:,} tokens: the longest has {longest:,}"
        return self.model.why_too_long(length) or (too_short if reads_text and longest < length else None)

    def left_out(self, reads_text: bool = True) -> list[str]:
        reasons = (self.why_impossible(length, reads_text) for length in self.lengths)
        return list(dict.fromkeys(filter(None, reasons)))

    def require_text(self) -> None:
        if self.data.task:
            raise NotApplicable("it needs text, and a task is scored by evaluate")

    def windows(self, length: int, count: int, room: int = 0) -> Windows:
        """From each document in turn. Windows of any length end at the same places if `room` is the same."""
        if reason := self.why_impossible(length):
            raise NotApplicable(reason)
        if task := self.data.task:
            return Windows(task.examples(length, 0, range(count), held_out=True)[0], np.arange(count))
        store, room, random = self.data.store, max(room, length), np.random.default_rng(0)
        documents = np.resize(random.permutation(np.flatnonzero(np.diff(store.offsets) > room)), count)
        ends = random.integers(store.offsets[documents] + room, store.offsets[documents + 1])
        tokens = np.stack([store.tokens[end - length : end + 1] for end in ends])
        tokens = tokens.astype(np.int64)
        tokens[:, 0] = tokens[:, 0] if self.data.start is None else self.data.start
        return Windows(tokens, documents)


def batches(tokens: np.ndarray, model: Transformer) -> tuple[Tensor, ...]:
    return torch.from_numpy(tokens).to(model.tokens.device).split(max(1, BATCH_TOKENS // tokens.shape[1]))


def with_interval(name: str, values: np.ndarray, documents: np.ndarray) -> dict[str, float | None]:
    """The mean of the values, and its 95% interval over the documents that they come from."""
    metrics = mean_interval(
        np.bincount(documents, values), np.bincount(documents), is_share=name == "accuracy"
    )
    return dict(zip((name, f"{name}_low", f"{name}_high"), metrics, strict=True))
