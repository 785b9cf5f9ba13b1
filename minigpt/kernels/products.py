"""Matrix products, and their precision."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from minigpt.kernels.build import cpu_features


class Products:
    """How a CPU multiplies matrices at present. `precision` sets it."""

    in_bf16 = False


@functools.cache
def has_bf16_units() -> bool:
    """Say whether the CPU has instructions for bf16, which only Linux tells us.

    Zen 4 and later have them, Xeons from Cooper Lake on, and Graviton 3.
    """
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", cpu_features()))


@contextmanager
def precision(device: torch.device, bf16: bool) -> Iterator[None]:
    """Multiply matrices in bf16 within this block, if `bf16` is set.

    A GPU uses autocast. On a CPU that would rule out our fp32 kernels, so there the products alone are cast.
    """
    before = Products.in_bf16
    Products.in_bf16 = bf16 and device.type == "cpu"
    try:
        if bf16 and device.type != "cpu":
            with torch.autocast(device.type, torch.bfloat16):
                yield
        else:
            yield
    finally:
        Products.in_bf16 = before


def operand(x: Tensor) -> Tensor:
    """Return x in the precision of the products. One that is used in several is then cast only once."""
    if torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    if Products.in_bf16:
        return x.bfloat16()
    return x


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b. Without bf16 units torch is very slow, so the same values are then multiplied in fp32."""
    if not Products.in_bf16:
        return a @ b
    a, b = a.bfloat16(), b.bfloat16()
    if has_bf16_units():
        return a @ b
    return (a.float() @ b.float()).bfloat16()
