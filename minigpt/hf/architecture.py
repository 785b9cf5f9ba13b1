"""Our settings and parameters under the names that transformers gives them, for Llama and its near kin."""

from typing import Any

from torch import Tensor

from minigpt.config import ModelSettings
from minigpt.errors import UserError
from minigpt.hf import schema
from minigpt.hf.rope import read_rope, write_rope
from minigpt.hf.schema import GLOBAL, WINDOWED, LlamaConfig, validated
from minigpt.model.transformer import Transformer
from minigpt.positions.layers import layer_kinds

SCHEMAS: dict[str, type[LlamaConfig]] = {
    "llama": LlamaConfig,
    "mistral": schema.MistralConfig,  # a window
    "qwen2": schema.Qwen2Config,  # a bias on q, k and v
    "qwen3": schema.Qwen3Config,  # QK-norm
    "smollm3": schema.SmolLM3Config,  # layers that do not rotate
}
TOKENS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MOST_LAYERS = 10_000


class NotNative(Exception):
    """Our own model would compute something else. The message names what."""


def parse_config(values: dict[str, Any]) -> LlamaConfig:
    family, classes = values.get("model_type"), values.get("auto_map")
    refusals = {
        "its architecture is not stated in config.json": not (family and isinstance(family, str)),
        "it has model code of its own (auto_map), which is never run": "AutoModelForCausalLM" in str(classes),
        "its weights are quantised (quantization_config)": values.get("quantization_config"),
        "it attends in both directions (is_causal)": values.get("is_causal") is False,
    }
    if reason := next((reason for reason, holds in refusals.items() if holds), None):
        raise UserError(f"{reason}. Choose another model, such as hf:HuggingFaceTB/SmolLM-135M.")
    if family not in SCHEMAS:
        raise NotNative(f"its architecture is {family}")
    config = validated(SCHEMAS[family], values)
    for key in ("layer_types", "no_rope_layers"):
        if 0 < len(getattr(config, key, None) or ()) < config.num_hidden_layers:
            raise UserError(
                f"{key} in config.json has fewer entries than there are layers. Correct the file."
            )
    other_classes = [name for name in config.architectures or [] if name.lower() != f"{family}forcausallm"]
    other_layers = sorted(set(config.layer_types or []) - {GLOBAL, WINDOWED})
    features = {
        f"the architecture {', '.join(other_classes)}": other_classes,
        f"the activation {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        "biases (attention_bias)": config.attention_bias and family != "qwen2",
        "biases (mlp_bias)": config.mlp_bias,
        "a sliding window (sliding_window)": family == "llama" and config.sliding_window,
        f"layers of the type {', '.join(other_layers)}": other_layers,
    }
    if found := [feature for feature, is_used in features.items() if is_used]:
        raise NotNative(f"it uses {' and '.join(found)}")
    return config


def _read_pattern(config: LlamaConfig, is_scaled: bool) -> dict[str, Any]:
    layers = range(min(config.num_hidden_layers, MOST_LAYERS))

    def every(marked: list[bool], what: str) -> int | None:
        k = marked.index(True) + 1 if any(marked) else None
        if k and marked != [(layer + 1) % k == 0 for layer in layers]:
            raise NotNative(f"its {what} layers are not every K-th one")
        return k

    pattern = {"nope_every": every([not config.rotates(layer) for layer in layers], "unrotated")}
    if any(map(config.is_windowed, layers)):
        global_every = every([not config.is_windowed(layer) for layer in layers], "global")
        if global_every and is_scaled:
            raise NotNative("its RoPE scaling reaches windowed layers as well as global ones")
        pattern |= {"window": config.sliding_window, "global_every": global_every}
    return pattern


def read_settings(config: LlamaConfig) -> ModelSettings:
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    rope = read_rope(config, head_dim)
    pattern = _read_pattern(config, "rope_scaling" in rope)
    try:
        return ModelSettings(
            pos="rope",
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            dim=config.hidden_size,
            context=config.max_position_embeddings,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            mlp_dim=config.intermediate_size,
            qk_norm=type(config) is schema.Qwen3Config,
            qkv_bias=type(config) is schema.Qwen2Config,
            tie_embeddings=config.tie_word_embeddings,
            embedding_norm=False,
            token_scale=1.0,
            norm_eps=config.rms_norm_eps,
            rope_pairing="halves",
            **rope,
            **pattern,
        )
    except UserError as error:
        raise UserError(f"the settings in config.json do not fit together. As flags: {error}") from error


def write_config(s: ModelSettings, vocab_size: int, tied: bool) -> dict[str, Any]:
    """Every size is spelled out, because the defaults of the families differ."""
    if not s.takes_scalings:
        raise UserError(
            f"the formats for export have only RoPE, and this model's positions are {s.pos!r}. "
            "Share the run folder instead, or train with --pos rope."
        )
    family, own_keys = _family(s)
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "dtype": "float32",
        "vocab_size": vocab_size,
        "hidden_size": s.dim,
        "intermediate_size": s.mlp_size,
        "num_hidden_layers": s.layers,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.key_heads,
        "head_dim": s.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": s.norm_eps,
        "tie_word_embeddings": tied,
        **own_keys,
        **write_rope(s),
    }


def _family(s: ModelSettings) -> tuple[str, dict[str, Any]]:
    """The plainest that holds this model, and the keys that it alone has."""
    kinds = layer_kinds(s.layout)
    windowed, unrotated = [bool(kind.window) for kind in kinds], not all(kind.rotates for kind in kinds)
    traits = {"--qk-norm": s.qk_norm, "--qkv-bias": s.qkv_bias, "--nope-every": unrotated}
    if len(found := [name for name, has in traits.items() if has]) > 1:
        raise UserError(
            f"no format has {' with '.join(found)}. Share the run folder, or train with one of them alone."
        )
    if len(set(windowed)) > 1 and s.rope_scaling != "none":
        raise UserError(
            "transformers would scale the windowed layers too, and here a scaling spares them. "
            "Export with --scaling none, or share the run folder."
        )
    window = {"sliding_window": s.window if any(windowed) else None}
    layers = window | {
        "use_sliding_window": any(windowed),
        "layer_types": [WINDOWED if w else GLOBAL for w in windowed],
    }
    if s.qk_norm:
        return "Qwen3", {"attention_bias": False} | (layers if any(windowed) else {})
    if s.qkv_bias:
        return "Qwen2", layers
    if unrotated or len(set(windowed)) > 1:  # its default padding token lies beyond a small vocabulary
        return "SmolLM3", layers | {
            "no_rope_layers": [int(kind.rotates) for kind in kinds],
            "pad_token_id": None,
        }
    if all(windowed):
        return "Mistral", window
    if s.dim % s.heads:
        raise UserError(
            f"Llama needs a width that is divisible by the number of heads, and {s.dim} is not by {s.heads}. "
            "Train with another --dim, or with --qk-norm, which exports as Qwen3."
        )
    return "Llama", {"attention_bias": False}


def named_views(model: Transformer) -> dict[str, Tensor]:
    """Views, not copies: an export reads them and an import writes into them."""
    s, ours = model.settings, model.state_dict()
    views = {TOKENS: ours["tokens"], "model.norm.weight": ours["norm.weight"]}
    if not s.tie_embeddings:
        views[HEAD] = ours["head"]
    qkv_rows = [heads * s.head_size for heads in (s.heads, s.key_heads, s.key_heads)]
    for index, block in enumerate(model.blocks):
        weights = block.state_dict()
        q, k, v = weights["attention.qkv.weight"].split(qkv_rows)
        gate, up = weights["mlp.gate_up.weight"].chunk(2)
        layer = {
            "input_layernorm": weights["attention_norm.weight"],
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": weights["attention.out.weight"],
            "post_attention_layernorm": weights["mlp_norm.weight"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": weights["mlp.down.weight"],
        }
        if s.qk_norm:
            layer["self_attn.q_norm"] = weights["attention.q_norm.weight"]
            layer["self_attn.k_norm"] = weights["attention.k_norm.weight"]
        views |= {f"model.layers.{index}.{name}.weight": view for name, view in layer.items()}
        if s.qkv_bias:
            biases = zip("qkv", weights["attention.qkv.bias"].split(qkv_rows), strict=True)
            views |= {f"model.layers.{index}.self_attn.{name}_proj.bias": view for name, view in biases}
    return views
