"""Scalings: their written form, the rule for their factor, and those that change RoPE's frequencies.

A scaling is a pure function of `RopeParameters`. Its keyword-only arguments are the options that a user may
set, in the form NAME[+logn][:OPTION=VALUE,...], as in `yarn:beta_fast=16`.
"""

import inspect
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from minigpt.positions.rope import inv_freq
from minigpt.positions.scheme import OWN_CODE, require_name
from minigpt.support.errors import UserError, spelt, unknown

AUTO, BEST_UNTUNED = "auto", "peaks"  # by the measurements in docs/results.md
Frequencies = tuple[np.ndarray, float]  # radians per token for each pair; the amplitude of q and of k
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class RopeParameters:
    dim: int  # d: how many of a head's dimensions are rotated
    theta: float  # θ: the base
    train_length: int  # L: the length that the unscaled model was trained at
    factor: float  # s
    length: int  # n: the length of the sequence at hand


@dataclass(frozen=True, eq=False)
class Method:
    function: Callable[..., Any]
    is_built_in: bool = False
    uses_factor: bool = True
    remaps: bool = False  # it leaves the frequencies alone: see remap.py

    @property
    def options(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}


SCALINGS: dict[str, Method] = {}


def built_in(name: str, **traits: bool) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SCALINGS[name] = Method(function, is_built_in=True, **traits)
        return function

    return register


def register_scaling(name: str, function: Callable[..., Any] | None = None) -> Any:
    """Make `function(r) -> (frequencies, amplitude)` a scaling. Works as a call or as a decorator."""
    require_name("scaling", name, name in (AUTO, "logn", *(n for n, m in SCALINGS.items() if m.is_built_in)))

    def register(function: Function) -> Function:
        if not callable(function):
            raise UserError(f"the scaling {name!r} must be a function that gives (frequencies, amplitude).")
        SCALINGS[name] = Method(function)
        return function

    return register if function is None else register(function)


@built_in("none", uses_factor=False)
def unscaled(r: RopeParameters) -> Frequencies:
    return inv_freq(r.dim, r.theta), 1.0


@built_in("linear")
def linear(r: RopeParameters) -> Frequencies:
    """Position interpolation (Chen et al., arXiv 2306.15595): every pair turns s times slower."""
    return inv_freq(r.dim, r.theta) / r.factor, 1.0


@built_in("ntk")
def ntk(r: RopeParameters) -> Frequencies:
    """NTK-aware: a larger base keeps the fastest pair as it is and slows the slowest by s."""
    return _with_larger_base(r, r.factor), 1.0


@built_in("dynamic")
def dynamic(r: RopeParameters) -> Frequencies:
    """NTK-aware with a base that grows with the sequence. Up to L it changes nothing.

    Its factor is a constant. At 1, the slowest pair is slowed by n/L, as in the YaRN paper.
    """
    return _with_larger_base(
        r, r.factor * max(r.length, r.train_length) / r.train_length - (r.factor - 1)
    ), 1.0


@built_in("yarn")
def yarn(
    r: RopeParameters,
    *,
    beta_fast: float = 32,
    beta_slow: float = 1,
    amplitude: float | None = None,
    truncate: bool = True,
) -> Frequencies:
    """YaRN (Peng et al., arXiv 2309.00071): `ntk_by_parts` with sharper attention."""
    frequencies, _ = ntk_by_parts(r, beta_fast=beta_fast, beta_slow=beta_slow, truncate=truncate)
    return frequencies, 0.1 * math.log(r.factor) + 1 if amplitude is None else amplitude


@built_in("ntk-by-parts")
def ntk_by_parts(
    r: RopeParameters, *, beta_fast: float = 32, beta_slow: float = 1, truncate: bool = True
) -> Frequencies:
    """Keep the pairs that turn over β_fast times within L, interpolate those under β_slow, ramp between.

    The ramp is linear in the pair's index, as in the authors' code; their paper ramps over turns.
    """

    def pair_that_turns(times: float) -> float:
        return r.dim * math.log(r.train_length / (2 * math.pi * times)) / (2 * math.log(r.theta))

    low, high = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, r.dim - 1)
    width = (high - low) or 1e-3  # equal bounds make a step
    return _interpolate(r, share=(np.arange(r.dim // 2) - low) / width), 1.0


@built_in("llama3")
def llama3(r: RopeParameters, *, low: float = 1, high: float = 4) -> Frequencies:
    """Llama 3.1: keep the pairs that turn over `high` times within L, interpolate those under `low`."""
    turns = r.train_length * inv_freq(r.dim, r.theta) / (2 * math.pi)
    return _interpolate(r, share=(high - turns) / (high - low)), 1.0


@built_in("longrope")
def longrope(
    r: RopeParameters,
    *,
    long: tuple[float, ...],
    short: tuple[float, ...] | None = None,
    amplitude: float | None = None,
) -> Frequencies:
    """LongRoPE (Ding et al., arXiv 2402.13753): a given divisor for each pair, `short` ones up to L."""
    divisors = long if r.length > r.train_length else short or 1.0
    if amplitude is None:
        amplitude = math.sqrt(1 + math.log(r.factor) / math.log(r.train_length))
    return inv_freq(r.dim, r.theta) / np.asarray(divisors), amplitude


def _with_larger_base(r: RopeParameters, slowdown: float) -> np.ndarray:
    if r.dim == 2:  # the one pair turns at θ⁰, whatever the base
        return inv_freq(r.dim, r.theta)
    return inv_freq(r.dim, r.theta * slowdown ** (r.dim / (r.dim - 2)))


def _interpolate(r: RopeParameters, share: np.ndarray) -> np.ndarray:
    """ω where the share is 0, and ω/s where it is 1."""
    share = share.clip(0, 1)
    return inv_freq(r.dim, r.theta) * (1 - share + share / r.factor)


@dataclass(frozen=True)
class Scaling:
    """A method with its options."""

    name: str = "none"
    logn: bool = False
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    @staticmethod
    def name_in(text: str) -> str:
        name = text.replace("+logn", "").partition(":")[0]
        return "none" if name == "logn" else name

    @classmethod
    def parse(cls, text: str) -> "Scaling":
        name, (head, _, listed) = cls.name_in(text), text.replace("+logn", "").partition(":")
        if name == AUTO:
            raise UserError(f"{AUTO} takes no +logn and no options. Give them to {BEST_UNTUNED}.")
        if name not in SCALINGS:
            raise UserError(f"{unknown('scaling', name, [*SCALINGS, 'logn', AUTO])} {OWN_CODE}")
        method, options = SCALINGS[name], {}
        for item in filter(None, listed.split(",")):
            key, _, value = item.partition("=")
            if key not in method.options:
                takes = ", ".join(method.options) or "no options"
                raise UserError(f"scaling {name} has no option {key!r}. It takes: {takes}.")
            options[key] = _parse_option(method.options[key], value, positive=method.is_built_in)
        return cls(name, "+logn" in text or head == "logn", dict(sorted(options.items())))

    def __str__(self) -> str:
        listed = ",".join(f"{key}={_format_option(value)}" for key, value in self.options.items())
        name = f"{self.name}+logn".removeprefix("none+") if self.logn else self.name
        return f"{name}:{listed}" if listed else name

    @property
    def method(self) -> Method:
        return SCALINGS[self.name]

    @property
    def uses_factor(self) -> bool:
        return self.method.uses_factor and not (self.name == "self-extend" and "group" in self.options)

    @property
    def needs_rope(self) -> bool:
        return self.logn or self.name not in ("none", "window")

    def frequencies(self, r: RopeParameters) -> Frequencies:
        if self.method.remaps:
            return unscaled(r)
        returned = self.method.function(r, **self.options)
        with suppress(TypeError, ValueError):
            frequencies, amplitude = returned
            frequencies, amplitude = np.array([float(f) for f in frequencies]), float(amplitude)
            if len(frequencies) == r.dim // 2 and np.isfinite([*frequencies, amplitude]).all():
                return frequencies, amplitude
        raise UserError(
            f"the scaling {self.name} must give (frequencies, amplitude): {r.dim // 2} finite numbers, one "
            f"for each pair, and one more. It gave {' '.join(repr(returned).split())[:200]}."
        )

    def check(self, r: RopeParameters) -> None:
        """Refuse options that do not fit each other or the model."""
        values = {name: p.default for name, p in self.method.options.items()} | self.options
        if not self.method.is_built_in:
            if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
                raise UserError(
                    f"the scaling {self.name} needs an option. Write {self.name}:{missing[0]}=..."
                )
            self.frequencies(r)
            return
        if self.name == "longrope":
            given = [self.options.get("long", ()), self.options.get("short", (1,) * (r.dim // 2))]
            if any(len(divisors) != r.dim // 2 for divisors in given):
                raise UserError(
                    f"longrope needs {r.dim // 2} divisors, one for each rotated pair, fastest first. "
                    "Write longrope:long=1/1.5/2/... and, if you wish, ,short=1/1/1/..."
                )
        for key in ("window", "offset"):
            if (values.get(key) or 0) >= r.train_length:
                raise UserError(
                    f"the {key} of {self.name} must be below the training length, {r.train_length}."
                )
        if self.name == "llama3" and values["low"] >= values["high"]:
            raise UserError("llama3 needs low < high.")
        if values.get("beta_slow", 0) > values.get("beta_fast", 0):
            raise UserError(f"{self.name} needs beta_slow ≤ beta_fast.")


@dataclass(frozen=True)
class RopeSettings:
    dim: int  # how many of a head's dimensions are rotated
    theta: float
    adjacent: bool
    values: bool  # v is rotated too
    scaling: Scaling
    fixed_factor: float | None
    train_length: int  # before any extension
    context: int  # the length of the last training

    def factor_for(self, scaling: Scaling, length: int) -> float | None:
        """The factor with which `scaling` extends this model to `length`, unless the user gives one."""
        if not scaling.uses_factor:
            return None
        own = self.fixed_factor if scaling.name == self.scaling.name else None
        if scaling.name == "dynamic":  # it follows the length by itself
            return own or 1.0
        if own:  # up to its own length, this is the model as it was tuned
            return own * max(1, length / self.context)
        return max(1.0, self.fixed_factor or self.context / self.train_length, length / self.train_length)

    def parameters(self, length: int) -> RopeParameters:
        factor = self.fixed_factor or self.factor_for(self.scaling, length) or 1.0
        return RopeParameters(self.dim, self.theta, self.train_length, factor, length)

    @property
    def factor_follows_length(self) -> bool:
        return self.scaling.uses_factor and not self.fixed_factor and self.scaling.name != "dynamic"


def as_registered(text: str) -> str:
    """A scaling that a user typed, with its name in the right letter case."""
    head, colon, options = re.sub(r"(?i)\+logn", "+logn", text).partition(":")
    name, plus, logn = head.partition("+")
    return spelt(name, [*SCALINGS, "logn", AUTO]) + plus + logn + colon + options


def _parse_option(option: inspect.Parameter, text: str, positive: bool) -> Any:
    """By the option's annotation, or else by its default."""
    kind = type(option.default).__name__ if option.annotation is option.empty else str(option.annotation)

    def number(text: str) -> float:
        whole = "int" in kind and "float" not in kind
        with suppress(ValueError):
            value = int(text) if whole and text.lstrip("-").isdigit() else float(text)
            # `power=1` with no annotation may well be meant as a float.
            of_its_kind = isinstance(value, int) or not whole or option.annotation is option.empty
            if of_its_kind and abs(value) < 1e18 and (not positive or value > 0 or value == option.default):
                return value
        what = f"{'positive ' * positive}{'whole ' * whole}number"
        raise UserError(f"{option.name} must be a {what}, not {text!r}.")

    if "bool" in kind:
        if text.lower() not in ("true", "false"):
            raise UserError(f"{option.name} must be true or false, not {text!r}.")
        return text.lower() == "true"
    if "tuple" in kind or "list" in kind:
        return tuple(map(number, text.split("/")))
    return text if "str" in kind or "Literal" in kind else number(text)


def _format_option(value: Any) -> str:
    if isinstance(value, tuple):
        return "/".join(map(_format_option, value))
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")
