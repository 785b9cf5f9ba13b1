"""Other machines, by their causes."""

import shutil

import pytest
import torch
from torch.torch_version import TorchVersion

from minigpt.support.devices import pick_device


@pytest.fixture(autouse=True)
def no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("version", "chosen"), [("2.9.1", "cpu"), ("2.12.1+cpu", "cpu"), ("2.13.0", "mps")])
def test_auto_takes_mps_only_where_its_attention_is_right(version, chosen, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert pick_device("auto").type == chosen
    assert ("2.13" in capsys.readouterr().err) == (chosen == "cpu")


@pytest.mark.parametrize("driver", [None, "nvidia-smi"])
def test_a_gpu_that_torch_cannot_use_gets_a_warning(driver, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(shutil, "which", lambda name: driver)
    assert pick_device("auto").type == "cpu"
    assert ("can use no GPU" in capsys.readouterr().err) == bool(driver)
