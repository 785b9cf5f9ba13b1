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
    """None where they cannot be built. The plain torch operations then do the same work."""
    if sys.platform != "linux":  # elsewhere a second OpenMP runtime would clash with torch's
        return None
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    try:
        folder = cache_folder() / "kernels" / _fingerprint()
        whole = (path for path in folder.glob("*.so") if path.name == _name(path))
        return ctypes.CDLL(str(next(whole, None) or _compile(compiler, folder)))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = f"{compiler[0]} failed" if isinstance(error, subprocess.CalledProcessError) else error
        note(f"The CPU kernels could not be built ({cause}). Using plain torch, which is slower.")
        return None


def _compile(compiler: list[str], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / "kernels.so"
        units = [str(source) for source in SOURCES if source.suffix == ".c"]
        subprocess.run([*compiler, *FLAGS, *units, "-o", str(built), "-lm"], check=True, capture_output=True)
        return built.replace(folder / _name(built))  # atomic, for two processes that start together


def _name(library: Path) -> str:
    """From its content, so that a damaged one is never loaded."""
    return f"{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def cpu_features() -> str:
    if sys.platform != "linux":
        return ""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def _fingerprint() -> str:
    """Of the sources and the processor, since unlike machines may share one cache folder."""
    identity = " ".join([platform.machine(), cpu_features(), *FLAGS]).encode()
    return hashlib.sha256(identity + b"".join(source.read_bytes() for source in SOURCES)).hexdigest()[:16]
