"""RoPE and its scaling, from the terms of transformers to ours and back."""

import math
from typing import Any

import numpy as np

from minigpt.config import ModelSettings
from minigpt.errors import UserError
from minigpt.hf.schema import RopeConfig, RopeParameters, validated
from minigpt.positions.scalings import Scaling

# For each rope_type, our name for each of its options.
OPTIONS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {},
    "proportional": {},
    "dynamic": {},
    "yarn": {
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "truncate": "truncate",
        "attention_factor": "amplitude",
    },
    "llama3": {"low_freq_factor": "low", "high_freq_factor": "high"},
    "longrope": {"long_factor": "long", "short_factor": "short", "attention_factor": "amplitude"},
}
REQUIRED = {
    "linear": ["factor"],
    "dynamic": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "longrope": ["long_factor", "short_factor"],
}
HAVE_ORIGINAL_LENGTH = ("yarn", "llama3", "longrope")


def read_rope(config: RopeConfig, head_dim: int) -> dict[str, Any]:
    """The `rope_` fields of `ModelSettings`."""
    p = _gather(config)
    if p.rope_type == "default":
        return {"rope_theta": p.rope_theta}
    if p.rope_type == "proportional":
        return _read_proportional(p, head_dim)

    options = {ours: getattr(p, theirs) for theirs, ours in OPTIONS[p.rope_type].items()}
    original = None
    if p.rope_type in HAVE_ORIGINAL_LENGTH:
        original = p.original_max_position_embeddings or config.max_position_embeddings
    factor = p.factor or config.max_position_embeddings / (original or config.max_position_embeddings)
    if p.rope_type == "yarn" and p.attention_factor is None and p.mscale and p.mscale_all_dim:
        growth = 0.1 * math.log(factor)  # DeepSeek gives the amplitude as a ratio of two of YaRN's
        options["amplitude"] = (1 + p.mscale * growth) / (1 + p.mscale_all_dim * growth)
    return {
        "rope_theta": p.rope_theta,
        "rope_scaling": str(Scaling(p.rope_type, options=dict(sorted(_stated(options).items())))),
        "rope_factor": factor,
        "rope_original_context": original,
    }


def write_rope(s: ModelSettings) -> dict[str, Any]:
    """The RoPE keys of config.json, in the older spelling: transformers 4 would ignore the newer."""
    rope = s.layout.rope
    if rope.values:
        raise UserError(
            "transformers' models do not rotate v. Share the run folder, or train without --rope-values."
        )
    factor = rope.parameters(s.context).factor
    rope_type, theta, options = rope.scaling.name, rope.theta, rope.scaling.options
    if rope_type == "none" or (rope_type in ("ntk", "dynamic") and rope.dim == 2):  # one pair has no base
        rope_type = "default"
    elif rope_type == "ntk":
        rope_type, theta = "default", theta * factor ** (rope.dim / (rope.dim - 2))
    elif rope_type == "ntk-by-parts":
        rope_type, options = "yarn", options | {"amplitude": 1.0}
    elif rope_type == "llama3":  # transformers has no defaults for this one or the next
        options = {"low": 1.0, "high": 4.0} | options
    elif rope_type == "longrope":
        options = {"short": (1.0,) * (rope.dim // 2)} | options
    if not rope.scaling.method.is_built_in:
        raise UserError(
            f"an export cannot hold {rope.scaling}, a scaling of your own. Share the run folder and "
            "its --scheme-file, or choose another --scaling."
        )
    if rope_type not in OPTIONS or rope.scaling.logn:
        raise UserError(
            f"an export cannot hold the scaling {rope.scaling}, which changes more than RoPE's "
            "frequencies. Choose another --scaling, such as yarn or none."
        )

    scaling = {"rope_type": rope_type} | _stated({k: options.get(v) for k, v in OPTIONS[rope_type].items()})
    if rope_type != "default":
        scaling["factor"] = float(factor)
    if rope_type in HAVE_ORIGINAL_LENGTH:
        scaling["original_max_position_embeddings"] = rope.train_length
    if rope.dim < s.head_size:
        theta, scaling = _as_proportional(s, theta, scaling)
    extended = max(s.context, round(factor * rope.train_length))
    return {
        # `dynamic` takes this for the training length. To the others it is only a stated limit.
        "max_position_embeddings": rope.train_length if rope_type == "dynamic" else extended,
        "rope_theta": float(theta),
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
    }


def _gather(config: RopeConfig) -> RopeParameters:
    """Merge the old and new spellings. Where both are given, the one that transformers obeys wins."""
    given = _stated(config.rope_scaling or config.rope_parameters or {})
    fallbacks = {
        "rope_type": given.pop("type", "default"),
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor,
    }
    overrides = {"original_max_position_embeddings": config.original_max_position_embeddings}
    merged = _stated(fallbacks) | given | _stated(overrides)
    rope_type = str(merged["rope_type"])
    if rope_type not in OPTIONS:
        raise UserError(
            f"its RoPE type is {rope_type}, which minigpt does not have. "
            f"Choose a model with one of: {', '.join(OPTIONS)}."
        )
    if missing := [key for key in REQUIRED.get(rope_type, []) if key not in merged]:
        raise UserError(f"{rope_type} RoPE needs {missing[0]}, which config.json lacks. Correct the file.")
    parameters = validated(RopeParameters, merged)
    if parameters.partial_rotary_factor != 1 and rope_type != "proportional":
        raise UserError(
            "transformers defines partial_rotary_factor only for proportional RoPE, and config.json has "
            f"it with {rope_type}. Correct the file."
        )
    return parameters


def _read_proportional(p: RopeParameters, head_dim: int) -> dict[str, Any]:
    """`proportional` keeps a head's fastest pairs, which are those of a smaller head at a lower base."""
    fraction = 2 * _rotated_pairs(p.partial_rotary_factor, head_dim) / head_dim
    rope = {"rope_theta": p.rope_theta**fraction, "rope_fraction": fraction}
    return rope if p.factor in (None, 1) else {**rope, "rope_scaling": "linear", "rope_factor": p.factor}


def _as_proportional(s: ModelSettings, theta: float, scaling: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """The inverse of `_read_proportional`."""
    rotated = s.layout.rope.dim
    fraction = rotated / s.head_size
    if scaling["rope_type"] not in ("default", "linear"):
        raise UserError(
            f"an export cannot hold {s.rope_scaling} on a part of each head "
            f"(--rope-fraction {s.rope_fraction:g}). Choose --scaling none, linear or ntk."
        )
    if math.log(theta) / fraction > math.log(np.finfo(np.float32).max):
        raise UserError(
            f"--rope-fraction {s.rope_fraction:g} needs a base too large for float32 in an export. "
            "Share the run folder instead, or train with a larger fraction."
        )
    whole_head_theta = theta ** (1 / fraction)
    if 2 * _rotated_pairs(fraction, s.head_size) < rotated:  # rounding must not cost a pair
        fraction = math.nextafter(fraction, 1)
    return whole_head_theta, scaling | {"rope_type": "proportional", "partial_rotary_factor": fraction}


def _rotated_pairs(fraction: float, head_dim: int) -> int:
    return math.floor(fraction * head_dim / 2)


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
