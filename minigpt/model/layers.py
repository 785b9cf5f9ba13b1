"""Running a model a layer at a time: to look inside it, or to stop short of what is not needed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from minigpt.model.banded import LayerPlan, Operands, as_banded, banded_attention
from minigpt.model.language_model import LanguageModel
from minigpt.model.transformer import Transformer


def layer_states(model: Transformer, ids: Tensor) -> Iterator[Tensor]:
    """The residual stream before the first block, and after each."""
    positions = torch.arange(ids.shape[1], device=ids.device)
    yield (x := model.scheme.embed(model.token_vectors(ids), positions))
    for block, plan in zip(model.blocks, model.plan(positions, len(positions)), strict=True):
        yield (x := block(x, plan, None))


def layer_operands(model: Transformer, ids: Tensor) -> Iterator[Operands]:
    plans = model.plan(torch.arange(ids.shape[1], device=ids.device), ids.shape[1])
    return map(operands_of, model.blocks, layer_states(model, ids), plans)


def operands_of(block: Any, x: Tensor, plan: LayerPlan) -> Operands:
    """What a block's attention works on. x is the block's input."""
    x = block.attention_norm(x)
    q, k, v = block.attention.project(x)
    return as_banded(plan).operands(x, q, k, v, None)


def last_hidden(model: LanguageModel, ids: Tensor, count: int) -> Tensor:
    """`model.hidden(ids)[:, -count:]`, in evaluation mode. In the last layer, the others are only keys."""
    if count < ids.shape[1] and isinstance(model, Transformer):
        *earlier, last = model.blocks
        model = model.with_modules(blocks=nn.ModuleList([*earlier, _Tail(last, count)]))
    return model.hidden(ids)[:, -count:]


class _Tail(nn.Module):
    def __init__(self, block: Any, count: int) -> None:
        super().__init__()
        self.block, self.rows = block, slice(-count, None)

    def forward(self, x: Tensor, plan: LayerPlan, cache: None) -> Tensor:
        block, rows, o = self.block, self.rows, operands_of(self.block, x, plan)
        if o.score_mod:  # which numbers its queries from the first token
            return block(x, plan, None)
        bands = [
            band if band.damping is None else replace(band, damping=band.damping[rows]) for band in o.bands
        ]
        mixed = banded_attention(o._replace(queries=[q[:, rows] for q in o.queries], bands=bands))
        x = x[:, rows] + block.attention.out(
            mixed[..., : block.attention.out.in_features // mixed.shape[2]].flatten(-2)
        )
        return x + block.mlp(block.mlp_norm(x))
