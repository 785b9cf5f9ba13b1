"""What an evaluation will measure: its lengths, its scalings, and the windows for each length."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigpt.data import TokenStore
from minigpt.measure import protocols
from minigpt.measure.protocols import Window
from minigpt.options import EvaluateOptions, InspectOptions, MeasureOptions
from minigpt.positions.registry import takes_scalings
from minigpt.positions.remap import SINKS
from minigpt.positions.scalings import AUTO, Scaling
from minigpt.settings import ModelSettings
from minigpt.support.errors import UserError

LENGTHS = ("1x", "2x", "4x", "8x", "16x")
PROBED_LENGTHS = LENGTHS[:3]
SAME_TARGETS = 8192
MOST_WINDOWS = 2_000_000


@dataclass(frozen=True)
class Series:
    """One line of the table: a scaling, under a fixed factor or one that follows the length."""

    scaling: Scaling
    fixed_factor: float | None = None
    is_auto: bool = False

    @property
    def name(self) -> str:
        """As it was asked for."""
        return AUTO if self.is_auto else str(self.scaling)

    def scaling_at(self, model: ModelSettings, length: int) -> Scaling:
        if self.is_auto:
            return model.resolved(AUTO, length)
        return self.scaling

    def factor(self, model: ModelSettings, length: int) -> float | None:
        return self.fixed_factor or model.layout.rope.factor_for(self.scaling, length)

    def keys(self, model: ModelSettings, length: int) -> dict[str, Any]:
        """What a row of results says of its cell."""
        names = {"length": length, "scaling": self.name, "resolved": str(self.scaling_at(model, length))}
        return names | {"factor": self.factor(model, length), "fixed_factor": self.fixed_factor}


def label(scaling: str, factor: float | None, pos: str = "rope") -> str:
    """For people to read. Nothing is looked up by it."""
    if scaling in ("none", AUTO) and not takes_scalings(pos):
        return pos
    name = "unscaled" if scaling == "none" else scaling
    return f"{name}, factor {factor:g}" if factor else name


def as_trained(model: ModelSettings, options: MeasureOptions | InspectOptions) -> ModelSettings:
    """The settings under --train-length. Scalings extend from it, unless the model's own states a length."""
    if not options.train_length or options.train_length == model.context:
        return model
    if model.is_unscaled:
        return model.replace(context=options.train_length, rope_original_context=None)
    return model.replace(context=options.train_length)


def window_baseline(needs_sinks: bool) -> Scaling:
    """The scaling that hides far tokens. Sinks are the first few, on which large models rest."""
    if needs_sinks:
        return Scaling("window", options={"sinks": SINKS})
    return Scaling("window")


def plan_request(
    model: ModelSettings,
    options: MeasureOptions,
    among_others: bool = False,
    is_ours: bool = True,
    needs_sinks: bool = False,
) -> tuple[list[Series], list[int]]:
    """The series and the lengths. What does not fit the model is refused, or among others left out."""
    evaluates, model = isinstance(options, EvaluateOptions), as_trained(model, options)
    lengths = plan_lengths(options.lengths or (LENGTHS if evaluates else PROBED_LENGTHS), model.context)
    if isinstance(options, EvaluateOptions) and (options.stride or 0) > lengths[0]:
        raise UserError(
            f"--stride {options.stride} would skip tokens at length {lengths[0]}. Lower it to that."
        )
    names = list(options.scalings)
    is_plain = model.takes_scalings and model.rope_scaling == "none"
    if not names and evaluates and is_plain and not among_others:
        names = _usual_scalings(is_ours, needs_sinks)
    if among_others and not model.takes_scalings:
        names = [name for name in names if not model.resolved(name).needs_rope]
    series = []
    for asked in names or [model.rope_scaling]:
        scaling = model.resolved(asked)
        for factor in options.factor if options.factor and scaling.uses_factor else [None]:
            model.scaled(scaling, factor)
            series.append(Series(scaling, factor, is_auto=asked == AUTO))
    if options.factor and not among_others and all(line.fixed_factor is None for line in series):
        raise UserError("--factor needs a RoPE model and a scaling that takes one, as in --scalings yarn.")
    return list(dict.fromkeys(series)), lengths


def _usual_scalings(is_ours: bool, needs_sinks: bool) -> list[str]:
    if not is_ours:  # transformers has only the scalings that change frequencies
        return ["none", "linear", "ntk", "yarn"]
    return ["none", "linear", "ntk", str(window_baseline(needs_sinks)), "yarn", AUTO]


def default_stride(trained: int, longest: int) -> int:
    """For same-targets. No shorter length has a say, so adding one leaves the targets as they are."""
    return math.ceil(min(trained, longest) / 2)


def plan_lengths(lengths: Sequence[str | int], trained: int) -> list[int]:
    planned = set()
    for text in map(str, lengths):
        match = re.fullmatch(r"(\d{1,12})|(\d{0,12}\.?\d{1,20})[x×]", text.strip().lower())
        tokens = 0 if not match else int(match[1]) if match[1] else round(float(match[2]) * trained)
        if tokens < 1:
            raise UserError(
                f"{text[:40]!r} is not a length. Give tokens or multiples, with no commas in a number: "
                "--lengths 1000 4x"
            )
        planned.add(tokens)
    return sorted(planned)


class Windowing:
    """The windows of one store under one protocol, at any of the planned lengths and at 1×."""

    def __init__(
        self, store: TokenStore, lengths: list[int], trained: int, options: EvaluateOptions, shortest_1x: int
    ) -> None:
        """Models that are compared share their targets by sharing `shortest_1x`, which sets the stride."""
        protocol, stride, max_tokens = options.protocol, options.stride, options.max_tokens
        self.store, self.protocol, self.stride, self.max_tokens = store, protocol, stride, max_tokens
        self.has_default_stride = stride is None
        self.sizes = np.diff(store.offsets) - 1
        self.longest = max((length for length in lengths if length <= self.sizes.max()), default=0)
        if protocol == "same-targets":
            self.stride = stride or default_stride(shortest_1x, self.longest or lengths[-1])
            self.max_tokens = max_tokens or SAME_TARGETS
        self.why_no_baseline = None
        if trained > self.longest:
            self.why_no_baseline = "no length of 1× or more was measured"
        elif (self.stride or 1) > trained:
            self.why_no_baseline = "--stride is longer than 1×"
        elif protocol != "same-targets" and max_tokens and max_tokens < self.sizes.sum():
            self.why_no_baseline = f"under {protocol}, --max-tokens gives each length other targets"

    def windows(self, length: int) -> list[Window]:
        if self.protocol == "chunks":
            windows = protocols.chunks(self.store, length)
        elif self.protocol == "sliding":
            windows = protocols.sliding(self.store, length, self.stride or math.ceil(length / 2))
        else:
            windows = protocols.same_targets(self.store, length, self.longest, self.stride or 1)
        if len(windows) * min(1, (self.max_tokens or math.inf) / max(1, windows.targets)) > MOST_WINDOWS:
            raise UserError(
                f"this asks for over {MOST_WINDOWS:,} windows at one length. "
                "Score fewer targets with --max-tokens, or raise --stride."
            )
        chosen = protocols.at_most(windows, self.max_tokens)
        if self.protocol == "same-targets" and self.has_default_stride:
            # Even in a short window, every target has at least half of that length before it.
            return [part for window in chosen for part in protocols.divided(window, math.ceil(length / 2))]
        return chosen

    def why_too_short(self, length: int) -> str | None:
        if length <= self.longest:
            return None
        return f"the documents are too short: the longest has {self.sizes.max():,} tokens"

    def caveat(self, length: int) -> str:
        same_targets = self.protocol == "same-targets"
        needed = self.longest if same_targets else length
        short = int((self.sizes < needed).sum())
        if not short:
            return ""
        fate = (
            "are left out at every length" if same_targets else "are scored with the context that they have"
        )
        return f"{short:,} of {len(self.sizes):,} documents are too short for {needed:,} tokens, and {fate}"
