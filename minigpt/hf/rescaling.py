"""Give a model of transformers, the network, another RoPE scaling during one forward pass.

transformers settles a network's scaling when it builds it from a config. So the config is rewritten, and
the small modules that make the angles are built again from it. The weights are never touched.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minigpt.hf.rope import global_rope, write_rope
from minigpt.settings import ModelSettings


def rescaled_config(config: Any, own: ModelSettings, wanted: ModelSettings, length: int) -> Any:
    """Return a config with the `wanted` scaling. `own` holds the settings that were read from `config`."""
    if wanted == own or not wanted.takes_scalings:
        return config
    rope = wanted.layout.rope
    if rope.scaling.uses_factor:
        wanted = wanted.replace(rope_factor=rope.parameters(length).factor)
    written = write_rope(wanted)
    scaling = written["rope_scaling"] or {"rope_type": "default"}

    config = copy.deepcopy(config)
    parameters = global_rope(config)
    if wanted.rope_scaling != own.rope_scaling:
        for key in parameters.keys() - {"partial_rotary_factor"}:
            del parameters[key]
    elif "attention_factor" not in parameters:  # the same scaling goes on, so transformers derives this
        scaling.pop("attention_factor", None)
    parameters.update(scaling, rope_theta=written["rope_theta"])
    config.max_position_embeddings = written["max_position_embeddings"]
    if hasattr(config, "original_max_position_embeddings"):  # in Phi-3, this overrules `parameters`
        config.original_max_position_embeddings = rope.train_length
    if getattr(config, "head_dim", 0) is None:  # as in Mixtral. The scalings of transformers fail on None
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def rotary_names(network: nn.Module, config: Any) -> list[str]:
    """Return the names of the modules that make RoPE's angles from this config. A vision tower has others."""
    return [
        name
        for name, module in network.named_modules()
        if type(module).__name__.endswith("RotaryEmbedding") and getattr(module, "config", None) is config
    ]


@contextmanager
def built_from(config: Any, network: Any, rotaries: list[str], length: int) -> Iterator[None]:
    """Within this block, the network has the positions that transformers would give it under `config`.

    `rotaries` comes from `rotary_names`, and `length` is that of the whole sequence.
    """
    with ExitStack() as undo:
        # Rotary modules remember the longest sequence so far, so they are always made afresh.
        for name in rotaries:
            usual = network.get_submodule(name)
            fresh = type(usual)(config).to(network.device)
            if global_rope(config).get("rope_type") in ("dynamic", "longrope"):
                fresh.forward = partial(_angles_at_length, length, fresh.forward)
            network.set_submodule(name, fresh)
            undo.callback(network.set_submodule, name, usual)

        # DeepSeek's YaRN also sets the scale of the softmax, in each attention layer.
        own_config = network.config.get_text_config()
        if config is not own_config and "mscale_all_dim" in own_config.rope_parameters:
            for attention in network.modules():
                if hasattr(attention, "scaling") and hasattr(attention, "layer_idx"):
                    undo.callback(setattr, attention, "scaling", attention.scaling)
                    with torch.device("meta"):
                        attention.scaling = type(attention)(config, attention.layer_idx).scaling
        yield


def _angles_at_length(
    length: int, forward: Any, x: Tensor, position_ids: Tensor, *rest: Any, **named: Any
) -> Any:
    """Call a rotary module's `forward` so that it scales for `length` tokens, even on the first few of them.

    Our own cache does the same. transformers takes the length from the greatest position, so the
    sequence's last position is added, and its angles are then dropped.
    """
    with_last = nn.functional.pad(position_ids, (0, 1), value=length - 1)
    angles = forward(x, with_last, *rest, **named)
    if isinstance(angles, Tensor):  # complex numbers, in place of their cosines and sines
        return angles[:, :-1]
    return tuple(part[:, :-1] for part in angles)
