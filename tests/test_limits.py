"""A request past a limit, or with a broken value, gets one message at once."""

import json
import os
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from support import as_flags

import minigpt
from minigpt.cli import main
from minigpt.data import TokenStore
from minigpt.measure import protocols
from minigpt.runs.checkpoints import read_tensors, write_tensors

HUNDRED = list(range(1, 101))
FILES = {
    "grid.toml": f"[grid]\nsteps = {HUNDRED}\nlayers = {HUNDRED}\nbatch_size = {HUNDRED}",
    "deep.toml": "steps = " + "[" * 5000 + "]" * 5000,
    "long.toml": "steps = " + "9" * 5000,
    "hex.toml": "steps = 0x" + "f" * 5000,
    "float.toml": "lr = 0x" + "f" * 5000,
    "deep/config.json": "[" * 5000 + "]" * 5000,
}


@pytest.fixture(scope="module")
def task_run(tmp_path_factory):
    return minigpt.train(data="task:copy", steps=1, device="cpu", out=tmp_path_factory.mktemp("task"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep grid.toml", "at most 10,000"),
        ("sweep smoke --jobs 1000000000", "--jobs must be at most"),
        ("probe RUN --samples 10000000", "--samples must be at most"),
        ("probe RUN --lengths 100000000 --probes passkey", "Lower --samples or --lengths"),
        ("generate RUN --max-new-tokens 100000000", "--max-new-tokens must be at most"),
        ("evaluate TASK --lengths 1000000", "Lower --lengths"),
        ("evaluate TASK --max-tokens 1000000000", "Lower --max-tokens"),
        (f"evaluate RUN --lengths {'9' * 5000}", "not a length"),
        (f"evaluate RUN --lengths {'9' * 400}x", "not a length"),
        (f"evaluate RUN --scalings rerope:window={10**400}", "window"),
        (f"train --steps {10**400}", "--steps must be at most"),
        (f"train --context {10**400}", "--context must be at most"),
        ("train --batch-size 100000000", "Lower --batch-size"),
        ("train --layers 10000000 --dim 2 --heads 1 --context 2", "GB of memory"),
        ("train --max-data-mb 1e305", "--max-data-mb"),
        ("train --config deep.toml", "nested"),
        ("train --config long.toml", "not valid TOML"),
        ("train --config hex.toml", "--steps must be at most"),
        ("train --config float.toml", "--lr"),
        ("evaluate deep", "damaged"),
        ("evaluate hf:deep", "damaged"),
    ],
    ids=lambda value: value[:40],
)
def test_it_is_refused(command, message, rope_run, task_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    assert main([{"RUN": str(rope_run), "TASK": str(task_run)}.get(w, w) for w in command.split()]) == 2
    assert message in capsys.readouterr().err


def test_only_the_windows_that_are_scored_are_made():
    store = TokenStore(np.zeros(0), np.array([0, 5_000_000]), "")
    tracemalloc.start()
    for windows in (protocols.sliding(store, 8, 1), protocols.same_targets(store, 8, 16, 1)):
        assert sum(window.scored for window in protocols.at_most(windows, 256)) == 256
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_a_name_that_is_not_utf8(tiny, documents, tmp_path, capsys):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    data = shutil.copytree(documents, odd / "text")
    assert main(["train", *as_flags(tiny | {"data": data, "out": odd / "run"})]) == 0
    for command in (
        ["evaluate", "--data", str(data), "--lengths", "1x"],
        ["probe", "--probes", "order"],
        ["generate"],
        ["inspect"],
    ):
        assert main([command[0], str(odd / "run"), *command[1:]]) == 0
    assert main(["report", str(odd / "run"), "--out", str(odd / "report")]) == 0
    assert main(["export", str(odd / "run"), "--out", str(odd / "hf")]) == 0
    assert main(["generate", f"hf:{odd / 'hf'}"]) == 2
    assert "Rename" in capsys.readouterr().err


def test_weights_that_are_not_finite(rope_run, tmp_path, capsys):
    folder = shutil.copytree(rope_run, tmp_path / "run")
    weights, facts = read_tensors(folder / "model.safetensors")
    write_tensors(folder / "model.safetensors", {name: w * torch.nan for name, w in weights.items()}, facts)
    assert main(["generate", str(folder)]) == 2
    assert "not finite" in capsys.readouterr().err
    for command in ("evaluate", "probe"):
        assert main([command, str(folder), "--json"]) == 0
        json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert main(["evaluate", str(folder)]) == 0
    assert "n/a: the model's output is not finite" in capsys.readouterr().out


def test_a_full_disk_names_the_file(rope_run, tmp_path, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert main(["report", str(rope_run), "--out", str(tmp_path)]) == 2
    assert str(tmp_path / "results.json") in capsys.readouterr().err.replace("\\\\", "\\")
