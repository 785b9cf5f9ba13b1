"""What whole processes cost: peak memory, start-up, and preparing text."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np

from minigpt import data
from minigpt.bench import Figures
from minigpt.settings import DataSettings
from minigpt.support.timing import interleaved

LENGTHS = (256, 8192, 16_384, 32_768)
CASES = ("rope", "alibi", "t5", "fox", "rope, rerope+logn", "rope, self-extend")
# Each ends with os._exit, so that tidying up is not timed.
IMPORT_TORCH = "import os, torch; os._exit(0)"
HELP = "from minigpt.cli import main; main(['train', '--help'])"
FIRST_STEP = """
import os, sys
from minigpt.cli import main
from minigpt.data import sampler
sampler.batch = lambda *arguments: os._exit(0)  # a step begins by drawing its batch
sys.exit(main(['train', '--out', sys.argv[1]]))
"""
LEXICON_WORDS = 1_000_000
ZIPF_EXPONENT = 1.1
WORDS_A_LINE = 100


def memory() -> Figures:
    """The peak memory of a whole process that scores one long window, in MB."""
    return {
        case: {f"{length:,} tokens": _in_a_new_process(_score_window, case, length) for length in LENGTHS}
        for case in CASES
    }


def _in_a_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the function in a process of its own, since the peak memory of a process never comes down."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _score_window(case: str, length: int) -> float:
    import torch  # here, since preparing text is measured without it

    from minigpt.bench.models import VOCAB, variants
    from minigpt.model.loss import token_losses
    from minigpt.support.devices import reuse_freed_memory

    reuse_freed_memory()
    torch.set_grad_enabled(False)
    model = variants(2)[case]
    ids = torch.randint(VOCAB, (1, length + 1))
    token_losses(model, model.hidden(ids[:, :-1]), ids[:, 1:])
    return peak_bytes() / 1e6


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    elif sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def startup(rounds: int = 7) -> Figures:
    """From launch to the first step of the default run, with a warm cache, beside `import torch`."""

    def launch(*arguments: str) -> None:
        subprocess.run([sys.executable, "-c", *arguments], check=True, capture_output=True)

    with TemporaryDirectory() as scratch:
        contestants = {
            "import torch": lambda: launch(IMPORT_TORCH),
            "train --help": lambda: launch(HELP),
            "train, to its first step": lambda: launch(FIRST_STEP, mkdtemp(dir=scratch)),
        }
        seconds = interleaved(contestants, rounds)
    return {
        name: {"seconds": taken, "relative to the first": taken / seconds["import torch"]}
        for name, taken in seconds.items()
    }


def prepare(sizes_mb: Sequence[float] = (100, 1000)) -> Figures:
    """How the time and memory that preparing a corpus takes grow with its size."""
    figures = {}
    for size in sizes_mb:
        with TemporaryDirectory() as folder:
            text = Path(folder, "text.txt")
            _write_synthetic_text(text, round(size * 1e6))
            figures[f"{size:,} MB"] = _in_a_new_process(_prepare_once, text)
    return figures


def _write_synthetic_text(path: Path, size: int) -> None:
    """Made-up words that follow Zipf's law, so that new ones keep turning up as they do in real text."""
    random = np.random.default_rng(0)
    ranks = np.arange(1, LEXICON_WORDS + 1)
    letters = random.integers(ord("a"), ord("z") + 1, (LEXICON_WORDS, 12), dtype=np.uint8)
    lengths = 2 + np.log(ranks) * 0.65  # the common words are the short ones
    letters[np.arange(12) >= lengths[:, None].astype(int)] = 0
    letters[:, -1] = ord(" ")
    cumulative = np.cumsum(ranks**-ZIPF_EXPONENT)
    with path.open("wb") as file:
        while file.tell() < size:
            words = letters[np.searchsorted(cumulative, random.uniform(0, cumulative[-1], 200_000))]
            words[::WORDS_A_LINE, -1] = ord("\n")
            file.write(words[words != 0].tobytes()[: size - file.tell()])


def _prepare_once(text: Path) -> dict[str, float]:
    os.environ["MINIGPT_CACHE"] = str(text.with_name("cache"))
    began = time.perf_counter()
    data.prepare(DataSettings(data=str(text)))
    return {"seconds": time.perf_counter() - began, "peak MB": peak_bytes() / 1e6}
