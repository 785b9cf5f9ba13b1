"""Any other causal model, run by `transformers` behind the methods that our commands call on a model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minigpt.config import ModelSettings
from minigpt.devices import require_memory
from minigpt.errors import UserError, warn
from minigpt.hf.rope import read_rope, write_rope
from minigpt.hf.schema import GLOBAL, RopeConfig
from minigpt.kernels.products import Products
from minigpt.model.cache import Cache
from minigpt.positions.scalings import AUTO, Scaling
from minigpt.positions.scheme import Scheme

SCALINGS = ("none", "linear", "ntk", "dynamic", "yarn", "ntk-by-parts", "llama3", "longrope")
LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
USUAL_LENGTH = 2048
GENERATIVE = ("ForCausalLM", "ForConditionalGeneration")
SMALLER = "Choose a smaller model, or a larger machine."


class Foreign(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.config = network, network.config.get_text_config()
        self.rotaries = [n for n, m in network.named_modules() if _is_rotary(m, self.config)]
        self._cache_keyword = (
            "cache" if "cache" in signature(network.forward).parameters else "past_key_values"
        )
        self.settings = self._own = self._read_settings()
        self.scheme = Scheme(self.settings.layout)
        self.scheme.max_length = self.settings.context if self._has_a_last_position() else None

    @property
    def tokens(self) -> Tensor:
        return self.network.get_input_embeddings().weight

    @property
    def output_weight(self) -> Tensor:
        return self.network.get_output_embeddings().weight

    @property
    def blocks(self) -> nn.ModuleList:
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

    def scaled(self, scaling: str | Scaling | None, factor: float | None = None) -> "Foreign":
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

        head = self.network.get_output_embeddings()
        with head.register_forward_pre_hook(keep), self._rotating_for(length), _cpu_autocast():
            out = self.network(ids, **arguments)
        return seen[0], out

    @contextmanager
    def _rotating_for(self, length: int) -> Iterator[None]:
        """Fresh rotary modules, since those of transformers remember the longest sequence so far."""
        usual = {name: self.network.get_submodule(name) for name in self.rotaries}
        config = self._config_for(length) if usual else None
        try:
            for name, module in usual.items():
                self.network.set_submodule(name, fresh := type(module)(config).to(self.tokens.device))
                if self.settings.layout.rope.scaling.name in ("dynamic", "longrope"):
                    _fix_length(fresh, length)
            yield
        finally:
            for name, module in usual.items():
                self.network.set_submodule(name, module)

    def _config_for(self, length: int) -> Any:
        s, rope = self.settings, self.settings.layout.rope
        if s == self._own or not s.takes_scalings:
            return self.config
        factor = rope.parameters(length).factor if rope.scaling.uses_factor else None
        config, written = copy.deepcopy(self.config), write_rope(replace(s, rope_factor=factor))
        # Gemma 3 and OLMo 3 have RoPE settings for each kind of layer, and scale the global ones alone.
        own = config.rope_parameters.get(GLOBAL, config.rope_parameters)
        kept = {key: own[key] for key in ["partial_rotary_factor"] if key in own}
        own.clear()
        own |= (
            kept
            | {"rope_theta": written["rope_theta"]}
            | (written["rope_scaling"] or {"rope_type": "default"})
        )
        config.max_position_embeddings = written["max_position_embeddings"]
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
            with suppress(UserError):  # a kind of RoPE that we cannot scale is still run as it is
                rope = dict(rope.get(GLOBAL, rope))
                rotated = int(shape["head_dim"] * rope.pop("partial_rotary_factor", 1))
                known = RopeConfig(rope_parameters=rope, max_position_embeddings=shape["context"])
                if rope.get("rope_type") != "proportional":
                    rotating: dict[str, Any] = shape | {"head_dim": rotated} | read_rope(known, rotated)
                    return ModelSettings(**rotating)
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


def read_config(values: dict[str, Any], why_not_native: str) -> Any:
    """The config as transformers has it. What would be refused is refused here, before the weights come."""
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{why_not_native}, so it runs through transformers. Install that: pip install 'transformers>=5'"
        ) from None
    family = values["model_type"]
    with _explained():
        if family not in transformers.CONFIG_MAPPING:
            raise UserError(f"transformers has no {family}, and a model's own code is never run. Upgrade it.")
        config = transformers.CONFIG_MAPPING[family].from_dict(values)
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        other_task = [
            name for name in config.architectures or [] if "For" in name and not name.endswith(GENERATIVE)
        ]
        if causal is None or config.is_encoder_decoder or other_task:
            raise UserError(f"{', '.join(other_task) or family} is not a causal language model. Choose one.")
        layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
        require_memory(1e5 * layers, torch.device("cpu"), f"a model of {layers:,} layers", SMALLER)
        with torch.device("meta"):
            parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    require_room(parameters)
    return config


def require_room(parameters: int) -> None:
    purpose = f"holding its {parameters / 1e6:,.0f} million parameters in float32"
    require_memory(4 * parameters, torch.device("cpu"), purpose, SMALLER)


def build(folder: Path) -> Foreign:
    import transformers

    safely = {"trust_remote_code": False, "use_safetensors": True, "local_files_only": True}
    with _explained():
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **safely
        )
        if missing := report["missing_keys"]:
            raise UserError(f"the tensor {min(missing)} is missing. Download or save the model again.")
        model = Foreign(network).eval()
        with torch.no_grad():
            ids = torch.tensor([[3, 4, 5, 6], [3, 4, 5, 7]]) % len(model.tokens)
            ours, theirs = model(ids), network(ids).logits
    if not torch.allclose(ours, theirs, atol=1e-3, rtol=1e-3, equal_nan=True):
        raise UserError("its output layer is of a kind that minigpt cannot run apart. Choose another model.")
    if not torch.allclose(theirs[0, :-1], theirs[1, :-1], atol=1e-3, rtol=1e-3, equal_nan=True):
        raise UserError("its tokens see later ones, so it is not a causal language model. Choose one.")
    return model


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers raises nothing narrower
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(
            f"transformers cannot run it ({type(error).__name__}: {reason}). Check its files."
        ) from error
