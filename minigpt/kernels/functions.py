"""The C kernels as autograd functions. C trusts its sizes, so every shape is settled here."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from minigpt.kernels.build import library

TILES = 4  # of tokens, that each thread holds the logits of
C_TYPES: dict[type, Any] = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_float}


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` lets `autograd.grad` return a wrong second derivative in silence."""

    def checked(ctx: Any, *gradients: Tensor) -> Any:
        if torch.is_grad_enabled() or not torch._C._has_storage(gradients[0]):
            raise RuntimeError(
                "minigpt's CPU kernels have no second derivatives (create_graph) or batched gradients. "
                "Set MINIGPT_KERNELS=0 in the environment, and plain torch computes them."
            )
        return backward(ctx, *gradients)

    return checked


class Kernel(Function):
    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """`apply`, without autograd's bookkeeping when there is no gradient. For one token it costs most."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(FunctionCtx(), *arguments)


class RMSNorm(Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        _expect(gain, x.shape[-1:])
        (x, rows), gain = _by_token(x), gain.contiguous()
        out = _empty_like(x)
        _call("rms_norm", x, gain, out, *rows, float(eps))
        ctx.save_for_backward(x, gain)
        ctx.sizes = (*rows, float(eps))
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        d_x, d_gain = _empty_like(x), gain.new_zeros(64, len(gain))
        _call("rms_norm_backward", x, gain, d_out.contiguous(), d_x, d_gain, len(d_gain), *ctx.sizes)
        return d_x, d_gain.sum(dim=0), None


class Rotate(Kernel):
    """`Rotation` has checked the shapes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
        ctx.turn = (cos.contiguous(), sin.contiguous(), bool(adjacent))
        return Rotate._turn(x, 1.0, *ctx.turn)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        return Rotate._turn(d_out, -1.0, *ctx.turn), None, None, None

    @staticmethod
    def _turn(x: Tensor, direction: float, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
        (x, rows), out = _by_token(x), _empty_like(x)
        _call("rotate", x, cos, sin, out, *rows, x.shape[1], adjacent, direction)
        return out


class SwiGLU(Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x, dim = x.contiguous(), x.shape[-1] // 2
        out = x.new_empty(*x.shape[:-1], dim)
        _call("swiglu", x, out, out.numel() // dim, dim)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,), dim = ctx.saved_tensors, d_out.shape[-1]
        d_x = torch.empty_like(x)
        _call("swiglu_backward", x, d_out.contiguous(), d_x, d_out.numel() // dim, dim)
        return d_x


class Reach(NamedTuple):
    """The keys from `start` to before `stop` tokens back, at places from `since` to before `until`."""

    start: int = 0
    stop: int | None = None
    since: int = 0
    until: int | None = None

    def among(self, keys: int) -> tuple[int, int, int, int]:
        return *_within(self.start, self.stop, keys), *_within(self.since, self.until, keys)


class Attention(Kernel):
    """Attention to the keys within reach, and each query's log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, key_bias: Tensor | None, reach: Reach
    ) -> tuple[Tensor, Tensor]:
        (batch, queries, heads, dim), (_, keys, key_heads, _) = q.shape, k.shape
        _expect(k, (batch, max(keys, queries), math.gcd(heads, key_heads), dim))
        _expect(v, k.shape)
        start, stop, *_ = bounds = reach.among(keys)
        margin = tile_size()
        band = slice(margin + start, margin + stop)
        table = q.new_full((heads, keys + 2 * margin), -math.inf)
        table[:, band] = 0 if bias is None else bias[:, start:stop]

        q, k, v = q.contiguous(), k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
        if key_bias is not None:
            _expect(key_bias, (batch, keys, heads))
            key_bias = key_bias.double().mT.contiguous()
        out, log_sum = torch.empty_like(q), q.new_empty(batch, queries, heads)
        shape = torch.tensor([batch, queries, keys, heads, key_heads, dim, *bounds], device="cpu")
        _call("attention", q, k, v, table, key_bias, out, log_sum, shape)
        ctx.save_for_backward(q, k, v, table, key_bias, out, log_sum, shape)
        ctx.bias = None if bias is None else (bias.shape[1], slice(start, stop), band)
        return out, log_sum

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor, d_log_sum: Tensor) -> tuple[Tensor | None, ...]:
        *saved, shape = ctx.saved_tensors
        q, k, _, table, key_bias, _, _ = saved
        d_q, (d_k, d_v) = torch.empty_like(q), k.new_empty(2, *k.transpose(1, 2).shape)
        d_table = table.new_zeros(len(q), *table.shape) if ctx.needs_input_grad[3] else None
        d_key_bias = torch.zeros_like(key_bias) if ctx.needs_input_grad[4] else None
        gradients = (d_out.contiguous(), d_log_sum.contiguous(), d_q, d_k, d_v, d_table, d_key_bias)
        if _call("attention_backward", *saved, *gradients, shape):
            raise MemoryError
        d_bias = None
        if d_table is not None:
            width, distances, band = ctx.bias
            d_bias = table.new_zeros(len(table), width)
            d_bias[:, distances] = d_table.sum(dim=0)[:, band]
        return d_q, d_k, d_v, d_bias, None if d_key_bias is None else d_key_bias.mT, None


def attend_one(
    passes: list[tuple[Tensor, Tensor, Tensor | None, Reach]], v: Tensor, key_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One query's attention and log-sum-exp over bands, each (q, k, bias, reach). No gradient."""
    (batch, _, heads, dim), (_, keys, key_heads, _) = passes[0][0].shape, v.shape
    _expect(v, (batch, keys, math.gcd(heads, key_heads), dim))
    v, out, log_sum = _by_batch(v), v.new_empty(batch, 1, heads, dim), v.new_empty(batch, 1, heads)
    for done, (q, k, bias, reach) in enumerate(passes):
        _expect(q, out.shape)
        _expect(k, v.shape)
        k = _by_batch(k)
        if bias is not None:  # a band's table may end where the band does
            bias = bias if bias.shape[1] >= keys else F.pad(bias, (0, keys - bias.shape[1]))
            bias = (bias if len(bias) == heads else bias.expand(heads, -1)).contiguous()
        if key_bias is not None:
            _expect(key_bias, (batch, keys, heads))
            by_distance = (key_bias - key_bias[:, -1:]).flip(1).mT.float()
            bias = (by_distance if bias is None else by_distance + bias[:, :keys]).contiguous()
        start, stop, since, until = reach.among(keys)
        # From a lone query, a key's place is a distance too.
        distances = _within(max(start, keys - until), min(stop, keys - since), keys)
        table = heads * (1 if key_bias is None else batch), 0 if bias is None else bias.shape[-1]
        sizes = (k.stride(0), v.stride(0), *table, batch, keys, heads, key_heads, dim, *distances)
        _call("attend_one", q.contiguous(), k, v, bias, out, log_sum, *sizes, done > 0)
    return out, log_sum


def cross_entropy(logits: Tensor, targets: Tensor, gradient: bool) -> Tensor:
    """Each row's loss. With `gradient`, that overwrites the logits, [rows, vocab]."""
    _expect(targets, logits.shape[:1])
    if not logits.is_contiguous() or int(targets.max()) >= logits.shape[1]:
        raise IndexError("the logits must be contiguous, and every target within the vocabulary")
    losses = logits.new_empty(len(logits))
    _call("cross_entropy", logits, targets.long().contiguous(), losses, *logits.shape, gradient)
    return losses


def output_loss(hidden: Tensor, weight: Tensor, targets: Tensor, gradients: bool) -> tuple[Tensor, ...]:
    """Each row's loss, and with `gradients` those of their sum, for `hidden` and for `weight`."""
    (vocab, dim), tile, tiles = weight.shape, tile_size(), TILES * torch.get_num_threads()
    _expect(hidden, (len(targets), dim))
    if int(targets.max()) >= vocab:
        raise IndexError("every target must be within the vocabulary")
    wide, hidden = -(-dim // tile) * tile, hidden.contiguous()
    losses, room = hidden.new_empty(len(hidden)), hidden.new_empty(tiles, tile, vocab + wide)
    d_x, d_table = (torch.empty_like(hidden), weight.new_zeros(vocab, wide)) if gradients else (None, None)
    sizes = (tiles, len(hidden), vocab, dim, wide)
    _call(
        "output_loss",
        hidden,
        weight.contiguous(),
        targets.long().contiguous(),
        losses,
        d_x,
        d_table,
        room,
        *sizes,
    )
    return (losses,) if d_x is None or d_table is None else (losses, d_x, d_table[:, :dim])


def _by_token(x: Tensor) -> tuple[Tensor, tuple[int, int, int, int]]:
    """x, and its (stride, tokens, heads, dim). A slice of q, k and v is not copied."""
    shape = x.shape
    if len(shape) != 4:
        return x.contiguous(), (shape[-1], x.numel() // shape[-1], 1, shape[-1])
    (batch, length, heads, dim), strides = shape, x.stride()
    if strides == (length * strides[1], strides[1], dim, 1):
        return x, (strides[1], batch * length, heads, dim)
    return x.contiguous(), (heads * dim, batch * length, heads, dim)


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _by_batch(x: Tensor) -> Tensor:
    """Contiguous within each sequence, as the filled part of a cache already is."""
    return x if x.stride()[1:] == (x.shape[2] * x.shape[3], x.shape[3], 1) else x.contiguous()


def _within(start: int, stop: int | None, keys: int) -> tuple[int, int]:
    stop = keys if stop is None else min(max(int(stop), 0), keys)
    return min(max(int(start), 0), stop), stop


def _expect(x: Tensor, shape: tuple[float, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"expected the shape {tuple(shape)}, not {tuple(x.shape)}")


def tile_size() -> int:
    """The tokens that a kernel takes at once: two vectors' worth."""
    return _library().tile_size()


def _library() -> ctypes.CDLL:
    loaded = library()
    assert loaded is not None, "ask kernels.fit first"
    return loaded


def _call(name: str, *arguments: Any) -> int:
    """Tensors go as pointers, and the number of threads goes last."""
    function = getattr(_library(), name)
    if function.argtypes is None:
        kinds = [C_TYPES.get(type(argument), ctypes.c_void_p) for argument in arguments]
        function.argtypes = [*kinds, ctypes.c_int64]
    plain = [a if a is None or type(a) in C_TYPES else a.data_ptr() for a in arguments]
    return function(*plain, torch.get_num_threads())
