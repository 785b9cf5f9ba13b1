"""What is timed: the default model under every scheme and scaling, and other libraries' at its shape."""

from typing import Any

from minigpt.model.transformer import Transformer
from minigpt.positions.registry import BUILT_IN
from minigpt.settings import ModelSettings, Settings
from minigpt.support.errors import UserError

SCALINGS = ("yarn", "dynamic", "rerope+logn", "self-extend", "auto", "window")  # one of each kind
VOCAB = Settings().vocab_size


def variants(length: int) -> dict[str, Transformer]:
    """The default model under each scheme and scaling, with a learned table that is long enough."""
    settings = {pos: ModelSettings(pos=pos) for pos in ("rope", *BUILT_IN)}
    settings["learned"] = ModelSettings(pos="learned", context=length)
    settings |= {f"rope, {name}": ModelSettings().scaled(name, None) for name in SCALINGS}
    settings["rope, --window 256"] = ModelSettings(window=256)
    return {name: Transformer(s, VOCAB).eval() for name, s in settings.items()}


def qwen3(s: ModelSettings, vocab_size: int, use_cache: bool) -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(
        vocab_size=vocab_size,
        hidden_size=s.dim,
        intermediate_size=s.mlp_size,
        num_hidden_layers=s.layers,
        num_attention_heads=s.heads,
        num_key_value_heads=s.key_heads,
        head_dim=s.head_size,
        tie_word_embeddings=s.tie_embeddings,
        use_cache=use_cache,
        attn_implementation="sdpa",
    )
    return Qwen3ForCausalLM(config)


def x_transformer(s: ModelSettings, vocab_size: int) -> Any:
    try:
        from x_transformers import Decoder, TransformerWrapper
    except ImportError:
        raise UserError("this benchmark compares with x-transformers. Install it with pip.") from None
    layers = Decoder(
        dim=s.dim,
        depth=s.layers,
        heads=s.heads,
        attn_dim_head=s.head_size,
        attn_flash=True,
        attn_qk_norm=True,
        rotary_pos_emb=True,
        rotary_emb_dim=s.head_size,
        use_rmsnorm=True,
        ff_glu=True,
        ff_swish=True,
        ff_no_bias=True,
        ff_mult=s.mlp_size / s.dim,
    )
    return TransformerWrapper(
        num_tokens=vocab_size, max_seq_len=s.context, attn_layers=layers, tie_embedding=s.tie_embeddings
    )
