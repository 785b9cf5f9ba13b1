import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import load

from minigpt.model.transformer import Transformer
from minigpt.settings import ModelSettings

ROOT = Path(__file__).parents[1]
DEVICE = os.environ["MINIGPT_TEST_DEVICE"]  # pytest --device
VOCAB = 23
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
SCALINGS = [
    *("linear", "ntk", "dynamic", "yarn", "ntk-by-parts", "llama3", "rerope", "self-extend"),
    *("longrope:long=1/2/3/4,short=1/1/1.5/2", "logn", "yarn+logn", "rerope+logn", "self-extend+logn"),
    *("tempered", "tempered+logn:offset=3,window=5", "peaks", "peaks+logn:offset=3,window=2"),
    *("window", "window+logn:sinks=2,size=3"),
]


def random_model(**settings):
    """Every weight is large enough to matter, so that no mistake hides behind a zero."""
    shape = {"layers": 2, "heads": 2, "dim": 16, "context": 32}
    model = Transformer(ModelSettings(**shape | settings), VOCAB).eval()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model.to(DEVICE)


def random_ids(length, batch=2, seed=0):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def assert_close(actual, expected, within=1e-4):
    within = within if DEVICE == "cpu" else max(within, 1e-4)  # a GPU adds in no fixed order
    torch.testing.assert_close(actual, expected, atol=within, rtol=within, check_device=False)


def as_flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def undo_last_save(folder):
    """As if the run had been killed just before it."""
    for path in (
        folder / "summary.json",
        folder / "model.safetensors",
        max((folder / "checkpoints").iterdir()),
    ):
        path.unlink()


def weights_file(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def assert_same_weights(folder, other):
    """Bit for bit on a CPU."""
    assert weights_file(folder) == weights_file(other) or DEVICE != "cpu"
    assert_close(load(weights_file(folder)), load(weights_file(other)), within=1e-2)
