"""`minigpt.results`, the one frame of all that was measured."""

import cProfile
import math
import pstats
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from made_up import evaluation, run, saved
from support import ROOT

import minigpt
from minigpt.settings import EXECUTION, Settings

RELEASES = ROOT / "tests" / "releases"


@pytest.fixture(scope="module")
def measured(rope_run, tmp_path_factory):
    """A run's folder, with what `evaluate` and `probe` returned for it."""
    folder = tmp_path_factory.mktemp("results") / "mine"
    shutil.copytree(rope_run, folder, ignore=shutil.ignore_patterns("evaluations", "probes"))
    evaluated = minigpt.evaluate(folder, lengths=["1x", "2x"], scalings=["none", "yarn"], max_tokens=1024)
    probed = minigpt.probe(folder, probes="order", samples=4)
    return folder, evaluated, probed


def test_a_row_has_the_settings_of_its_run(measured, rope_run):
    frame = minigpt.results(measured[0])
    [row] = frame.query("source == 'validation' and metric == 'loss'").to_dict("records")
    assert row["value"] == pytest.approx(rope_run.summary["val_loss"], rel=1e-5)
    assert (row["run"], row["model"], row["seed"], row["steps"]) == ("mine", "rope", 0, 150)
    assert (row["data"], row["train_precision"]) == (Path(rope_run.settings.data).name, "auto")
    assert Settings.model_fields.keys() - EXECUTION <= row.keys()
    assert set(frame.scaling) == {"none", "yarn"}
    assert frame.value.notna().all()


def test_values_and_intervals_are_those_of_the_measurements(measured):
    folder, evaluated, probed = measured
    frame = minigpt.results([folder])

    def assert_same(source, metric, rows):
        found = frame[(frame.source == source) & (frame.metric == metric)]
        for column, key in (("value", metric), ("low", f"{metric}_low"), ("high", f"{metric}_high")):
            assert list(found[column]) == pytest.approx([row[key] for row in rows], rel=1e-5), key
        return found

    for metric in ("ppl", "bpb", "ratio"):
        found = assert_same("evaluate", metric, evaluated["rows"])
    assert list(zip(found.scaling, found.length, strict=True)) == [
        (row["scaling"], row["length"]) for row in evaluated["rows"]
    ]
    assert found.factor.iloc[-1] == 2 and found.fixed_factor.isna().all()
    assert set(zip(found.protocol, found.precision, strict=True)) == {("same-targets", "fp32")}

    shuffles = probed["probes"]["order"]["rows"]
    assert list(assert_same("order", "loss_change", shuffles).item) == [row["span"] for row in shuffles]

    losses = frame.query("source == 'evaluate' and metric == 'loss'")
    assert list(losses.low) == pytest.approx(
        [math.log(row["ppl_low"]) for row in evaluated["rows"]], abs=1e-5
    )


def test_a_fine_tune_has_its_own_scaling_and_its_parents_seed(tmp_path):
    parent = run(7)
    tuned = run(0, evaluation(yarn=(50, 60, 70)), parent=parent, rope_scaling="yarn", context=1024)
    frame = minigpt.results(saved(tmp_path, [tuned, parent]))
    assert set(zip(frame.model, frame.seed, frame.scaling, strict=True)) == {
        ("rope", 7, "none"),
        ("rope tuned at 1024, yarn", 7, "yarn"),
    }


def test_the_csv_of_a_report_is_the_frame():
    frame = minigpt.results(ROOT / "docs" / "study")
    stored = pandas.read_csv(ROOT / "docs" / "study" / "results.csv", low_memory=False)
    assert list(stored.columns) == list(frame.columns)
    # `item` mixes words with numbers, and so is read as text. An empty column has no type.
    columns = frame.dropna(axis="columns", how="all").columns.drop("item")
    pandas.testing.assert_frame_equal(stored[columns], frame[columns], check_dtype=False)


def test_folders_of_every_kind_and_release_are_read_without_torch(measured):
    kinds = ("finished", "finished/evaluations/*", "sweep", "report", "runs")
    folders = [measured[0], *(folder for kind in kinds for folder in RELEASES.glob(f"*/{kind}"))]
    code = (
        "import sys, minigpt, minigpt.study.claims\n"
        "assert all(len(minigpt.results(folder)) for folder in sys.argv[1:])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *folders], check=True, cwd=ROOT)


def test_the_work_grows_linearly_with_the_runs(tmp_path):
    """Calls are counted, since seconds depend on what else the machine does."""

    def calls(count):
        runs = [run(0, lr=1 / (number + 1), pos="mine") for number in range(count)]
        for one in runs:
            one.code_hash = "edited" if one is runs[0] else "first"
        folder = saved(tmp_path / str(count), runs)
        profile = cProfile.Profile()
        profile.runcall(minigpt.results, folder)
        return pstats.Stats(profile).total_calls

    calls(1)  # which imports and caches
    assert calls(200) < 4.2 * calls(50)
