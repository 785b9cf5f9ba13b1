"""Each command's options, declared once: as its flags, its function's keywords, and a sweep file's keys."""

import functools
import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar, get_args, get_origin

from minigpt.settings import SourceSettings, flag, part, require, require_at_least, require_positive
from minigpt.support.errors import UserError, choice, spelt

Result = TypeVar("Result")
Protocol = Literal["same-targets", "chunks", "sliding"]
Precision = Literal["fp32", "bf16"]
Switch = Literal["auto", "on", "off"]
Executor = Literal["local", "slurm"]
DEFAULT_PROBES = ("order", "pairs", "position", "bands", "attention", "recall", "passkey")
PROBES = (*DEFAULT_PROBES, "decoding")  # a timing, so it runs only when it is named


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        """From Python, a path may stand for its name, and one value or None for a list."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default == ():
                is_one = isinstance(value, str | int | float | os.PathLike | dict)
                value = () if value is None else (value,) if is_one else tuple(value)
            elif get_origin(field.type) is Literal:
                value = choice(field.name.replace("_", " "), value, get_args(field.type))
            if field.name == "text" and not all(isinstance(text, str) and text for text in value):
                raise UserError("each --text must be a string, and none empty.")
            object.__setattr__(
                self, field.name, os.fspath(value) if isinstance(value, os.PathLike) else value
            )
        if hasattr(self, "scalings"):
            object.__setattr__(self, "scalings", tuple(spelt(name, ["auto"]) for name in self.scalings))


@dataclass(frozen=True, kw_only=True)
class MeasureOptions(SourceSettings, Options):
    lengths: tuple[str, ...] = ()
    """In tokens, as in 1000, or in multiples of the training length, as in 4x. By default, 1x and its
    doublings: up to 16x in evaluate, and 4x in probe. Shorter ones if the text or the memory ends first."""
    scalings: tuple[str, ...] = ()
    """Any of none, linear, ntk, dynamic, yarn, ntk-by-parts, llama3, longrope, window, rerope, self-extend,
    tempered and peaks, each with or without +logn; auto, the best that we have measured; or one from
    --scheme-file. By default the model's own, but evaluate gives one RoPE model none, linear, ntk, window,
    yarn and auto."""
    factor: tuple[float, ...] = ()
    """Fix the factor, at one value or several. By default, length / training length; 1 for dynamic."""
    data: str | None = None
    """Measure on this source. By default, the run's validation split."""
    text: tuple[str, ...] = ()
    """Measure on these strings, each a document, in place of --data."""
    start_token: Switch = "auto"
    """Begin every window with the start token. auto does for a pretrained model whose tokenizer adds one."""
    train_length: int | None = None
    """What 1× is, where a checkpoint misstates the length that it was trained at."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "fp32"
    """bf16 is quicker for a pretrained model on hardware that has it, and moves the results a little."""
    out: str | None = None
    """Where the files go. By default, a folder under the run's."""
    dry_run: bool = False
    """List the parts of the work and estimate their time. Nothing is measured."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_data_mb")
        require_at_least(self, 2, "train_length")
        if self.text and self.data is not None:
            raise UserError("--text and --data each say what to measure on. Keep one.")
        if self.data is None and replace(self.reading, drop_unknown=False) != SourceSettings():
            raise UserError("--text-column, --encoding and --max-data-mb describe --data. Give it too.")

    @property
    def reading(self) -> SourceSettings:
        return SourceSettings(**part(self, SourceSettings))


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(MeasureOptions):
    protocol: Protocol = "same-targets"
    """same-targets scores the very same tokens at every length."""
    stride: int | None = None
    """Targets scored in each window. By default, half of 1× (same-targets) or of the length (sliding)."""
    max_tokens: int | None = None
    """The most targets to score in each cell. By default, 8,192 for same-targets, and otherwise all."""
    batch_size: int | None = None
    """Windows in each pass. By default, up to 4,096 tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "stride", "max_tokens", "batch_size")
        if self.stride and self.protocol == "chunks":
            raise UserError("chunks do not overlap, so they take no --stride. Use --protocol sliding.")


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(MeasureOptions):
    probes: tuple[str, ...] = ()
    """By default order, pairs, position, bands, attention, recall and passkey. Also decoding, a timing."""
    pairs: str | None = None
    """Your own sentences for pairs: a table with the columns good and bad. From Python, also a list."""
    distances: tuple[str, ...] = ()
    """Where recall plants its passages, written as lengths are. By default, 7/8 of 1× and its doublings."""
    samples: int | None = None
    """Windows in each cell. By default 32, or 4 for a model of over 10 million parameters."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "samples")
        object.__setattr__(self, "probes", tuple(choice("probe", name, PROBES) for name in self.probes))
        for name, option in (("pairs", "pairs"), ("recall", "distances")):
            if getattr(self, option) and name not in (self.probes or DEFAULT_PROBES):
                raise UserError(f"{flag(option)} is for the {name} probe. Add it to --probes.")

    @property
    def reading(self) -> SourceSettings:
        for_pairs_alone = self.pairs and self.data is None
        return replace(super().reading, encoding=None if for_pairs_alone else self.encoding)


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    text: tuple[str, ...] = ()
    """The texts to look at, side by side. By default, "the dog bit the man" and "the man bit the dog"."""
    scalings: tuple[str, ...] = ()
    """Those to choose from on the page. By default the model's own, and for plain RoPE yarn and auto too."""
    factor: float | None = None
    """Fix the factor. By default, each text's length / the training length, and at least 1."""
    length: str | None = None
    """Also show a held-out passage of this length, such as 4x. By default 2x for a small run; 0 for none."""
    train_length: int | None = None
    """What 1× is, where a checkpoint misstates the length that it was trained at."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    out: str | None = None
    """The folder for inspect.html. By default, one under the run's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 2, "train_length")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    max_new_tokens: int | None = None
    """By default 200, or what fits in a learned table."""
    temperature: float = 0.8
    """0 always picks the likeliest token."""
    top_k: int | None = None
    """Sample from the k likeliest tokens."""
    top_p: float | None = None
    """Sample from the fewest tokens whose probabilities add up to p."""
    seed: int = 0
    """The same seed gives the same text."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "max_new_tokens")
        require_at_least(self, 1, "top_k")
        require(self, 0 <= self.temperature < math.inf, "temperature", "at least 0")
        require(self, self.top_p is None or 0 < self.top_p <= 1, "top_p", "above 0 and at most 1")
        require(self, 0 <= self.seed < 2**63, "seed", "at least 0 and below 2^63")


@dataclass(frozen=True, kw_only=True)
class OwnCode(Options):
    scheme_file: str | None = None
    """A Python file that registers schemes or scalings of your own. It is run, so name only one you trust."""


@dataclass(frozen=True, kw_only=True)
class SweepOptions(OwnCode):
    config: str | None = None
    """The preset or config file of every run."""
    grid: tuple[str, ...] = ()
    """The settings to vary, each as KEY=A,B. One value fixes a setting."""
    seeds: tuple[int, ...] = ()
    """By default 0 alone, which gives no intervals."""
    baseline: tuple[str, ...] = ()
    """What the other runs are compared with, as KEY=VALUE. By default, the run nearest to the defaults."""
    models: tuple[str, ...] = ()
    """Existing models to measure too: run folders, or hf: and a hub id or a folder."""
    out: str | None = None
    """The sweep's folder. By default, runs/ and the sweep's name."""
    jobs: int | None = None
    """How many jobs run at once on this machine. By default, one for each GPU, or else for each core."""
    executor: Executor = "local"
    """slurm sends the jobs to a cluster, and waits for them."""
    dry_run: bool = False
    """List the runs and estimate the time. Nothing is trained or written."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto and cuda take the GPUs in turn."""
    wandb: bool = False
    """Log the runs to Weights & Biases, as one group."""
    wandb_project: str | None = None
    """The wandb project. By default, minigpt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "jobs")


def takes(options: type) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Callers give these options as keywords, and the function gets them as one argument, `options`."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        own, keywords = inspect.signature(function), inspect.signature(options).parameters

        @functools.wraps(function)
        def call(*arguments: Any, **given: Any) -> Result:
            chosen = options(**{name: given.pop(name) for name in keywords if name in given})
            return function(*arguments, **given, options=chosen)

        shown = [p for p in own.parameters.values() if p.name != "options"]
        shown += [p.replace(kind=p.KEYWORD_ONLY) for p in keywords.values()]
        call.__signature__ = own.replace(parameters=shown)  # type: ignore[attr-defined]
        return call

    return decorate
