"""Compile the kernels for this machine, once, and load them."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from minigpt.support.errors import note
from minigpt.support.files import cache_folder

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
FLAGS = ["-O3", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]


@functools.cache
def library() -> ctypes.CDLL | None:
    """Return the kernels, or None where they cannot be built. Plain torch then does the same work."""
    if sys.platform != "linux":  # elsewhere a second OpenMP runtime would clash with torch's
        return None
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    try:
        return ctypes.CDLL(str(_built(compiler)))
    except subprocess.CalledProcessError:
        cause = f"{compiler[0]} failed"
    except OSError as error:
        cause = str(error)
    note(f"The CPU kernels could not be built ({cause}). Using plain torch, which is slower.")
    return None


def _built(compiler: list[str]) -> Path:
    """Return the compiled file. It is named by its own hash, so that a damaged one is never loaded."""
    # The folder is named by the processor as well as the sources, since unlike machines may share a cache.
    target = " ".join([platform.machine(), cpu_features(), *FLAGS])
    folder = cache_folder() / "kernels" / _hash(target.encode(), *map(Path.read_bytes, SOURCES))
    for path in folder.glob("*.so"):
        if path.stem == _hash(path.read_bytes()):
            return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "kernels.so")
        units = [source for source in SOURCES if source.suffix == ".c"]
        subprocess.run([*compiler, *FLAGS, *units, "-o", path, "-lm"], check=True, capture_output=True)
        # The move is atomic, for two processes that start together.
        return path.replace(folder / f"{_hash(path.read_bytes())}.so")


def _hash(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def cpu_features() -> str:
    """Return the line of /proc/cpuinfo that lists the processor's instructions, if there is one."""
    if sys.platform != "linux":
        return ""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
