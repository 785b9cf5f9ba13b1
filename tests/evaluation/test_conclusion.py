"""Who wins, and against what a gain is stated."""

import numpy as np
import pytest
from scipy import stats

import minigpt
from minigpt.measure.evaluation import comparison
from minigpt.measure.statistics import Totals, behind_best

ASKED = {"lengths": ["1x", "8x"], "max_tokens": 512}


def opening(results):
    return results.summary().splitlines()[0]


@pytest.mark.parametrize("gap", [0.0, 0.03, 0.06, 0.1, 0.2])
def test_a_rival_is_behind_just_when_students_paired_test_says_so(gap):
    random = np.random.default_rng(1)
    hard = random.normal(3, 1, 10)
    losses = [hard + random.normal(0, 0.05, 10), hard + gap + random.normal(0, 0.05, 10)]
    found = behind_best([Totals(8 * loss, np.full(10, 8)) for loss in losses])
    assert any(found) == (stats.ttest_rel(*losses).pvalue < 0.05)


def test_a_clear_winner_is_named(model):
    results = minigpt.evaluate(model, scalings=["linear", "window"], **ASKED)
    assert [row["behind_best"] for row in results["rows"]] == [False, True, False, False]
    assert "window has the best perplexity" in opening(results)


def test_rivals_within_the_noise_tie(model):
    results = minigpt.evaluate(model, scalings=["window", "window:size=15", "linear"], **ASKED)
    close = results["rows"][3]
    assert close["versus_low"] < 1 < close["versus_high"] and close["versus"] != 1
    assert "window:size=15" in opening(results) and " tie " in opening(results)
    assert "best" not in opening(results) and "linear" not in opening(results)


def test_one_document_gives_no_winner(model):
    results = minigpt.evaluate(model, text="The dog bit the man. " * 20, **ASKED)
    assert "no winner" in opening(results)
    assert {row["behind_best"] for row in results["rows"]} == {None}


def test_models_are_paired_by_document_too(model, learned_run):
    asked = {"lengths": "1x", "max_tokens": 512}
    results = minigpt.evaluate(model, minigpt.load(learned_run), model, **asked)
    assert [row["behind_best"] for row in results["rows"]] == [False, True, False]
    assert " tie " in opening(results)


def test_saved_results_have_a_winner_only_if_their_intervals_part(model, learned_run):
    good, poor = (
        minigpt.evaluate(m, lengths="1x", scalings="none") for m in (model, minigpt.load(learned_run))
    )
    for pair, verdict in (([poor, good], "b has the best"), ([good, good], "a and b tie")):
        assert verdict in comparison.conclusion(pair, comparison.side_by_side(pair, ["a", "b"]))


def test_a_saved_models_own_rows_are_told_apart_by_their_paired_ratios(model):
    saved = minigpt.evaluate(model, scalings=["linear", "window"], **ASKED)
    rows = [row | {"behind_best": None, "ppl_low": 1, "ppl_high": 99} for row in saved["rows"]]
    models = [saved | {"rows": rows}]
    assert "window has the best" in comparison.conclusion(models, comparison.side_by_side(models, ["a"]))


def test_scalings_or_models_that_answer_a_task_alike_tie(tmp_path):
    run = minigpt.train(data="task:copy", dim=16, heads=2, context=16, steps=2, out=tmp_path / "run")
    loaded = minigpt.load(run)
    assert " tie in accuracy" in opening(minigpt.evaluate(loaded, lengths="2x", scalings=["none", "yarn"]))
    assert " tie in accuracy" in opening(minigpt.evaluate(loaded, loaded, lengths="1x"))


def test_a_gain_is_stated_against_window_even_if_that_was_not_asked_for(model):
    alone = minigpt.evaluate(model, scalings="yarn", **ASKED)
    _, yarn, _, window = minigpt.evaluate(model, scalings=["yarn", "window"], **ASKED)["rows"]
    assert yarn["versus_window"] == pytest.approx(yarn["ppl"] / window["ppl"])
    assert yarn["versus_window_low"] < yarn["versus_window"] < yarn["versus_window_high"]
    assert alone["rows"][1]["versus_window"] == yarn["versus_window"]
    assert "than under window" in alone.summary() and "longest / window" in alone.summary()


def test_any_scheme_meets_window_but_a_model_with_its_own_scaling_does_not(tiny, rope_run, tmp_path):
    alibi = minigpt.train(**tiny | {"steps": 1}, pos="alibi", out=tmp_path / "alibi")
    tuned = minigpt.train(
        init_from=rope_run, context=32, rope_scaling="linear", steps=1, out=tmp_path / "tuned"
    )
    assert minigpt.evaluate(minigpt.load(alibi), **ASKED)["rows"][-1]["versus_window"]
    rows = minigpt.evaluate(minigpt.load(tuned), scalings=["linear", "window"], **ASKED)["rows"]
    assert {row["versus_window"] for row in rows} == {None}
