from minigpt.bench import speed
from minigpt.settings import ModelSettings
from minigpt.training import hardware


def test_the_benchmarks_run_and_a_cpu_with_bf16_units_gets_rows_in_bf16(monkeypatch):
    monkeypatch.setattr(speed, "SHAPE", ModelSettings(layers=1, dim=16, heads=2, context=8))
    monkeypatch.setattr(speed, "PRODUCTS", [(8, 8, 8)])
    monkeypatch.setattr(speed.Product, "__call__", lambda self: speed.F.linear(self.x, self.weight))
    monkeypatch.setattr(hardware, "has_bf16_units", lambda: True)
    rows = speed.step(rounds=1, compiled=False)["rows"]
    assert {"minigpt", "minigpt, bf16", "transformers Qwen3, bf16", "minigpt, plain torch"} <= rows.keys()
    assert "rope, auto" in speed.describe_attention(speed.attention(length=16, rounds=1))
    assert "fox" in speed.describe_decode(speed.decode(prompt_tokens=2, new_tokens=2, rounds=1))
