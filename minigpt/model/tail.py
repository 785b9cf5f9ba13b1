"""The hidden states of the last tokens alone. In the last layer, the others serve only as keys and values."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from minigpt.model.banded import LayerPlan, as_banded, banded_attention
from minigpt.model.transformer import Transformer


def last_hidden(model: Transformer, ids: Tensor, count: int) -> Tensor:
    """`model.hidden(ids)[:, -count:]`, for a model in evaluation mode."""
    if count < ids.shape[1] and isinstance(model, Transformer):
        *earlier, last = model.blocks
        model = model.with_modules(blocks=nn.ModuleList([*earlier, _Tail(last, count)]))
    return model.hidden(ids)[:, -count:]


class _Tail(nn.Module):
    def __init__(self, block: Any, count: int) -> None:
        super().__init__()
        self.block, self.rows = block, slice(-count, None)

    def forward(self, x: Tensor, plan: LayerPlan, cache: None) -> Tensor:
        block, rows = self.block, self.rows
        normed = block.attention_norm(x)
        q, k, v = block.attention.project(normed)
        o = as_banded(plan).operands(normed, q, k, v, None)
        if o.score_mod:  # which numbers its queries from the first token
            return block(x, plan, None)
        bands = [
            band if band.damping is None else replace(band, damping=band.damping[rows]) for band in o.bands
        ]
        mixed = banded_attention(o._replace(queries=[q[:, rows] for q in o.queries], bands=bands))
        x = x[:, rows] + block.attention.out(mixed[..., : v.shape[-1]].flatten(-2))
        return x + block.mlp(block.mlp_norm(x))
