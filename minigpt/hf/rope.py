"""RoPE and its scaling, from the terms of transformers to ours and back."""

import math
from typing import Any

import numpy as np

from minigpt.positions.scalings import Scaling
from minigpt.settings import ModelSettings
from minigpt.support.errors import UserError

GLOBAL = "full_attention"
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
HAVE_ORIGINAL_LENGTH = ("yarn", "llama3", "longrope")
KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("partial_rotary_factor", "mscale", "mscale_all_dim"),
    *(key for options in OPTIONS.values() for key in options),
}
# The length on the model card, for a family and the length in its config.json. Qwen3 adds room for a prompt.
CARD_LENGTHS = {("qwen3", 40_960): 32_768, ("qwen3_moe", 40_960): 32_768}
EXACT_LENGTH = "max_position_embeddings_is_exact"  # a key with which an export is spared that correction


def read_rope(config: Any, parameters: dict[str, Any], head_dim: int, stated: int) -> dict[str, Any]:
    """The `context` and the `rope_` fields of `ModelSettings`, for a config that states this length."""
    p = _stated(parameters)
    rope_type, theta = p["rope_type"], float(p["rope_theta"])
    if rope_type not in OPTIONS:
        raise UserError(f"minigpt has no {rope_type} RoPE.")
    on_card = None
    if not getattr(config, EXACT_LENGTH, False):
        on_card = CARD_LENGTHS.get((config.model_type, stated))
    if rope_type == "default":
        return {"context": on_card or stated, "rope_theta": theta}
    if rope_type == "proportional":
        return {"context": stated} | _read_proportional(p, head_dim)

    options = {ours: p[theirs] for theirs, ours in OPTIONS[rope_type].items() if theirs in p}
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    original = None
    if rope_type in HAVE_ORIGINAL_LENGTH:  # Phi-3 states it beside the parameters, and that one wins
        original = getattr(config, "original_max_position_embeddings", None)
        original = original or p.get("original_max_position_embeddings", stated)
    factor = float(p.get("factor") or stated / (original or stated))
    if rope_type == "yarn" and "amplitude" not in options and p.get("mscale") and p.get("mscale_all_dim"):
        growth = 0.1 * math.log(factor)  # DeepSeek gives the amplitude as a ratio of two of YaRN's
        options["amplitude"] = (1 + p["mscale"] * growth) / (1 + p["mscale_all_dim"] * growth)
    context = stated
    if on_card and original == on_card:  # the card's recipe for YaRN leaves the stated length as it was
        context = round(factor * on_card)
    return {
        "context": context,
        "rope_theta": theta,
        "rope_scaling": str(Scaling(rope_type, options=dict(sorted(options.items())))),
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

    options = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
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


def _read_proportional(p: dict[str, Any], head_dim: int) -> dict[str, Any]:
    """`proportional` keeps a head's fastest pairs, which are those of a smaller head at a lower base."""
    fraction = 2 * _rotated_pairs(p.get("partial_rotary_factor", 1), head_dim) / head_dim
    rope = {"rope_theta": p["rope_theta"] ** fraction, "rope_fraction": fraction}
    if p.get("factor", 1) == 1:
        return rope
    return rope | {"rope_scaling": "linear", "rope_factor": float(p["factor"])}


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
