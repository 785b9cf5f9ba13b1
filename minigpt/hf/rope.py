"""RoPE and its scaling, from the terms of transformers to ours and back.

A scaling extends RoPE to longer texts, and transformers calls it a `rope_type`. The base is RoPE's θ.
positions/frequencies.py has the formulas.
"""

import math
from typing import Any

import numpy as np

from minigpt.positions.frequencies import RopeParameters, ntk_base
from minigpt.positions.scalings import Scaling
from minigpt.settings import ModelSettings
from minigpt.support.errors import UserError

GLOBAL = "full_attention"  # what transformers calls a layer that has no window
# Those of our scalings that transformers can compute.
FREQUENCY_SCALINGS = ("none", "linear", "ntk", "dynamic", "yarn", "ntk-by-parts", "llama3", "longrope")
# For each rope_type that becomes the scaling of its name, our name for each of its options.
OPTIONS: dict[str, dict[str, str]] = {
    "linear": {},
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
ORIGINAL_LENGTH = "original_max_position_embeddings"
HAVE_ORIGINAL_LENGTH = ("yarn", "llama3", "longrope")
# A model that transformers runs (wrapped.py) takes our scalings only if its RoPE has no other keys.
KNOWN_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "partial_rotary_factor",
    "mscale",
    "mscale_all_dim",
    ORIGINAL_LENGTH,
}.union(*OPTIONS.values())
# Qwen3's config.json adds room for a prompt to the length on its model card. We go by the card, so this
# gives its length for a `model_type` and a stated length.
CARD_LENGTHS = {("qwen3", 40_960): 32_768, ("qwen3_moe", 40_960): 32_768}
EXACT_LENGTH = "max_position_embeddings_is_exact"  # an export sets this key to prevent that correction


def global_rope(config: Any) -> dict[str, Any]:
    """Return a config's RoPE parameters, which are empty if it has no RoPE.

    Gemma 3 and OLMo 3 have some for each kind of layer. A scaling changes only those of the global layers.
    """
    parameters = getattr(config, "rope_parameters", None)
    if not isinstance(parameters, dict):
        return {}
    return parameters.get(GLOBAL, parameters) or {}


def read_rope(config: Any, head_dim: int, length: int) -> dict[str, Any]:
    """Return the `context` and the `rope_` fields of `ModelSettings`, for a config with this length."""
    rope = {key: value for key, value in global_rope(config).items() if value is not None}
    rope_type = rope["rope_type"]
    settings = {"context": length, "rope_theta": rope["rope_theta"]}
    card_length = None
    if not getattr(config, EXACT_LENGTH, False):
        card_length = CARD_LENGTHS.get((config.model_type, length))
    if rope_type == "default":
        return settings | {"context": card_length or length}
    if rope_type == "proportional":
        return settings | _read_proportional(rope, head_dim)
    if rope_type not in OPTIONS:
        raise UserError(f"minigpt has no {rope_type} RoPE.")

    original = None
    if rope_type in HAVE_ORIGINAL_LENGTH:  # Phi-3 states it beside the parameters, and that one wins
        original = getattr(config, ORIGINAL_LENGTH, None) or rope.get(ORIGINAL_LENGTH, length)
    factor = rope.get("factor") or length / (original or length)
    if card_length and original == card_length:  # the card's recipe for YaRN leaves the stated length alone
        settings["context"] = round(factor * card_length)

    options = {ours: rope[theirs] for theirs, ours in OPTIONS[rope_type].items() if theirs in rope}
    if (
        rope_type == "yarn"
        and "amplitude" not in options
        and rope.get("mscale")
        and rope.get("mscale_all_dim")
    ):
        growth = 0.1 * math.log(factor)  # DeepSeek gives the amplitude as a ratio of two of YaRN's
        options["amplitude"] = (1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth)
    scaling = Scaling(rope_type, options=options)
    return settings | {"rope_scaling": str(scaling), "rope_factor": factor, "rope_original_context": original}


def write_rope(s: ModelSettings) -> dict[str, Any]:
    """Return the RoPE keys of config.json, in the older spelling: transformers 4 would ignore the newer."""
    rope = s.layout.rope
    if rope.values:
        raise UserError(
            "transformers' models do not rotate v. Share the run folder, or train without --rope-values."
        )
    if not rope.scaling.method.is_built_in:
        raise UserError(
            f"an export cannot hold {rope.scaling}, a scaling of your own. Share the run folder and "
            "its --scheme-file, or choose another --scaling."
        )
    if rope.scaling.name not in FREQUENCY_SCALINGS or rope.scaling.logn:
        raise UserError(
            f"an export cannot hold the scaling {rope.scaling}, which changes more than RoPE's "
            "frequencies. Choose another --scaling, such as yarn or none."
        )

    r = rope.parameters(s.context)
    theta = r.theta
    if rope.scaling.name == "ntk":
        theta = ntk_base(r)
    scaling = _write_scaling(rope.scaling, r)
    if r.dim < s.head_size:
        theta, scaling = _write_proportional(s, theta, scaling)
    length = max(s.context, round(r.factor * r.train_length))
    # `dynamic` reads max_position_embeddings as the training length. To the others it is only a stated limit.
    if scaling.get("rope_type") == "dynamic":
        length = r.train_length
    return {"max_position_embeddings": length, "rope_theta": theta, "rope_scaling": scaling or None}


def _write_scaling(scaling: Scaling, r: RopeParameters) -> dict[str, Any]:
    """Return the `rope_scaling` of config.json, which is empty if `rope_theta` alone is enough."""
    rope_type, options = scaling.name, scaling.options
    # `dynamic` changes only the base, and a single pair turns at θ⁰ whatever that is.
    if rope_type in ("none", "ntk") or (rope_type == "dynamic" and r.dim == 2):
        return {}
    if rope_type == "ntk-by-parts":
        rope_type, options = "yarn", options | {"amplitude": 1.0}
    # transformers has no defaults for these options of llama3 and longrope.
    options = {"low": 1.0, "high": 4.0, "short": (1.0,) * (r.dim // 2)} | options
    written: dict[str, Any] = {"rope_type": rope_type}
    for theirs, ours in OPTIONS[rope_type].items():
        value = options.get(ours)
        if isinstance(value, tuple):
            written[theirs] = list(value)
        elif value is not None:
            written[theirs] = value
    written["factor"] = float(r.factor)
    if rope_type in HAVE_ORIGINAL_LENGTH:
        written[ORIGINAL_LENGTH] = r.train_length
    return written


def _read_proportional(rope: dict[str, Any], head_dim: int) -> dict[str, Any]:
    """Return our settings for the type `proportional`, which rotates only a head's fastest pairs.

    Those have the frequencies of a smaller head at a lower base, which is our `rope_fraction`.
    """
    fraction = 2 * _rotated_pairs(rope.get("partial_rotary_factor", 1), head_dim) / head_dim
    settings = {"rope_theta": rope["rope_theta"] ** fraction, "rope_fraction": fraction}
    if rope.get("factor", 1) != 1:
        settings.update(rope_scaling="linear", rope_factor=rope["factor"])
    return settings


def _write_proportional(
    s: ModelSettings, theta: float, scaling: dict[str, Any]
) -> tuple[float, dict[str, Any]]:
    """Return the base and the scaling for a rotated fraction. This is the inverse of `_read_proportional`."""
    rotated = s.layout.rope.dim
    fraction = rotated / s.head_size
    if scaling and scaling["rope_type"] != "linear":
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
