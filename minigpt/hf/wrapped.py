"""Any other causal model, run by `transformers` behind the methods that our commands call on a model."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from minigpt.hf.rope import GLOBAL, KNOWN_KEYS, read_rope, write_rope
from minigpt.kernels.products import Products
from minigpt.model.cache import Cache
from minigpt.model.language_model import LanguageModel
from minigpt.positions.scalings import AUTO, Scaling
from minigpt.positions.scheme import Scheme
from minigpt.settings import ModelSettings
from minigpt.support.devices import require_memory
from minigpt.support.errors import UserError, warn

SCALINGS = ("none", "linear", "ntk", "dynamic", "yarn", "ntk-by-parts", "llama3", "longrope")
LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
USUAL_LENGTH = 2048


class WrappedModel(LanguageModel):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.config = network, network.config.get_text_config()
        self.rotaries = [n for n, m in network.named_modules() if _is_rotary(m, self.config)]
        self._cache_keyword = (
            "cache" if "cache" in signature(network.forward).parameters else "past_key_values"
        )
        self.runs_apart = True  # whether its output layer can be run on its own, a few rows at a time
        self.settings = self._own = self._read_settings()
        # transformers holds the mask whole, and without SDPA the scores too.
        is_eager = network.config._attn_implementation == "eager"
        self.floats_per_token_pair = 4 * self.settings.heads if is_eager else 2
        self.scheme = Scheme(self.settings.layout)
        self.scheme.max_length = self.settings.context if self._has_a_last_position() else None

    @property
    def max_length(self) -> int | None:
        return self.scheme.max_length

    @property
    def tokens(self) -> Tensor:  # type: ignore[override]
        return self.network.get_input_embeddings().weight

    @property
    def output_weight(self) -> Tensor:
        return self.network.get_output_embeddings().weight

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        lists = [m for m in self._decoder().modules() if isinstance(m, nn.ModuleList)]
        return max(lists, key=lambda found: sum(p.numel() for p in found.parameters()))

    @property
    def position_table(self) -> Tensor | None:
        tables = (m for n, m in self._decoder().named_modules() if "wpe" in n or "position" in n)
        return next((m.weight for m in tables if isinstance(m, nn.Embedding)), None)

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        return self.logits(self.hidden(ids, cache))

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """What reaches the output layer, which then gets one token, so that no logits are held."""
        if reason := self.why_too_long(length := cache.capacity if cache else ids.shape[1]):
            raise UserError(reason)
        if cache is None:
            return self._run(ids, length, use_cache=False)[0]
        piece, _ = cache.next_piece(ids.shape[1])
        so_far = cache.layer(0).extend("ids", ids)
        # Its cache grows in place. That of the first piece is kept, since `recall` goes back to it.
        past = cache.pasts.get(piece.start)
        past = copy.deepcopy(past) if piece.start == min(cache.pasts, default=0) else past
        given = {} if past is None else {self._cache_keyword: past}
        hidden, out = self._run(ids if given else so_far, length, use_cache=True, **given)
        cache.pasts = dict(list(cache.pasts.items())[:1]) | {piece.stop: out.get(self._cache_keyword)}
        return hidden[:, -ids.shape[1] :]

    def logits(self, hidden: Tensor) -> Tensor:
        """Through the model's own last lines, since some cap, scale or shift their logits."""
        if not self.runs_apart:
            return hidden
        rows, one_token = (
            hidden.reshape(1, -1, hidden.shape[-1]),
            self.tokens.new_zeros(1, 1, dtype=torch.long),
        )
        head = self.network.get_output_embeddings()
        with head.register_forward_pre_hook(lambda *_: (rows,)), _cpu_autocast():
            return self.network(one_token, use_cache=False).logits.view(*hidden.shape[:-1], -1)

    def attention_maps(self, ids: Tensor) -> list[Tensor]:
        """For each layer, [batch, heads, queries, keys]."""
        s, n, usual = self.settings, ids.shape[1], self.network.config._attn_implementation
        purpose = f"attention maps of {n:,} tokens"
        require_memory(4 * (s.layers + 3) * s.heads * n * n, ids.device, purpose, "Give a shorter text.")
        self.network.set_attn_implementation("eager")
        try:
            maps = self._run(ids, n, use_cache=False, output_attentions=True)[1].get("attentions")
        finally:
            self.network.set_attn_implementation(usual)
        return [found for found in maps or () if found is not None]

    def why_too_long(self, length: int) -> str | None:
        limit = self.scheme.max_length
        return f"{self.settings.pos} positions end at {limit:,} tokens" if limit and length > limit else None

    def scaled(self, scaling: str | Scaling | None, factor: float | None = None) -> "WrappedModel":
        twin = copy.copy(self)
        twin.settings = self.settings.scaled(scaling, factor)
        if (new := twin.settings.layout.rope.scaling).name not in SCALINGS or new.logn:
            raise UserError(
                f"{self.config.model_type} runs through transformers, which does not have the scaling "
                f"{AUTO if scaling == AUTO else new}. It has: {', '.join(SCALINGS)}; all need RoPE."
            )
        return twin

    def _decoder(self) -> nn.Module:
        """Without a vision tower, if it has one."""
        return self.network if self.config is self.network.config else self.network.get_decoder()

    def _run(self, ids: Tensor, length: int, **arguments: Any) -> tuple[Tensor, Any]:
        seen: list[Tensor] = []

        def keep(head: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
            seen.append(inputs[0])
            return (inputs[0][:, -1:],)

        with self._rotating_for(length), _cpu_autocast():
            if not self.runs_apart:  # then the logits stand in for the hidden states
                out = self.network(ids, **arguments)
                return out.logits, out
            with self.network.get_output_embeddings().register_forward_pre_hook(keep):
                out = self.network(ids, **arguments)
        return seen[0], out

    @contextmanager
    def _rotating_for(self, length: int) -> Iterator[None]:
        """The network as transformers would have built it under the present scaling, and then as it was."""
        with ExitStack() as undo:
            config = self._config_for(length)
            # Rotary modules remember the longest sequence so far, so they are always made afresh.
            for name in self.rotaries:
                usual = self.network.get_submodule(name)
                fresh = type(usual)(config).to(self.tokens.device)
                if self.settings.layout.rope.scaling.name in ("dynamic", "longrope"):
                    _fix_length(fresh, length)
                self.network.set_submodule(name, fresh)
                undo.callback(self.network.set_submodule, name, usual)
            # DeepSeek's YaRN also sets the scale of the softmax, in each attention layer.
            if config is not self.config and "mscale_all_dim" in self.config.rope_parameters:
                for attention in self.blocks.modules():
                    if hasattr(attention, "scaling") and hasattr(attention, "layer_idx"):
                        undo.callback(setattr, attention, "scaling", attention.scaling)
                        with torch.device("meta"):
                            attention.scaling = type(attention)(config, attention.layer_idx).scaling
            yield

    def _config_for(self, length: int) -> Any:
        s, rope = self.settings, self.settings.layout.rope
        if s == self._own or not s.takes_scalings:
            return self.config
        factor = rope.parameters(length).factor if rope.scaling.uses_factor else None
        config, written = copy.deepcopy(self.config), write_rope(s.replace(rope_factor=factor))
        # Gemma 3 and OLMo 3 have RoPE settings for each kind of layer, and scale the global ones alone.
        parameters = config.rope_parameters.get(GLOBAL, config.rope_parameters)
        scaling = written["rope_scaling"] or {"rope_type": "default"}
        if s.rope_scaling != self._own.rope_scaling:
            for key in parameters.keys() - {"partial_rotary_factor"}:
                del parameters[key]
        elif "attention_factor" not in parameters:  # its own scaling goes on, by its own formula
            scaling.pop("attention_factor", None)
        parameters |= scaling | {"rope_theta": written["rope_theta"]}
        config.max_position_embeddings = written["max_position_embeddings"]
        if hasattr(config, "original_max_position_embeddings"):  # Phi-3's, which overrules the parameters
            config.original_max_position_embeddings = rope.train_length
        return config

    def _read_settings(self) -> ModelSettings:
        """Those that say what 1× is, which scalings apply, and roughly what a token costs."""
        c, dim = self.config, self.tokens.shape[1]
        if not (context := next(filter(None, (getattr(c, key, None) for key in LENGTH_KEYS)), None)):
            warn(f"{c.model_type} states no length, so 1× is {USUAL_LENGTH:,}, or --train-length.")
        heads = getattr(c, "num_attention_heads", None) or 1
        shape: dict[str, Any] = {
            "layers": len(self.blocks),
            "heads": heads,
            "dim": dim,
            "context": context or USUAL_LENGTH,
        }
        shape["head_dim"] = getattr(c, "head_dim", None) or max(1, dim // heads)
        if c.model_type in ("bloom", "mpt") or getattr(c, "alibi", False):
            return ModelSettings(pos="alibi", **shape)
        if self.rotaries and isinstance(rope := getattr(c, "rope_parameters", None), dict):
            rope = rope.get(GLOBAL, rope) or {}
            # A kind of RoPE that we cannot scale is still run as it is.
            if "rope_type" in rope and rope["rope_type"] != "proportional" and rope.keys() <= KNOWN_KEYS:
                rotated = int(shape["head_dim"] * rope.get("partial_rotary_factor", 1))
                with suppress(UserError):
                    rotating = read_rope(c, rope, rotated, shape["context"])
                    rotating["head_dim"] = rotated
                    return ModelSettings(**shape | rotating).check_positions()
        return ModelSettings(
            pos="learned" if self.position_table is not None else f"{c.model_type}'s own", **shape
        )

    def _has_a_last_position(self) -> bool:
        """GPT-J's rotations and MPT's biases are tables too."""
        tables = ("gptj", "codegen", "ctrl", "mpt")
        return self.position_table is not None or self.config.model_type in tables


def _is_rotary(module: nn.Module, config: Any) -> bool:
    return type(module).__name__.endswith("RotaryEmbedding") and getattr(module, "config", None) is config


def _fix_length(rotary: nn.Module, length: int) -> None:
    """As with our own cache, the whole sequence's length counts from its first token on."""
    usual = rotary.forward

    def forward(x: Tensor, position_ids: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, ...]:
        with_last = nn.functional.pad(position_ids, (0, 1), value=length - 1)
        return tuple(part[:, :-1] for part in usual(x, with_last, *rest, **named))

    rotary.forward = forward


def _cpu_autocast() -> Any:
    return torch.autocast("cpu", torch.bfloat16, enabled=Products.in_bf16)


@torch.no_grad()
def wrapped(network: Any) -> WrappedModel:
    model = WrappedModel(network).eval()
    ids = torch.tensor([[3, 4, 5, 6], [3, 4, 5, 7]]) % len(model.tokens)
    theirs = network(ids, use_cache=False).logits
    if theirs.isnan().any():
        raise UserError("its output is not finite, so its weights are broken. Use other weights.")
    if not torch.allclose(theirs[0, :-1], theirs[1, :-1], atol=1e-3, rtol=1e-3):
        raise UserError("its tokens see later ones, so it is not a causal language model. Choose one.")
    try:
        model.runs_apart = torch.allclose(model(ids), theirs, atol=1e-3, rtol=1e-3)
    except (RuntimeError, IndexError):  # its output layer takes other shapes, or is never called
        model.runs_apart = False
    return model
