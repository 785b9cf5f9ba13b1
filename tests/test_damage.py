"""Damage each file that we write. A command recovers, or gives a remedy that works. Never other numbers."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigpt
from minigpt import kernels
from minigpt.kernels import build
from minigpt.report import writing

SWEEP = """evaluate = { lengths = ["1x"], scalings = ["none"] }
probe = { probes = ["order"], samples = 2 }
[settings]
data = 'hf:text'
vocab_size = 270
layers = 1
dim = 16
context = 16
steps = 6
save_every = 3
eval_every = 3
"""
FILES = [
    *(
        f"out/runs/*/{name}"
        for name in ("config.json", "tokenizer.json", "model.safetensors", "summary.json")
    ),
    *(f"out/runs/*/{name}" for name in ("metrics.jsonl", "receipt.json", "checkpoints/*6.safetensors")),
    *(f"out/runs/*/{name}" for name in ("evaluations/*/results.json", "probes/*/results.json")),
    *(f"out/runs/*/{name}" for name in ("validation/tokens.*", "validation/offsets", "trained-on/*")),
    "out/defaults.json",
    *("out/runs/*/evaluations/*/receipt.json", "out/sweep.json", "out/results.json", "out/claims.json"),
    *("out/report.md", "cache/tokens/*/tokens.*", "cache/tokens/*/offsets", "cache/recipes/*/stores.json"),
    *("cache/recipes/*/tokenizer.json", "cache/downloads/*/splits.json", "cache/downloads/*/train/0.part"),
]


def next_digit(data, where):
    digits = [match.start() for match in re.finditer(rb"[0-8]", data[:2000])] or [0]
    at = digits[int(where * len(digits))]
    return data[:at] + bytes([(data[at] + 1) % 256]) + data[at + 1 :]


DAMAGE = {
    "deleted": lambda data, where: None,
    "cut": lambda data, where: data[: int(where * len(data))],
    "zeroed": lambda data, where: bytes(len(data)),
    "other JSON": lambda data, where: [b"{}", b"[]", b"null", b"7"][int(4 * where)],
    "a byte": lambda data, where: bytes(b ^ (i == int(where * len(data))) for i, b in enumerate(data)),
    "a digit": next_digit,
}


COMMANDS = {
    "resume": lambda run: minigpt.train(resume=True, out=run).summary["val_loss"],
    "evaluate": lambda run: minigpt.evaluate(
        run, lengths="2x", scalings="yarn", max_tokens=64, out="measured"
    )["rows"],
    "report": lambda run: numbers(minigpt.report("out", out="again")),
    "sweep": lambda run: numbers(Path(minigpt.sweep("study.toml", out="out", device="cpu")["report"])),
}


def numbers(page):
    """Without the learning curve, which is left out with a warning if metrics.jsonl has lost steps."""
    [found] = json.loads(page.with_name("results.json").read_bytes())["runs"]
    return found["summary"], sorted(json.dumps(m, sort_keys=True) for m in found["measurements"])


@pytest.fixture(scope="module")
def home(documents, tmp_path_factory):
    """A finished sweep and its cache, with a copy to restore them from. No plots are drawn, for speed."""
    folder = tmp_path_factory.mktemp("damage")
    with pytest.MonkeyPatch.context() as patch:
        kernels.library()  # from the shared cache
        patch.chdir(folder)
        patch.setenv("MINIGPT_CACHE", str(folder / "cache"))
        patch.setattr("minigpt.measure.evaluation.plots.draw_all", lambda results: {})
        patch.setattr("minigpt.measure.probes.probing._plots", lambda results: {})
        patch.setattr("minigpt.training.recorder.Recorder.draw_loss", lambda self: None)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "datasets")
        claims = json.dumps([dict.fromkeys(("id", "rule", "verdict", "parts"))])
        texts = {"claims.json": claims, "report.md": "A report", "results.csv": ""}
        patch.setattr(
            writing, "_files", lambda record: ({"results.json": record.model_dump_json()} | texts, [])
        )
        Path("text").mkdir()
        Path("text/train.txt").write_text(
            "\n".join(p.read_text("utf-8") for p in sorted(documents.iterdir())), "utf-8"
        )
        Path("study.toml").write_text(SWEEP)
        minigpt.sweep("study.toml", out="out", device="cpu")
        for name in ("out", "cache"):
            shutil.copytree(name, f"whole/{name}")
        [trained] = Path("out/runs").iterdir()
        yield trained, {name: command(trained) for name, command in COMMANDS.items()}


def follow_remedy(message, path, trained):
    if "train --resume --out" in message:
        COMMANDS["resume"](trained)
    elif re.search("Restore it from a copy|has no config.json|there is no (finished )?run", message):
        shutil.copy("whole" / path, path)
    else:
        assert re.search("Move (it|them) away|Delete its folder", message), message
        path.unlink(missing_ok=True)
        COMMANDS["sweep"](trained)


@pytest.mark.parametrize("pattern", FILES)
@settings(max_examples=int(os.environ.get("MINIGPT_DAMAGE_EXAMPLES", 3)), phases=["generate"])
@given(st.sampled_from(list(DAMAGE)), st.floats(0.001, 0.999), st.permutations(list(COMMANDS)))
def test_a_damaged_file(pattern, home, kind, where, order):
    trained, expected = home
    if pattern.endswith((".json", ".jsonl")) and "tokenizer" not in pattern and kind in ("a byte", "a digit"):
        kind = "cut"  # a schema cannot tell a changed digit from an edit
    for name in ("out", "cache"):
        shutil.rmtree(name)
        shutil.copytree(f"whole/{name}", name)
    for path in sorted(Path().glob(pattern)):
        damaged = DAMAGE[kind](path.read_bytes(), where)
        path.unlink()
        if damaged is not None:
            path.write_bytes(damaged)
    if "downloads" in pattern:  # or they are not read
        shutil.rmtree("cache/tokens")
    if "checkpoints" in pattern:
        (trained / "summary.json").unlink()
        order = ["resume", *order]
    for name in order:
        try:
            with contextlib.redirect_stderr(io.StringIO()) as said:
                found = COMMANDS[name](trained)
        except minigpt.UserError as error:  # status 2
            follow_remedy(str(error), path, trained)
            found = COMMANDS[name](trained)
        assert found == expected[name], said.getvalue()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")
def test_a_kernel_library_that_is_cut_short_is_built_again(tmp_path, monkeypatch):
    whole = Path(kernels.library()._name)
    cut = tmp_path / whole.relative_to(whole.parents[2])
    cut.parent.mkdir(parents=True)
    cut.write_bytes(whole.read_bytes()[:5000])
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path))
    # Compiling takes ten seconds, so a copy of its result stands in for it.
    monkeypatch.setattr(
        subprocess, "run", lambda words, **_: shutil.copy(whole, words[words.index("-o") + 1])
    )
    assert build.library.__wrapped__().tile_size()
    assert cut.read_bytes() == whole.read_bytes()
