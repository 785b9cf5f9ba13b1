"""A loss that points one head at what followed earlier occurrences of the current token.

A small model takes long to find such an induction head (Olsson et al., arXiv 2209.11895) by itself. Losses on
attention are older: see Deshpande and Narasimhan, arXiv 2010.02399, and Cho et al., arXiv 2505.14233.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minigpt.model.banded import LayerPlan, Operands, attention_weights, query_blocks
from minigpt.model.layers import operands_of

FLOOR = 1e-6  # for hits that a window hides


def hits(inputs: Tensor, targets: Tensor, rows: slice) -> Tensor:
    """[batch, these queries, keys]: key j ≤ i holds query i's target, and the token before it is i's own."""
    keys = inputs[:, : rows.stop]
    follows = (keys[:, None, 1:] == targets[:, rows, None]) & (keys[:, None, :-1] == inputs[:, rows, None])
    return torch.nn.functional.pad(follows, (1, 0)).tril(rows.start)


def count_queries(inputs: Tensor, targets: Tensor) -> int:
    """Those with a hit."""
    return sum(int(hits(inputs, targets, rows).any(dim=-1).sum()) for rows in query_blocks(inputs.shape[1]))


def summed_induction_loss(block: Any, x: Tensor, plan: LayerPlan, inputs: Tensor, targets: Tensor) -> Tensor:
    """Σ −ln (the last head's attention to the hits), over the queries with one. x is the block's input."""
    operands = _last_head(operands_of(block, x, plan))
    total = x.new_zeros((), dtype=torch.float32)
    for rows in query_blocks(inputs.shape[1]):
        hit, weights = hits(inputs, targets, rows), attention_weights(operands, rows)[:, -1]
        total = total - ((weights * hit).sum(dim=-1) + FLOOR).log().mul(hit.any(dim=-1)).sum()
    return total


def _last_head(o: Operands) -> Operands:
    """The last, since ALiBi and FoX give it the longest reach."""
    if o.score_mod:  # which may mix the heads
        return o
    return Operands(
        [q[:, :, -1:] for q in o.queries],
        [k[:, :, -1:] for k in o.keys],
        o.v[:, :, -1:],
        [band if band.bias is None else replace(band, bias=band.bias[-1:]) for band in o.bands],
        None if o.key_bias is None else o.key_bias[..., -1:],
    )
