"""Fast paths, and the choice between them and the plain torch functions that define their meaning."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from minigpt.kernels.build import library
from minigpt.kernels.functions import (
    Attention,
    Reach,
    RMSNorm,
    Rotate,
    SwiGLU,
    attend_one,
    cross_entropy,
    output_loss,
)
from minigpt.kernels.products import Products, product
from minigpt.kernels.sdpa import differentiable, is_recorded, is_transformed, merged

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Plain = Callable[..., Tensor]

ENABLED = os.environ.get("MINIGPT_KERNELS") != "0"
LARGEST_HEAD = 512  # attention keeps a few tiles of this width on the stack
LARGEST_FUSED, WIDEST_FUSED = 2**20, 160  # an output layer's weights and width. Past them, MKL is as quick
QUERY_BLOCK = 256  # scores are never held for more queries than this


def accelerated(plain: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hand each call to the function of the same name below, which falls back on `plain`."""
    fast = globals()[f"_{plain.__name__}"]

    return functools.update_wrapper(functools.partial(fast, plain), plain)


def fit(*tensors: Tensor) -> bool:
    """The kernels read memory behind torch's back. So they take ordinary tensors, while nothing looks on."""
    if not ENABLED or is_recorded() or is_transformed():
        return False
    for x in tensors:
        if x.dtype is not torch.float32 or not x.is_cpu or type(x) not in (Tensor, nn.Parameter):
            return False
    return tensors[0].numel() > 0 and library() is not None


def _linear(plain: Plain, x: Tensor, weight: Tensor) -> Tensor:
    return product(x, weight.T).float() if Products.in_bf16 else plain(x, weight)


def _rms_norm(plain: Plain, x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return RMSNorm.run(x, gain, eps) if fit(x, gain) else plain(x, gain, eps)


def _swiglu(plain: Plain, x: Tensor) -> Tensor:
    return SwiGLU.run(x) if fit(x) else plain(x)


def _rotate_pairs(plain: Plain, x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
    trained_angles = cos.requires_grad or sin.requires_grad  # the kernel has no gradient for them
    return (Rotate.run if fit(x, cos, sin) and not trained_angles else plain)(x, cos, sin, adjacent)


def _is_small(hidden: Tensor, weight: Tensor) -> bool:
    is_small = weight.numel() <= LARGEST_FUSED and weight.shape[1] <= WIDEST_FUSED
    fills_a_vector = hidden.numel() >= 16 * weight.shape[1]
    return is_small and fills_a_vector and not Products.in_bf16 and fit(hidden, weight)


def _token_losses(plain: Plain, model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    is_ours = hasattr(model, "head")  # others may do more to their logits than one product
    if not (is_ours and _is_small(hidden, model.output_weight)):
        return plain(model, hidden, targets)
    [losses] = output_loss(hidden.flatten(0, -2), model.output_weight, targets.flatten(), gradients=False)
    return losses.view(targets.shape)


def _loss_and_gradients(plain: Plain, hidden: Tensor, weight: Tensor, targets: Tensor, rowwise: Any) -> Any:
    if not _is_small(hidden, weight):
        return plain(hidden, weight, targets, rowwise)
    losses, *gradients = output_loss(hidden, weight, targets, True)
    return losses.sum(), *gradients


def _row_losses(plain: Plain, logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits, targets, gradient=False) if fit(logits) else plain(logits, targets)


def _losses_leaving_gradient(plain: Plain, logits: Tensor, targets: Tensor) -> Tensor:
    if not logits.is_cpu or not fit(wide := logits.float()):
        return plain(logits, targets)
    losses = cross_entropy(wide, targets, gradient=True)
    logits.copy_(wide)
    return losses


def _causal_attention(plain: Plain, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    new, total, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    if fit(q, k, v) and v.shape[-1] <= LARGEST_HEAD:
        if new == 1 and not torch.is_grad_enabled():
            return attend_one([(q, k, None, Reach())], v)[0]
        return Attention.run(q, k, v, None, None, Reach())[0]
    if group > 1 and new > 1:  # in fp32, CUDA's only kernel for shared heads holds all the scores at once
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    if new <= QUERY_BLOCK or (new == total and not (q.is_mps and new > 4096)):
        return differentiable(plain, q, k, v)
    # A mask, or attention on MPS, would grow with the square of the length.
    blocks, ends = (
        q.split(QUERY_BLOCK, dim=1),
        range(total - new + QUERY_BLOCK, total + QUERY_BLOCK, QUERY_BLOCK),
    )
    return torch.cat(
        [differentiable(plain, b, k[:, :end], v[:, :end]) for b, end in zip(blocks, ends, strict=True)],
        dim=1,
    )


def _banded_attention(plain: Plain, o: Any) -> Tensor:
    """Attend to each band alone, and merge them."""
    biases = [band.bias for band in o.bands if band.bias is not None]
    if o.score_mod or o.v.shape[-1] > LARGEST_HEAD or not fit(*o.queries, *o.keys, o.v, *biases):
        return plain(o)
    decoding = o.queries[0].shape[1] == 1 and not torch.is_grad_enabled()
    together, parts = [], []
    for q, k, band in zip(o.queries, o.keys, o.bands, strict=True):
        reach = Reach(band.start, band.stop, band.since, band.until)
        if not decoding:
            out, log_sum = Attention.run(q, k, o.v, band.bias, o.key_bias, reach)
        elif band.damping is None:  # the kernel for one query merges such bands itself
            together.append((q, k, band.bias, reach))
            continue
        else:
            out, log_sum = attend_one([(q, k, band.bias, reach)], o.v, o.key_bias)
        parts.append((out, log_sum if band.damping is None else log_sum / band.damping[:, None]))
    if together:
        parts.insert(0, attend_one(together, o.v, o.key_bias))
    return merged(parts)
