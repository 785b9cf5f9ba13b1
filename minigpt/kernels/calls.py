"""How Python calls a C kernel. C trusts the sizes that it is given, so callers check their shapes first."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from minigpt.kernels.build import library

C_TYPES: dict[type, Any] = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_float}


def call(name: str, *arguments: Any) -> int:
    """Call the C function of this name. Tensors go as pointers, and the number of threads goes last."""
    function = getattr(library(), name)
    if function.argtypes is None:  # the first call settles the types
        function.argtypes = [C_TYPES.get(type(x), ctypes.c_void_p) for x in (*arguments, 0)]
    values = [x if x is None or type(x) in C_TYPES else x.data_ptr() for x in arguments]
    return function(*values, torch.get_num_threads())


def tile_size() -> int:
    """Return how many tokens a kernel takes at once: two SIMD vectors' worth."""
    kernels: Any = library()
    return kernels.tile_size()


def expect_shape(x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"expected the shape {tuple(shape)}, not {tuple(x.shape)}")


class Kernel(Function):
    """An autograd function whose two passes are C kernels. A name such as `d_x` is the gradient of x."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """Do as `apply`, but skip autograd's bookkeeping if possible. That is most of one token's cost."""
        if torch.is_grad_enabled():
            return cls.apply(*arguments)
        return cls.forward(FunctionCtx(), *arguments)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a backward pass refuse to be differentiated.

    torch's own `once_differentiable` lets `autograd.grad` return a wrong second derivative in silence.
    """

    def checked(ctx: Any, *gradients: Tensor) -> Any:
        if torch.is_grad_enabled() or not torch._C._has_storage(gradients[0]):
            raise RuntimeError(
                "minigpt's CPU kernels have no second derivatives (create_graph) or batched gradients. "
                "Set MINIGPT_KERNELS=0 in the environment, and plain torch computes them."
            )
        return backward(ctx, *gradients)

    return checked
