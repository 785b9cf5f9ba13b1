"""Typed, frozen settings. Each field is a flag of `train` and a key of a config file.

`positions` is imported where it is used, so that `--help` does not wait for torch.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from minigpt.support.errors import UserError

if TYPE_CHECKING:
    from minigpt.positions.layout import Layout
    from minigpt.positions.scalings import Scaling

# The most that a setting or an option may be. docs/reference.md lists them.
LIMITS = {"steps": 10**9 - 1, "samples": 100_000, "max_new_tokens": 10**6, "jobs": 1024}
LARGEST = 10**12  # for the others
TOKENS_AT_ONCE = 2**26  # in one batch, one task's examples, or one probe's windows


@dataclass(frozen=True)
class SourceSettings:
    """How to read text."""

    text_column: str | None = None
    """The column or JSON key that holds the text. Found by itself where it is plain."""
    encoding: str | None = None
    """The encoding of files that are neither UTF-8 nor marked, such as cp1252 or shift_jis."""
    max_data_mb: float | None = None
    """Read at most this many megabytes of text from a source. Hub sources stop at 1,000 without it."""
    drop_unknown: bool = False
    """Leave out the characters that a given tokenizer cannot represent, with a warning."""


@dataclass(frozen=True)
class DataSettings(SourceSettings):
    """What to train on."""

    data: str = "sotu"
    """A named corpus, a file, a folder, a glob, hf:ID[:CONFIG][:SPLIT], or task: and one of roles, copy,
    reverse and lookup. A task has its own tokenizer, and smaller defaults."""
    val_data: str | None = None
    """Validate on this source. Without it, a part of --data is held out."""
    split: Literal["content", "position"] = "content"
    """How your own text is split. content keeps copies and near copies out of validation. position holds out
    every twelfth document, whatever it says, as in the named corpora."""
    tuning: bool = False
    """Validate on a slice of the training split, and leave the validation split unseen."""
    tokenizer: str = "bpe"
    """bpe, byte, char, a tokenizer.json or a hub id."""
    vocab_size: int = 4096
    """The size of a bpe vocabulary. A small text of your own gets a smaller default."""


@dataclass(frozen=True)
class ModelSettings:
    """The model."""

    pos: str = "rope"
    """The positional scheme: none, sinusoidal, learned, rope, alibi, t5, fox, or one from --scheme-file."""
    layers: int = 3
    """The number of blocks."""
    heads: int = 4
    """The number of attention heads."""
    dim: int = 96
    """The width of the model."""
    context: int = 256
    """The training length, in tokens."""
    kv_heads: int | None = None
    """Fewer key and value heads than --heads gives grouped-query attention."""
    head_dim: int | None = None
    """The size of a head. By default, dim / heads."""
    mlp_dim: int | None = None
    """The width of the SwiGLU layer. By default, 8/3 of dim, rounded up to a multiple of 32."""
    qk_norm: bool = True
    """Normalise q and k, with a learned gain."""
    qkv_bias: bool = False
    """Add a bias to q, k and v, as Qwen2 does."""
    tie_embeddings: bool = False
    """Use the token table as the output layer too."""
    embedding_norm: bool = True
    """Hold token vectors at a root mean square of 1, the size of position vectors."""
    token_scale: float = 1.0
    """Multiply token vectors by this before positions are added."""
    pos_scale: float = 1.0
    """Multiply position vectors, or ALiBi's slopes and FoX's first ones, by this."""
    norm_eps: float = 1e-6
    """The epsilon of every RMSNorm."""
    dropout: float = 0.0
    """Dropout on the output of each attention and SwiGLU layer."""
    window: int | None = None
    """Layers attend to this many last tokens, the token itself included."""
    global_every: int | None = None
    """Every K-th layer has no window."""
    nope_every: int | None = None
    """Every K-th layer has no rotation."""
    rope_theta: float = 10_000.0
    """RoPE's base."""
    rope_pairing: Literal["halves", "adjacent"] = "halves"
    """Pair dimension i with i + d/2 (Llama), or 2i with 2i + 1 (RoFormer)."""
    rope_fraction: float = 1.0
    """The share of each head that is rotated."""
    rope_values: bool = False
    """Rotate v as well as q and k, which RoPE does not do."""
    rope_scaling: str = "none"
    """Train under this scaling, such as linear or yarn."""
    rope_factor: float | None = None
    """The scaling's factor. By default, the sequence's length / the original context; 1 for dynamic."""
    rope_original_context: int | None = None
    """The length that a scaling extends from. By default, that of --init-from, or else context."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def mlp_size(self) -> int:
        return self.mlp_dim or 32 * math.ceil(self.dim / 12)

    @property
    def original_context(self) -> int:
        return self.rope_original_context or self.context

    def trunk_parameters(self, vocab_size: int) -> int:
        norms = 2 * self.dim + (2 * self.head_size if self.qk_norm else 0)
        norms += (self.heads + 2 * self.key_heads) * self.head_size if self.qkv_bias else 0
        block = self.dim * (2 * (self.heads + self.key_heads) * self.head_size + 3 * self.mlp_size) + norms
        return self.layers * block + self.dim + vocab_size * self.dim * (1 if self.tie_embeddings else 2)

    @cached_property
    def layout(self) -> "Layout":
        from minigpt.positions.layout import Layout, RopeSettings

        rope = RopeSettings(
            dim=2 * round(self.rope_fraction * self.head_size / 2),
            theta=self.rope_theta,
            adjacent=self.rope_pairing == "adjacent",
            values=self.rope_values,
            scaling=self.resolved(self.rope_scaling),
            fixed_factor=self.rope_factor,
            train_length=self.original_context,
            context=self.context,
        )
        rest = self.window, self.global_every, self.nope_every, self.pos_scale
        return Layout(
            self.dim, self.heads, self.head_size, self.context, rope, self.layers, self.key_heads, *rest
        )

    @property
    def takes_scalings(self) -> bool:
        from minigpt.positions.registry import takes_scalings

        return takes_scalings(self.pos)

    @property
    def is_unscaled(self) -> bool:
        """Whether the model has no scaling at 1×."""
        return self.rope_scaling in ("none", "auto")

    def resolved(self, scaling: "str | Scaling", length: float = math.inf) -> "Scaling":
        """What a name means at this length. `auto` extends plain RoPE past 1×, and changes nothing else."""
        from minigpt.positions.scalings import AUTO, BEST_UNTUNED, Scaling, as_registered

        if not isinstance(scaling, str):
            return scaling
        name = as_registered(scaling)
        if name != AUTO:
            return Scaling.parse(name)
        if not self.is_unscaled:
            return Scaling.parse(self.rope_scaling)
        if self.takes_scalings and length > max(self.context, self.original_context):
            return Scaling(BEST_UNTUNED)
        return Scaling()

    def at(self, length: int) -> Self:
        """These settings for a sequence of this length, with `auto` replaced by what it means there."""
        if self.rope_scaling != "auto":
            return self
        return self.scaled(self.resolved("auto", length), None)

    def scaled(self, scaling: "str | Scaling | None", factor: float | None) -> Self:
        """The same model under another scaling or factor. None keeps what it has."""
        if factor is not None and not 1 <= factor <= 1e9:
            raise UserError(f"--factor must be at least 1 and at most 10⁹, not {shown(factor)}.")
        if scaling is None:
            scaling = self.rope_scaling
        own, new = self.layout.rope.scaling, self.resolved(scaling)
        if str(scaling).lower() == "auto" and not new.uses_factor:
            if factor is not None:
                raise UserError(f"auto is {new} here, which takes no factor. Leave out --factor.")
            if new != self.resolved("auto", self.context):  # each sequence's length decides, in `at`
                return replace(self, rope_scaling="auto", rope_factor=None)
        # Another scaling's factor says nothing about that of `dynamic`.
        if factor is None and new.uses_factor and (new.name != "dynamic" or own.name == "dynamic"):
            factor = self.rope_factor
        return replace(self, rope_scaling=str(new), rope_factor=factor)

    def __post_init__(self) -> None:
        require_at_least(self, 1, "layers", "heads", "dim", "kv_heads", "head_dim", "mlp_dim", "rope_factor")
        require_at_least(self, 1, "window", "global_every", "nope_every")
        if self.global_every and not self.window:
            raise UserError("--global-every says which layers have no window. Give --window too.")
        require_at_least(self, 2, "context", "rope_original_context")
        require(self, 0 <= self.dropout < 1, "dropout", "at least 0 and below 1")
        require(self, 0 < self.rope_fraction <= 1, "rope_fraction", "above 0 and at most 1")
        require(self, 1 < self.rope_theta < math.inf, "rope_theta", "above 1")
        require(self, (self.rope_factor or 1) <= 1e9, "rope_factor", "at most 10⁹")
        require_positive(self, "token_scale", "pos_scale", "norm_eps")
        if self.head_dim is None and self.dim % self.heads:
            fitting = 2 * self.heads * math.ceil(self.dim / (2 * self.heads))
            raise UserError(
                f"--dim {self.dim} is not divisible by --heads {self.heads}. "
                f"Use --dim {fitting}, or another number of heads."
            )
        require(self, self.heads % self.key_heads == 0, "kv_heads", f"a divisor of --heads {self.heads}")
        self._check_rope()

    def _check_rope(self) -> None:
        from minigpt.positions.scalings import SCALINGS, Scaling

        if Scaling.name_in(self.rope_scaling) not in SCALINGS:
            return  # a user's own. A report needs no code, and building the model asks for it
        rope = self.layout.rope
        if not self.takes_scalings:
            extends = self.context > self.original_context and rope.scaling.name == "none"
            if rope.scaling.needs_rope or (self.rope_factor or 1) > 1 or extends:
                raise UserError(
                    f"a scaling or factor needs RoPE, and this model's positions are {self.pos!r}. "
                    "Leave the scaling out, or train with --pos rope."
                )
            return
        if self.head_size % 2:
            raise UserError(
                f"RoPE rotates pairs, so the head size must be even, and it is {self.head_size}. "
                f"Use --dim {self.heads * (self.head_size + 1)}, or change --heads or --head-dim."
            )
        require(self, rope.dim > 0, "rope_fraction", f"at least {2 / self.head_size:g}, for one pair")
        if rope.scaling.name == "none" and self.rope_factor not in (None, 1):
            raise UserError("a factor does nothing without a scaling. Name one too, such as yarn.")
        rope.scaling.check(rope.parameters(self.context))


@dataclass(frozen=True)
class RecipeSettings:
    """How to train."""

    steps: int = 2200
    """The number of optimiser steps. A small text of your own gets a smaller default."""
    batch_size: int = 4
    """Sequences in each optimiser step, over all processes."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """muon uses Muon for the blocks' matrices and AdamW for the rest. adamw uses it for everything."""
    lr: float = 0.012
    """The peak learning rate."""
    pos_lr: float = 1.0
    """The rate of the scheme's own parameters, as a multiple of --lr."""
    warmup: float = 0.02
    """The share of the steps over which the learning rate rises from zero."""
    decay: float = 0.7
    """The share of the steps, at the end, over which it falls to zero."""
    weight_decay: float = 0.1
    """Decoupled weight decay on the blocks' matrices."""
    clip: float = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    copy_drill: int = 0
    """Spend this many of the steps, at the start, on a drill that teaches copying from the context."""
    repeats: float = 0.0
    """The share of training sequences in which spans are repeated, so that copying pays."""
    final_repeats: float | None = None
    """That share at the last step. It moves there evenly from --repeats, where by default it stays."""
    near_repeats: bool = False
    """Draw the distance of a repeat evenly on a logarithmic scale, so that more of them are near."""
    induction_steps: int = 0
    """In this many steps at the start, a second loss teaches one head to copy from the context."""
    induction_weight: float = 0.3
    """The weight of that loss."""
    seed: int = 0
    """Fixes the initial weights, the batches and dropout."""
    init_from: str | None = None
    """Fine-tune this model: a run folder, or hf: and a hub id or a folder."""


@dataclass(frozen=True)
class SessionSettings:
    """Where and how a run is carried out. These may change when it is resumed."""

    out: str | None = None
    """The run folder. By default, a new one under runs/."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """auto is bf16 on a CUDA device or a CPU that has units for it, unless the model is tiny on a CPU."""
    compile: Literal["auto", "on", "off"] = "auto"
    """torch.compile. auto uses it on CUDA alone."""
    micro_batch_size: int | None = None
    """Accumulate the gradient over passes of this many sequences. By default, up to 8,192 tokens a pass."""
    save_every: int = 250
    """Steps between checkpoints. 0 saves only at the end."""
    eval_every: int = 250
    """Steps between validations on a sample. 0 validates only at the end."""
    wandb: bool = False
    """Log the metrics to Weights & Biases."""
    wandb_project: str = "minigpt"
    """The wandb project."""
    wandb_group: str | None = None
    """The wandb group."""


@dataclass(frozen=True)
class Settings(SessionSettings, RecipeSettings, DataSettings, ModelSettings):
    """Everything that a run is told."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "steps", "batch_size", "micro_batch_size", "vocab_size")
        require_at_least(self, 0, "weight_decay", "clip", "save_every", "eval_every")
        require_at_least(self, 0, "induction_steps", "induction_weight", "pos_lr")
        require_positive(self, "lr", "max_data_mb")
        require_few_tokens(self.batch_size, self.context, "--batch-size", "--context")
        require(self, 0 <= self.seed < 2**63, "seed", "at least 0 and below 2^63")
        require(self, 0 <= self.warmup <= 1, "warmup", "a share of the steps, from 0 to 1")
        require(self, 0 <= self.decay <= 1, "decay", "a share of the steps, from 0 to 1")
        require(
            self, 0 <= self.copy_drill < self.steps, "copy_drill", f"from 0 to below --steps {self.steps}"
        )
        for name in ("repeats", "final_repeats"):
            require(self, 0 <= (getattr(self, name) or 0) <= 1, name, "a share of the sequences, from 0 to 1")
        if self.copy_drill or self.repeats or self.final_repeats:
            require(self, self.context >= 32, "context", "at least 32 with --copy-drill or --repeats")
            require(self, not self.data.startswith("task:"), "data", "text with --copy-drill or --repeats")


SESSION = {field.name for field in fields(SessionSettings)}
EXECUTION = SESSION - {"precision"}  # the settings that change nothing in what a run learns


def default_settings() -> dict[str, Any]:
    """Return the default of each setting that bears on what a run learns."""
    return {field.name: field.default for field in fields(Settings) if field.name not in EXECUTION}


def part(settings: Any, group: type) -> dict[str, Any]:
    """The fields of one group of settings."""
    return {field.name: getattr(settings, field.name) for field in fields(group)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(settings: object, holds: bool, name: str, what: str) -> None:
    if not holds:
        raise UserError(f"{flag(name)} must be {what}, not {shown(getattr(settings, name))}.")


def shown(value: object) -> str:
    """Python refuses to write out a very long integer."""
    return "a number of over 30 digits" if isinstance(value, int) and abs(value) > 1e30 else str(value)


def require_few_tokens(count: int, length: int, *flags: str) -> None:
    if count * length > TOKENS_AT_ONCE:
        raise UserError(
            f"{count:,} sequences of {length:,} tokens are past the limit of {TOKENS_AT_ONCE:,} tokens at "
            f"once. Lower {' or '.join(flags)}."
        )


def require_at_least(settings: object, least: int, *names: str) -> None:
    for name in names:
        value, most = getattr(settings, name), LIMITS.get(name, LARGEST)
        require(settings, value is None or least <= value, name, f"at least {least}")
        require(settings, value is None or value <= most, name, f"at most {most:,}")


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(settings, value is None or 0 < value <= 1e36, name, "above 0, and fit in 32 bits")
