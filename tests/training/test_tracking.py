import socket
import sys
import types

import pytest
from support import undo_last_save

import minigpt
from minigpt.runs.folder import read_metrics


def test_the_real_client_gets_config_group_metrics_and_one_id(tiny, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    seen, finish = [], wandb.Run.finish

    def look_then_finish(remote, **options):
        seen.append((remote.id, remote.group, remote.config["pos"], remote.summary["val_bpb"], remote.step))
        finish(remote, **options)

    monkeypatch.setattr(wandb.Run, "finish", look_then_finish)
    run = minigpt.train(**tiny, wandb=True, wandb_group="study", save_every=10, out=tmp_path / "run")
    undo_last_save(run.folder)
    minigpt.train(resume=True, out=run)
    wandb.teardown()
    assert seen == 2 * [(run.record.id, "study", "rope", run.summary["val_bpb"], 20)]
    assert all(b"grad_norm" in file.read_bytes() for file in run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert list(run.folder.glob("wandb/offline-run-*/*.wandb"))


def test_the_callers_own_run_is_logged_to_and_left_open(tiny, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    with wandb.init(dir=tmp_path, config={"lr": "theirs"}) as theirs:
        runs = [minigpt.train(**tiny, wandb=True, seed=seed, out=tmp_path / str(seed)) for seed in (0, 1)]
        assert wandb.run is theirs
        theirs.log({"afterwards": 1})
        assert (theirs.step, theirs.config["lr"], theirs.config["pos"]) == (41, "theirs", "rope")
        assert theirs.summary["val_bpb"] == runs[1].summary["val_bpb"]
    wandb.teardown()


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_training_finishes_when_wandb_raises(failing, tiny, tmp_path, monkeypatch, capsys):
    def call(name):
        def function(*args, **kwargs):
            if name == failing:
                raise RuntimeError("no API key")
            return remote

        return function

    remote = types.SimpleNamespace(log=call("log"), finish=call("finish"), summary={})
    monkeypatch.setitem(
        sys.modules, "wandb", types.SimpleNamespace(run=None, init=call("init"), Settings=dict)
    )
    run = minigpt.train(**tiny, wandb=True, out=tmp_path)
    assert run.finished
    assert len(read_metrics(run.folder)) == 20
    assert capsys.readouterr().err.count("no API key") == 1


def test_a_run_that_diverges_is_shown_as_failed(tiny, tmp_path, monkeypatch):
    codes = []
    remote = types.SimpleNamespace(
        log=lambda *a, **k: None, finish=lambda exit_code: codes.append(exit_code), summary={}
    )
    monkeypatch.setitem(
        sys.modules, "wandb", types.SimpleNamespace(run=None, init=lambda **k: remote, Settings=dict)
    )
    minigpt.train(**tiny, wandb=True, out=tmp_path / "sound")
    with pytest.raises(minigpt.UserError, match="diverged"):
        minigpt.train(**tiny, lr=1e6, wandb=True, out=tmp_path / "diverged")
    assert codes == [0, 1]


def test_local_work_opens_no_connection(tiny, tmp_path, monkeypatch):
    tried = []
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: tried.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **options: tried.append(address))
    minigpt.evaluate(
        minigpt.train(**tiny | {"tokenizer": "bpe", "vocab_size": 280}, out=tmp_path), lengths="1x"
    )
    assert tried == []
