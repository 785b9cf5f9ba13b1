"""Whether a run fits in memory, worked out before anything is built."""

import math

import torch

from minigpt.settings import Settings
from minigpt.support.devices import free_memory
from minigpt.support.errors import UserError

MICRO_BATCH_TOKENS = 8192


def micro_batch_size(s: Settings, processes: int) -> int:
    return min(
        s.micro_batch_size or max(1, MICRO_BATCH_TOKENS // s.context), math.ceil(s.batch_size / processes)
    )


def refuse_if_too_big(s: Settings, vocab_size: int, device: torch.device, processes: int) -> None:
    parameters = s.trunk_parameters(vocab_size)
    weights = 4 * 5 * parameters  # fp32: the weights, their gradients, two moments, and a copy in passing
    weights += 100_000 * s.layers  # Python's own objects, which count in a very deep and narrow model
    kept_per_token = s.layers * (4 * s.dim + 7 * s.heads * s.head_size + 3 * s.mlp_size)  # for backward
    kept_per_token += 2 * s.context if s.induction_steps else 0  # one head's attention weights
    activations = 4 * kept_per_token * s.context * micro_batch_size(s, processes)
    free = free_memory(device)
    if weights + activations > free:
        remedy = (
            "--dim, --layers or --vocab-size" if weights > activations else "--micro-batch-size or --context"
        )
        raise UserError(
            f"this run needs about {(weights + activations) / 1e9:,.1f} GB of memory ({weights / 1e9:,.1f} "
            f"for {parameters:,} parameters, {activations / 1e9:,.1f} for activations), and {device} has "
            f"{free / 1e9:.1f} GB free. Lower {remedy}."
        )
