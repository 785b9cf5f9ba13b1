import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import as_flags, assert_same_weights, undo_last_save

import minigpt
from minigpt.cli import main
from minigpt.runs import checkpoints
from minigpt.runs.checkpoints import latest_checkpoint
from minigpt.runs.folder import read_metrics
from minigpt.support.lock import sole_writer
from minigpt.training.recorder import Recorder


@pytest.fixture(scope="module")
def settings(tiny):
    return tiny | {"dropout": 0.1, "save_every": 5, "eval_every": 10}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return minigpt.train(**settings, out=tmp_path_factory.mktemp("unbroken"))


def assert_same_run(folder, unbroken):
    def record(folder):
        return [{key: row[key] for key in row if key != "seconds"} for row in read_metrics(folder)]

    assert_same_weights(folder, unbroken)
    assert [row["step"] for row in record(folder)] == list(range(1, 21))
    assert record(folder) == record(unbroken.folder) or unbroken.settings.device != "cpu"


def after_step(monkeypatch, step, action):
    log = Recorder.log
    monkeypatch.setattr(Recorder, "log", lambda self, row: (log(self, row), row["step"] == step and action()))


@pytest.mark.parametrize("number", [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGUSR2")])
def test_a_signal_saves_and_the_run_resumes_exactly(
    number, settings, unbroken, tmp_path, monkeypatch, capsys
):
    after_step(monkeypatch, 7, lambda: signal.raise_signal(number))
    assert main(["train", *as_flags(settings), "--out", str(tmp_path)]) == 128 + number
    assert "--resume" in capsys.readouterr().err
    assert latest_checkpoint(tmp_path).step == 7
    minigpt.load(tmp_path)
    assert "unfinished" in capsys.readouterr().err
    assert main(["train", "--resume", str(tmp_path)]) == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.cpu_only
def test_twenty_runs_killed_at_random_moments_resume_exactly(settings, unbroken, tmp_path):
    launcher, moments, reached = multiprocessing.get_context("forkserver"), random.Random(0), set()
    launcher.set_forkserver_preload(["minigpt.training.session"])
    for number in range(20):
        folder = tmp_path / str(number)
        arguments = settings | {"out": folder, "save_every": 1}  # so that many kills land in a save
        process = launcher.Process(target=minigpt.train, kwargs=arguments)
        process.start()
        step = moments.randrange(21)
        while process.is_alive() and not (folder.exists() and len(read_metrics(folder)) >= step):
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode in (-signal.SIGKILL, 0)
        reached.add(len(read_metrics(folder)))
        minigpt.train(**arguments, resume=True)
        assert_same_run(folder, unbroken)
    assert len(reached) > 3


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:-4] + b"oops", lambda data: b""]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "summary.json").unlink()
    newest = max((folder / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    minigpt.train(resume=True, out=folder)
    said = capsys.readouterr().err
    assert f"warning: {newest}" in said
    assert "at step 15 of 20" in said
    assert_same_run(folder, unbroken)


def test_damaged_weights_are_written_again(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "model.safetensors").write_bytes(b"\x80\x04not safetensors")
    with pytest.raises(minigpt.UserError, match="--resume"):
        minigpt.load(folder)
    minigpt.train(resume=True, out=folder)
    assert_same_run(folder, unbroken)


def test_a_full_disk_keeps_the_last_checkpoint(settings, unbroken, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        after_step(patch, 12, lambda: patch.setattr(checkpoints, "write_atomically", full))
        with pytest.raises(minigpt.UserError, match=r"disk is full.*--resume"):
            minigpt.train(**settings, out=tmp_path)
    assert latest_checkpoint(tmp_path).step == 10
    minigpt.train(resume=True, out=tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_divergence_stops_and_keeps_a_finite_checkpoint(settings, tmp_path):
    with pytest.raises(minigpt.UserError, match=r"diverged at step.*--lr"):
        minigpt.train(**settings | {"lr": 1e6, "save_every": 1}, out=tmp_path)
    assert all(weight.isfinite().all() for weight in latest_checkpoint(tmp_path).weights.values())


def test_divergence_in_the_last_step_is_no_finished_run(tiny, tmp_path):
    with pytest.raises(minigpt.UserError, match="diverged"):
        minigpt.train(**tiny | {"steps": 1}, lr=1e15, optimizer="adamw", out=tmp_path)


def test_changed_settings_are_shown(settings, unbroken):
    with pytest.raises(minigpt.UserError, match=r"--steps 30 \(it was 20\), --seed 1 \(it was 0\)"):
        minigpt.train(**settings | {"steps": 30, "seed": 1}, resume=True, out=unbroken)


def test_data_may_move_but_not_change(settings, documents, tmp_path):
    data = shutil.copytree(documents, tmp_path / "data")
    run = minigpt.train(**settings | {"data": data}, out=tmp_path / "run")
    moved = data.rename(tmp_path / "moved")
    undo_last_save(run.folder)
    assert minigpt.train(resume=True, out=run, data=moved).finished
    assert minigpt.train(resume=True, out=run).settings.data == str(moved)
    (moved / "00.txt").write_text("Something else.")
    with pytest.raises(minigpt.UserError, match="data has changed: the train split"):
        minigpt.train(resume=True, out=run, data=moved)


def test_nothing_is_overwritten(settings, unbroken, tmp_path, monkeypatch):
    with pytest.raises(minigpt.UserError, match="already holds a run"):
        minigpt.train(**settings, out=unbroken)
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(minigpt.UserError, match="not empty"):
        minigpt.train(**settings, out=tmp_path)
    monkeypatch.chdir(tmp_path)
    assert [minigpt.train(**settings).folder.name for _ in range(2)] == ["rope", "rope-2"]


def test_a_run_has_one_writer(unbroken):
    with sole_writer(unbroken.folder, "run"), pytest.raises(minigpt.UserError, match="another process"):
        minigpt.train(resume=True, out=unbroken)


def test_a_bare_resume_of_nothing_is_refused(tmp_path):
    with pytest.raises(minigpt.UserError, match="no run in"):
        minigpt.train(resume=True, out=tmp_path / "typo", device="cpu")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"format_version": 99}, "format_version 99.*Upgrade"),
        ({}, "damaged"),
        ({"model_type": "x"}, "hf:"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(minigpt.UserError, match=message):
        minigpt.load(tmp_path)


def test_compiled_and_uncompiled_runs_share_their_files(settings, tmp_path, monkeypatch):
    compile_ = torch.compile  # traced in full, but without the minutes that generating code takes
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_(f, backend="aot_eager", fullgraph=True, **options)
    )
    settings = settings | {"dropout": 0.0, "eval_every": 0, "layers": 1}
    plain = minigpt.train(**settings, out=tmp_path / "plain")
    folder = shutil.copytree(plain, tmp_path / "mixed")
    for compiling in ("on", "off"):
        undo_last_save(folder)
        loss = minigpt.train(resume=True, out=folder, compile=compiling).summary["val_loss"]
        assert loss == pytest.approx(plain.summary["val_loss"], abs=1e-4)
        assert minigpt.load(folder)[0].state_dict().keys() == minigpt.load(plain)[0].state_dict().keys()


def test_a_finished_run_is_left_as_it_is(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    before = {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
    minigpt.train(resume=True, out=folder, precision="bf16")
    assert {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()} == before


@pytest.mark.cpu_only
def test_a_run_resumes_on_the_device_that_it_was_given(unbroken, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)  # which `auto` would pick, and fail on
    assert minigpt.train(resume=True, out=unbroken).settings.device == "cpu"


def test_ctrl_c_saves_even_if_it_killed_the_reader_of_the_progress(settings, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        after_step(patch, 7, lambda: (os.close(reader), signal.raise_signal(signal.SIGINT)))
        assert main(["train", *as_flags(settings), "--out", str(tmp_path)]) == 130
    assert latest_checkpoint(tmp_path).step == 7


def test_another_runs_tokenizer_is_refused(unbroken, settings, tmp_path):
    other = minigpt.train(**settings | {"tokenizer": "char", "steps": 1}, out=tmp_path)
    shutil.copy(unbroken.folder / "tokenizer.json", other)
    with pytest.raises(minigpt.UserError, match="not the tokenizer"):
        minigpt.load(other)


def test_a_reader_that_has_left_costs_no_work(settings, unbroken, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        patch.setattr(sys, "stdout", pipe)
        start = Recorder.__init__
        patch.setattr(Recorder, "__init__", lambda *given: os.close(reader) or start(*given))
        assert main(["train", *as_flags(settings), "--out", str(tmp_path)]) == 0
    assert_same_run(tmp_path, unbroken)


def test_what_a_scheme_draws_follows_from_the_seed(tiny, tmp_path):
    @minigpt.register_scheme("noisy")
    class Noisy(minigpt.Scheme):
        def __init__(self, layout):
            super().__init__(layout)
            self.register_buffer("unsaved", torch.randn(layout.dim), persistent=False)

        def embed(self, x, positions):
            return (
                x + self.unsaved + torch.randperm(x.shape[-1]).to(x) / 16 + random.random() + np.random.rand()
            )

    settings, before = tiny | {"pos": "noisy", "seed": 1, "save_every": 5}, torch.get_rng_state()
    first = minigpt.train(**settings, out=tmp_path / "first")
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(1), random.random(), np.random.rand()
    undo_last_save(minigpt.train(**settings, out=tmp_path / "second").folder)
    assert_same_run(minigpt.train(resume=True, out=tmp_path / "second").folder, first)
    [row] = minigpt.evaluate(first, lengths="1x", protocol="chunks", device=tiny["device"])["rows"]
    assert row["loss"] == pytest.approx(first.summary["val_loss"])


def test_a_compiler_that_fails_means_eager_training(settings, unbroken, tmp_path, monkeypatch, capsys):
    def stub(graph, inputs):
        raise OSError("Python.h: No such file")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, backend=stub, **options))
    monkeypatch.setattr("minigpt.training.loop.compiles", lambda choice, device: True)
    assert_same_run(minigpt.train(**settings, out=tmp_path).folder, unbroken)
    assert "Python.h" in capsys.readouterr().err


def test_a_run_that_took_no_step_does_not_block_its_folder(settings, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("minigpt.training.loop.SummedLoss", None)
        minigpt.train(**settings | {"dim": 32}, out=tmp_path)
    assert_same_run(minigpt.train(**settings, out=tmp_path).folder, unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_that_will_be_deleted_stays_mapped(unbroken):
    checkpoint = latest_checkpoint(unbroken.folder)
    assert checkpoint.weights and str(unbroken.folder) not in Path("/proc/self/maps").read_text()


def test_the_defaults_of_this_device_train(tiny, tmp_path):
    """On CUDA, these are bf16 and torch.compile."""
    run = minigpt.train(**tiny | {"precision": "auto", "compile": "auto", "steps": 60}, out=tmp_path)
    assert run.summary["device"].startswith(tiny["device"])
    assert run.summary["val_loss"] < 3  # chance is ln 257 = 5.5


def test_a_weight_of_a_users_scheme_may_be_frozen_before_resuming(tiny, tmp_path):
    class Own(minigpt.Scheme):
        is_trained = True

        def __init__(self, layout):
            super().__init__(layout)
            self.gain = torch.nn.Parameter(torch.ones(1), requires_grad=self.is_trained)

    minigpt.register_scheme("own", Own)
    run = minigpt.train(**tiny | {"steps": 4}, pos="own", save_every=2, out=tmp_path / "run")
    undo_last_save(run.folder)
    Own.is_trained = False
    assert minigpt.train(resume=True, out=run).finished
