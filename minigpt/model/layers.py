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
    """Yield the residual stream before the first block, and after each."""
    positions = torch.arange(ids.shape[1], device=ids.device)
    x = model.scheme.embed(model.token_vectors(ids), positions)
    yield x
    for block, plan in zip(model.blocks, model.plan(positions, len(positions)), strict=True):
        x = block(x, plan, None)
        yield x


def layer_operands(model: Transformer, ids: Tensor) -> Iterator[Operands]:
    """Yield what each layer's attention works on. A layer is run only when the next one is asked for."""
    plans = model.plan(torch.arange(ids.shape[1], device=ids.device), ids.shape[1])
    return map(operands_of, model.blocks, layer_states(model, ids), plans)


def operands_of(block: Any, x: Tensor, plan: LayerPlan) -> Operands:
    """Return what a block's attention works on. x is the block's input."""
    x = block.attention_norm(x)
    q, k, v = block.attention.project(x)
    return as_banded(plan).operands(x, q, k, v, cache=None)


def last_hidden(model: LanguageModel, ids: Tensor, count: int) -> Tensor:
    """Return `model.hidden(ids)[:, -count:]` in evaluation mode, with less work in the last layer."""
    if count < ids.shape[1] and isinstance(model, Transformer):
        *earlier, last = model.blocks
        shortened = _ForLastTokens(last, count, model.settings.head_size)
        model = model.with_modules(blocks=nn.ModuleList([*earlier, shortened]))
    return model.hidden(ids)[:, -count:]


class _ForLastTokens(nn.Module):
    """A block that gives only its last few outputs. The tokens before those serve as keys and values."""

    def __init__(self, block: Any, count: int, head_dim: int) -> None:
        super().__init__()
        self.block = block
        self.rows = slice(-count, None)
        self.head_dim = head_dim

    def forward(self, x: Tensor, plan: LayerPlan, cache: None) -> Tensor:
        block, rows = self.block, self.rows
        operands = operands_of(block, x, plan)
        if operands.score_mod:  # It counts queries from the first token, so none may be left out.
            return block(x, plan, None)
        bands = []
        for band in operands.bands:
            if band.damping is not None:
                band = replace(band, damping=band.damping[rows])
            bands.append(band)
        queries = [q[:, rows] for q in operands.queries]
        mixed = banded_attention(operands._replace(queries=queries, bands=bands))
        x = x[:, rows] + block.attention.out(mixed[..., : self.head_dim].flatten(-2))
        return x + block.mlp(block.mlp_norm(x))
