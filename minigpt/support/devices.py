"""Where to compute, and in what precision."""

import ctypes
import importlib.util
import os
import random
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch

from minigpt.support.errors import UserError, warn

UNSOUND_MPS = "attention on MPS can be silently wrong before torch 2.13."  # pytorch 181133, 195910


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "auto":
        name = _best_device()
    elif name == "mps" and torch.backends.mps.is_available() and not _mps_is_sound():
        warn(f"{UNSOUND_MPS} Upgrade torch, or use --device cpu.")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"unknown device {name!r}. Give --device auto, cpu, cuda, cuda:N or mps.")
    device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    no_cuda = device.type == "cuda" and device.index >= torch.cuda.device_count()
    if no_cuda or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise UserError(f"torch finds no device {device} on this machine. Use --device cpu.")
    return device


def _mps_is_sound() -> bool:
    return [int(number) for number in torch.__version__.split(".")[:2]] >= [2, 13]


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        if _mps_is_sound():
            return "mps"
        warn(f"{UNSOUND_MPS} Using the CPU. Upgrade torch to use the GPU.")
    elif shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        warn(
            f"this machine has an NVIDIA driver, but torch, built {build}, can use no GPU. Using the CPU. "
            "Install the build for the CUDA that nvidia-smi shows (see the README), or pass --device cpu."
        )
    return "cpu"


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Dropout, and whatever a user's scheme draws from torch, numpy or Python, follows from the key alone."""
    seed, states = hash(key), (random.getstate(), np.random.get_state())
    gpus = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
        (torch if gpus else torch.default_generator).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def compiles(choice: str, device: torch.device) -> bool:
    """On a CPU the kernels are quicker than compiled code, and need no minute of warming up."""
    has_compiler = any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "cl"))
    if choice == "on" and not has_compiler:
        warn("--compile on needs a C++ compiler, and none was found. Training without compilation.")
    if choice == "auto":
        return has_compiler and device.type == "cuda" and importlib.util.find_spec("triton") is not None
    return has_compiler and choice == "on"


def free_memory(device: torch.device) -> int:
    """In bytes. A container's limit and `ulimit` count, as well as the machine's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup") / name
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit))
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (cap := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, cap - taken)
    return free


def require_memory(needed: float, device: torch.device, purpose: str, remedy: str) -> None:
    if needed > (free := free_memory(device)):
        raise UserError(
            f"{purpose} needs about {needed / 1e9:,.1f} GB of memory, "
            f"and {device} has {free / 1e9:,.1f} GB free. {remedy}"
        )


def reuse_freed_memory() -> None:
    """By default glibc hands large blocks back to the system, and every step pays to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 512 << 20)
