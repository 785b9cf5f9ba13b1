import json

import torch

from minigpt.bench import resources, speed
from minigpt.cli import main
from minigpt.settings import ModelSettings

CPU = torch.device("cpu")


def test_a_cpu_with_bf16_units_gets_rows_in_both_precisions(monkeypatch):
    monkeypatch.setattr(speed, "CPU_MODEL", (ModelSettings(layers=1, dim=16, heads=2, context=8), 32))
    monkeypatch.setattr(speed, "CPU_PRODUCTS", [(8, 8, 8, 1)])
    monkeypatch.setattr(speed, "settled_precision", lambda *_: "bf16")
    rows = speed.step(CPU, compiled=False, rounds=1)
    assert {
        "minigpt, fp32",
        "minigpt, bf16",
        "transformers Qwen3, bf16",
        "minigpt, plain torch, fp32",
    } <= rows.keys()


def test_every_scheme_is_timed():
    assert speed.attention(CPU, length=16, rounds=1)["rope"]["relative to rope"] == 1
    assert {"fox", "rope, auto"} <= speed.decode(CPU, tokens=2, rounds=1).keys()


def test_the_command_prints_a_table_or_json(monkeypatch, capsys):
    figures = {"rope": {"256 tokens": 1234.5, "512 tokens": 1.0}}
    monkeypatch.setattr(resources, "memory", lambda: figures)
    assert main(["bench", "memory"]) == 0
    assert [cell.strip() for cell in capsys.readouterr().out.split("|")[-4:-1]] == ["rope", "1,234", "1.00"]
    assert main(["bench", "memory", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"memory": figures}
