"""The keys of config.json that decide what a model computes, with the defaults of transformers."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt, ValidationError

from minigpt.errors import UserError

WINDOWED, GLOBAL = "sliding_attention", "full_attention"
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Length = Annotated[int, Field(ge=2)]
Schema = TypeVar("Schema", bound=BaseModel)


class RopeConfig(BaseModel):
    max_position_embeddings: Length = 2048
    rope_parameters: dict[str, Any] | None = None
    # Before transformers 5, RoPE was spread over these.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Length | None = None


class LlamaConfig(RopeConfig):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: list[str] | None = None

    # Read only to see whether our own model computes the same.
    architectures: list[str] | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    def is_windowed(self, layer: int) -> bool:
        return False

    def rotates(self, layer: int) -> bool:
        return True


class MistralConfig(LlamaConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: Length = 131_072
    sliding_window: PositiveInt | None = 4096

    def is_windowed(self, layer: int) -> bool:
        return self.sliding_window is not None


class Qwen2Config(LlamaConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: Length = 32768
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the first layer that has a window

    def is_windowed(self, layer: int) -> bool:
        listed = self.layer_types[layer] == WINDOWED if self.layer_types else layer >= self.max_window_layers
        return listed and self.use_sliding_window and self.sliding_window is not None


class Qwen3Config(Qwen2Config):
    head_dim: PositiveInt | None = 128


class SmolLM3Config(LlamaConfig):
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: Length = 32768
    rope_theta: float = 2_000_000.0
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, 1 means that the layer rotates
    no_rope_layer_interval: PositiveInt = 4

    def is_windowed(self, layer: int) -> bool:
        by_default = self.use_sliding_window and not self.rotates(layer)
        listed = self.layer_types[layer] == WINDOWED if self.layer_types else by_default
        return listed and self.sliding_window is not None

    def rotates(self, layer: int) -> bool:
        return bool(
            self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        )


class RopeParameters(BaseModel, extra="forbid"):  # an unknown key may change the angles
    rope_type: str
    rope_theta: Annotated[Positive, Field(gt=1)]
    factor: Annotated[Positive, Field(ge=1)] | None = None
    original_max_position_embeddings: Length | None = None
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 1.0
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    long_factor: tuple[Positive, ...] | None = None
    short_factor: tuple[Positive, ...] | None = None


def validated(schema: type[Schema], values: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problems = {"missing": "is missing", "extra_forbidden": "is a RoPE setting unknown to minigpt"}
        problem = problems.get(first["type"]) or f"is {first['input']!r} ({first['msg'].lower()})"
        raise UserError(f"{first['loc'][0]} in config.json {problem}. Correct the file.") from error
