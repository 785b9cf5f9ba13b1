"""The output layer and the cross-entropy, a few rows at a time, so that the logits are never held whole."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.kernels import accelerated
from minigpt.kernels.functions import first_order
from minigpt.kernels.products import operand, product
from minigpt.model.language_model import LanguageModel

IGNORE = -100  # a target that is not scored


@torch.no_grad()
@accelerated
def token_losses(model: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target, in nats, from the model's `hidden` states."""
    rows = _rows_at_once(model.output_weight)
    chunks = zip(hidden.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)
    return torch.cat([row_losses(model.logits(x).float(), wanted) for x, wanted in chunks]).view(
        targets.shape
    )


@accelerated
def row_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


def summed_loss(hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
    """Equal to `F.cross_entropy(hidden @ weight.T, targets, reduction="sum")`, gradients included."""
    rowwise = _compiled() if compiled else losses_leaving_gradient
    return _SummedLoss.apply(hidden.flatten(0, -2), weight, targets.flatten(), rowwise)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, rowwise: Any) -> Tensor:
        total, *gradients = loss_and_gradients(hidden, weight, targets, rowwise)
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    @first_order
    def backward(ctx: Any, *d_total: Tensor) -> tuple[Tensor, Tensor, None, None]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden * d_total[0], d_weight * d_total[0], None, None


@accelerated
def loss_and_gradients(hidden: Tensor, weight: Tensor, targets: Tensor, rowwise: Any) -> tuple[Tensor, ...]:
    """Takes each chunk's gradients at once, while its logits are still in the cache."""
    vocab, rows = len(weight), _rows_at_once(weight)
    spare = -vocab % 8  # a GPU's quick products need such sizes, and GPT-2's vocabulary is 50,257
    table = operand(F.pad(weight, (0, 0, 0, spare)) if spare else weight)
    d_hidden, d_weight = torch.empty_like(hidden), weight.new_zeros(table.shape)
    total = hidden.new_zeros((), dtype=torch.float32)
    for x, d_x, wanted in zip(
        operand(hidden).split(rows), d_hidden.split(rows), targets.split(rows), strict=True
    ):
        logits = product(x, table.T)
        logits[:, vocab:] = -math.inf
        total += rowwise(logits, wanted).sum()
        d_x.copy_(product(logits, table))
        d_weight += product(logits.T, x)
    return total, d_hidden, d_weight[:vocab]


@accelerated
def losses_leaving_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. The logits are overwritten with its gradient: softmax, minus 1 at the target."""
    log_p = logits.log_softmax(dim=-1, dtype=torch.float32)
    losses = F.nll_loss(log_p, targets, reduction="none")
    gradient = log_p.exp_().scatter_add_(1, targets.clamp(min=0)[:, None], -torch.ones_like(losses)[:, None])
    logits.copy_(gradient.mul_((targets != IGNORE)[:, None]))
    return losses


@functools.cache
def _compiled() -> Callable[[Tensor, Tensor], Tensor]:
    """Uncompiled, a GPU spends longer on trips through the logits than on the output layer's products."""

    def fusable(logits: Tensor, targets: Tensor) -> Tensor:  # a scatter would end the fused kernel
        log_p, scored = logits.float().log_softmax(dim=-1), (targets != IGNORE)[:, None]
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        logits.copy_((log_p.exp() - is_target.float()) * scored)
        return -log_p.where(is_target, 0).sum(dim=-1)

    return torch.compile(fusable, dynamic=False)


def _rows_at_once(weight: Tensor) -> int:
    """A CPU is quickest when the logits stay in its cache. A GPU wants few, large products."""
    logits_at_once = 2**21 if weight.is_cpu else 2**27
    return max(256, logits_at_once // len(weight) // 128 * 128)
