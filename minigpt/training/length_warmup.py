"""Length warm-up: early in training, each window is cut into short pieces that do not see each other.

A model then learns from its nearest tokens first, whatever its scheme, and each step is cheaper (Press et
al., arXiv 2012.15832). A step has as many tokens as any other.
"""

import math

import torch
from torch import Tensor

from minigpt.model.transformer import Transformer
from minigpt.positions.checks import require_shape
from minigpt.settings import Settings


def piece_length(s: Settings, step: int) -> int:
    """Return the length of the pieces in this step, counted from 1. It doubles in stages of equal length."""
    stages = math.ceil(math.log2(s.context / s.first_length))
    warmup_steps = round(s.length_warmup * s.steps)
    if step > warmup_steps or stages < 1:
        return s.context
    return s.first_length * 2 ** ((step - 1) * stages // warmup_steps)


def in_pieces(x: Tensor, length: int, filler: int = 0) -> Tensor:
    """Cut [batch, tokens, ...] into [batch × pieces, length, ...]. Filler completes each row's last piece."""
    batch, tokens, *rest = x.shape
    if tokens <= length:
        return x
    if missing := -tokens % length:
        x = torch.cat([x, x.new_full((batch, missing, *rest), filler)], dim=1)
    return x.reshape(-1, length, *rest)


def hidden_in_pieces(model: Transformer, ids: Tensor, length: int) -> Tensor:
    """Return `model.hidden(ids)` in pieces, with no attention from one piece to another.

    The scheme's `embed` sees whole windows, so every row of a learned table is trained from the first step.
    To attention, each piece is a sequence of its own.
    """
    tokens = ids.shape[1]
    if tokens <= length:
        return model.hidden(ids)
    positions = torch.arange(tokens, device=ids.device)
    x = model.scheme.embed(model.token_vectors(ids), positions)
    require_shape("embed", x, (*ids.shape, model.settings.dim))
    x = in_pieces(x, length)
    # The plan is told the window's length, so that a scaling keeps the factor that it will end with.
    for block, plan in zip(model.blocks, model.plan(positions[:length], tokens), strict=True):
        x = block(x, plan, None)
    return model.norm(x)
