"""What whole processes cost: peak memory, start-up, and preparing text."""

import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from minigpt import data
from minigpt.settings import DataSettings, Settings
from minigpt.support.tables import table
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


def memory(lengths: tuple[int, ...] = LENGTHS, cases: tuple[str, ...] = CASES) -> dict:
    """Peak memory of a whole process that scores one long window."""
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        return {case: {n: pool.submit(_score_window, case, n).result() for n in lengths} for case in cases}


def describe_memory(measured: dict) -> str:
    rows = [
        [case, *(f"{peak:,.0f} MB" for peak in by_length.values())] for case, by_length in measured.items()
    ]
    return table(["tokens", *(f"{length:,}" for length in next(iter(measured.values())))], rows)


def _score_window(case: str, length: int) -> float:
    import torch  # here, since preparing text is measured without it

    from minigpt.bench.models import variants
    from minigpt.model.loss import token_losses
    from minigpt.support.devices import reuse_freed_memory

    reuse_freed_memory()
    torch.set_grad_enabled(False)
    model, ids = variants(2)[case], torch.randint(Settings().vocab_size, (1, length + 1))
    token_losses(model, model.hidden(ids[:, :-1]), ids[:, 1:])
    return peak_bytes() / 1e6


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    elif sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def startup(rounds: int = 7) -> dict:
    """From launch to the first step of the default run, with a warm cache, beside `import torch`."""

    def launch(*arguments: str) -> None:
        subprocess.run([sys.executable, "-c", *arguments], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as scratch:
        folders = (str(Path(scratch) / str(number)) for number in itertools.count())
        contestants = {
            "import torch": lambda: launch(IMPORT_TORCH),
            "train --help": lambda: launch(HELP),
            "train, to its first step": lambda: launch(FIRST_STEP, next(folders)),
        }
        return interleaved(dict(contestants), rounds)


def describe_startup(measured: dict) -> str:
    rows = [[name, f"{s:.2f}", f"{s / measured['import torch']:.2f}"] for name, s in measured.items()]
    return table(["", "seconds", "relative to import torch"], rows)


def prepare(sizes_mb: Sequence[float] = (100, 1000)) -> dict[float, dict[str, float]]:
    """How the time and memory that preparing a corpus takes grow with its size."""
    results = {}
    for size in sizes_mb:
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder) / "text.txt"
            _write_synthetic_text(text, round(size * 1e6))
            # A fresh process, since the peak memory of a process never comes down.
            child = subprocess.run(
                [sys.executable, "-m", "minigpt.bench.resources", str(text)],
                cwd=Path(__file__).parents[2],
                env={**os.environ, "MINIGPT_CACHE": str(Path(folder) / "cache")},
                stdout=subprocess.PIPE,
                check=True,
            )
            results[size] = json.loads(child.stdout)
    return results


def describe_prepare(measured: dict[float, dict[str, float]]) -> str:
    rows = [[f"{mb:,} MB", f"{row['seconds']:.0f}", f"{row['peak_mb']:.0f}"] for mb, row in measured.items()]
    return table(["text", "seconds", "peak MB"], rows)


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


def _prepare_once(path: str) -> dict[str, float]:
    started, cpu_started = time.perf_counter(), time.process_time()
    corpus = data.prepare(DataSettings(data=path))
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "peak_mb": peak_bytes() / 1e6,
        "tokens": len(corpus.train.tokens) + len(corpus.val.tokens),
    }


if __name__ == "__main__":
    print(json.dumps(_prepare_once(sys.argv[1])))
