import json
import math
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import ROOT

import minigpt
from minigpt.cli import main
from minigpt.measure.probes import position
from minigpt.measure.probes.context import with_interval
from minigpt.measure.probes.pairs import given_pairs
from minigpt.probe_registry import PROBES, Probe

PAIRS = [("räv bit dog", "bit räv dog"), ('The "owl", fed', "fed, The owl")]


def test_every_probe_gives_a_table_json_and_a_figure(tiny, tmp_path, capsys):
    run = minigpt.train(**tiny | {"context": 128, "steps": 1}, out=tmp_path / "run")
    command = ["probe", str(run), "--lengths", "1x", "4x", "--scalings", "none", "yarn", "--samples", "1"]
    assert main([*command, "--probes", *PROBES]) == 0
    printed = capsys.readouterr().out
    [folder] = (run.folder / "probes").iterdir()
    assert {path.stem for path in folder.glob("*.png")} == set(PROBES)
    assert all(f"\n{name}: " in printed for name in PROBES)
    assert "yarn, factor 4" in printed

    assert main([*command, "--probes", "attention", "--json"]) == 0
    again, saved = json.loads(capsys.readouterr().out), json.loads((folder / "results.json").read_text())
    assert again["probes"]["attention"] == saved["probes"]["attention"]
    assert Path(again["folder"]) != folder
    for name, entry in PROBES.items():  # the registry names keys that the rows have
        assert all(
            {entry.headline, entry.item or "length"} <= set(row) for row in saved["probes"][name]["rows"]
        )


def test_no_float64_is_made_on_the_device(rope_run, monkeypatch):
    """Apple's GPUs have none. What `cpu` is called on has been on the device until then."""
    model, tokenizer = minigpt.load(rope_run)
    dtypes = set()
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: dtypes.add(tensor.dtype) or tensor)
    minigpt.probe((model, tokenizer), probes=list(PROBES), lengths="1x", samples=1)
    minigpt.inspect((model, tokenizer), "The dog", scalings="none", length=0)
    assert torch.float32 in dtypes and torch.float64 not in dtypes


def test_broken_weights_give_a_reason_in_place_of_numbers(rope_run):
    model, tokenizer = minigpt.load(rope_run)
    model.tokens.data.fill_(torch.nan)
    found = minigpt.probe((model, tokenizer), probes=["order", "position"], samples=1)["probes"]
    assert [findings["notes"] for findings in found.values()] == 2 * [["the model's output is not finite"]]


def test_a_probe_that_does_not_apply_does_not_stop_the_rest(learned_run):
    found = minigpt.probe(minigpt.load(learned_run), probes=["bands", "order"], samples=1)["probes"]
    assert [findings["applies"] for findings in found.values()] == [False, True]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'good,bad\nräv bit dog,bit räv dog\n"The ""owl"", fed","fed, The owl"\n'),
        ("a.tsv", 'Bad\tGood\r\nbit räv dog\träv bit dog\r\n\r\nfed, The owl\tThe "owl", fed \r\n'),
        (
            "a.jsonl",
            "\n".join(json.dumps({"sentence_good": a, "sentence_bad": b, "id": 1}) for a, b in PAIRS),
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_own_pairs_are_read_from_any_table(name, content, encoding, tmp_path):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert given_pairs(str(tmp_path / name), None) == PAIRS


def test_own_pairs_are_scored_in_any_language(rope_run, tmp_path):
    (tmp_path / "a.csv").write_text(
        "good,bad\nThe dog,犬犬犬\n犬犬犬,The dog\nThe owl,hTe low\n" + "x" * 40 + ",y", "utf-8"
    )
    found = minigpt.probe(rope_run, probes="pairs", pairs=tmp_path / "a.csv", out=tmp_path)["probes"]["pairs"]
    assert [(row["pairs"], row["accuracy"]) for row in found["rows"]] == [(3, 2 / 3)]
    assert "1 of 4 pairs" in found["notes"][0]


@pytest.mark.parametrize(
    ("flags", "content", "remedy"),
    [
        ("--probes recal", "", "Did you mean 'recall'"),
        ("--samples 0", "", "at least 1"),
        ("--distances 8 10", "", "that far apart"),
        ("--probes order --pairs FILE", "", "Add it to --probes"),
        ("--pairs nowhere.csv", "", "is not a table"),
        ("--pairs FILE", "left,right\na,b", "no column 'good'"),
        ("--pairs FILE", "good,bad\n", "has no pairs"),
        ("--pairs FILE", "good,bad\na,b\n,c", "line 3: both sentences"),
        ("--pairs FILE", "good,bad\na,a", "are the same"),
        ("--out FILE", "", "is a file"),
        ("--data task:copy", "", "has its own words"),
    ],
)
def test_bad_requests_are_refused(flags, content, remedy, rope_run, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(content)
    words = [word.replace("FILE", str(tmp_path / "a.csv")) for word in flags.split()]
    assert main(["probe", str(rope_run), *words]) == 2
    assert remedy in capsys.readouterr().err


def test_a_fine_tune_is_probed_as_it_was_trained(rope_run, tmp_path):
    tuned = minigpt.train(
        init_from=rope_run, context=32, rope_scaling="linear", steps=1, out=tmp_path / "tuned"
    )
    found = minigpt.probe(minigpt.load(tuned), probes="order", scalings=["linear", "yarn"], samples=1)
    rows = found["probes"]["order"]["rows"]
    assert {(row["scaling"], row["factor"]) for row in rows} == {("linear", 2), ("yarn", 8)}


@pytest.mark.parametrize(
    ("behind", "said"),
    [
        ([False, False, True], "Layers 0 and 1 tie"),
        ([True, False, True], "after layer 1"),
        ([None] * 3, "no layer"),
    ],
)
def test_position_names_a_best_layer_only_where_the_intervals_show_one(behind, said):
    rows = [{"layer": n, "error": error, "behind_best": behind[n]} for n, error in enumerate([3.1, 3, 9])]
    assert said in position.explain({"rows": rows, "blind_error": 16, "bins": 16}).meaning


def test_an_interval_is_students_over_documents():
    found = with_interval("gain", np.array([0.0, 2, 4, 6, 8, 12]), np.array([7, 7, 3, 3, 0, 0]))
    expected = stats.ttest_1samp([1, 5, 10], 0).confidence_interval()
    assert (found["gain_low"], found["gain_high"]) == pytest.approx(tuple(expected))


def test_a_dry_run_fits_a_short_table_and_counts_no_probe_that_does_not_apply(learned_run):
    tokens = {row["part"]: row["tokens"] for row in minigpt.probe(learned_run, dry_run=True)["plan"]}
    assert tokens["bands"] == 0 < tokens["order"]


def test_the_manuals_probe_needs_one_file_and_one_entry(rope_run, tmp_path, monkeypatch, blank_figures):
    module = types.ModuleType("guess")
    exec(
        re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/probes.md").read_text("utf-8"))[-1], vars(module)
    )
    monkeypatch.setitem(sys.modules, "minigpt.measure.probes.guess", module)
    monkeypatch.setitem(
        PROBES, "guess", Probe("Entropy of a guess", "entropy", ".2f", ("entropy",), by_length=True)
    )
    found = minigpt.probe(rope_run, probes="guess", samples=2, out=tmp_path / "probe")
    assert "less certain" in found.summary()
    frame = minigpt.results(tmp_path / "probe").query("source == 'guess'")
    assert list(frame.length) == [16, 32, 64] and frame.value.between(0, math.log(257)).all()
    assert "Entropy of a guess" in minigpt.report(tmp_path / "probe", out=tmp_path / "report").read_text(
        "utf-8"
    )
