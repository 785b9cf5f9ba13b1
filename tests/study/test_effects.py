"""What a report says of each axis, on made-up results with a planted effect and with none."""

import itertools
import math
import re

import pytest
from made_up import SEEDS, evaluation, run, saved
from scipy import stats

import minigpt
from minigpt.report.answer import sentence
from minigpt.report.lines import comparable, paired_rows
from minigpt.study.arms import DEFAULTS, arms_of
from minigpt.study.effects import families

NOISE = (0.002, -0.003, 0.001)


def grid(loss, seeds=SEEDS, **axes):
    """Seeds differ far more than any effect, as real ones may, so only paired differences can show one."""
    cells = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    runs = []
    for (number, cell), seed in itertools.product(enumerate(cells), seeds):
        value = 4 + 0.3 * seed + loss(**cell) + number * NOISE[seed]
        runs.append(run(seed, evaluation(none=[math.exp(value)] * 3), loss=value, **cell))
        text = cell.get("data", "v") * 8
        runs[-1].hashes.validation = runs[-1].measurements[0]["data_hash"] = text
    return runs


def said(runs, baseline=None):
    [family] = families(arms_of(runs), baseline or {})
    return {effect.axis: sentence(effect) for effect in family.effects() if not effect.metric.where}


def report_on(runs, folder):
    return minigpt.report(saved(folder, runs)).with_name("report.md").read_text("utf-8").replace("\\", "")


def test_a_planted_effect_is_found_with_its_interval_and_an_idle_axis_is_not():
    runs = grid(
        lambda rope_theta, qk_norm: -0.1 * (rope_theta == 100), rope_theta=[100.0, 1e4], qk_norm=[True, False]
    )
    low, high = stats.ttest_1samp([-0.1 - 2 * noise for noise in NOISE], 0).confidence_interval()
    found = said(runs)
    assert found["rope_theta"] == (
        "100 wins. With 100, perplexity is 9.5% lower than with 10000 "
        f"({math.exp(low) - 1:+.1%} to {math.exp(high) - 1:+.1%})."
    )
    assert re.match("the data cannot tell (on from off|off from on)", found["qk_norm"])
    assert (
        "With 10000, perplexity is 11% higher than with 100 " in said(runs, {"rope_theta": 100})["rope_theta"]
    )


def test_one_seed_never_gives_a_winner():
    found = said(grid(lambda pos: 1.0 * (pos == "none"), seeds=[0], pos=["none", "rope"]))["pos"]
    assert found.startswith("rope is ahead, but with one seed the data cannot tell") and "(" not in found


def test_a_tie_at_the_top_and_an_interaction_are_told():
    tied = said(grid(lambda pos: {"none": 0.5, "t5": -0.001}.get(pos, 0), pos=["none", "rope", "t5"]))
    assert tied["pos"].startswith("the data cannot tell t5 from rope, and the other is worse")
    crossed = said(grid(lambda layers, heads: 0.2 * (layers == heads), layers=[2, 4], heads=[2, 4]))
    assert "depends on the other settings" in crossed["layers"]


def test_a_side_experiment_with_one_seed_is_no_baseline_and_widens_no_interval():
    def loss(pos, layers):
        return (0.1 if layers == 2 else 0.9) * (pos == "none")

    main = grid(loss, pos=["none", "rope"], layers=[2])
    side = grid(loss, seeds=[0], pos=["none", "rope"], layers=[DEFAULTS["layers"]])
    [family] = families(arms_of(side + main), {})
    assert family.baseline["layers"] == 2
    assert said(side + main)["pos"].startswith(said(main)["pos"])


@pytest.mark.usefixtures("blank_figures")
def test_the_schemes_are_ranked_under_each_other_setting_on_the_seeds_they_share(tmp_path):
    orders = {2: ["rope", "t5", "none"], 4: ["t5", "none", "rope"]}

    def loss(pos, layers):
        return orders[layers].index(pos)

    runs = grid(loss, pos=orders[2], layers=[2]) + grid(loss, seeds=[0], pos=orders[4], layers=[4])
    text = report_on(runs, tmp_path)
    for layers, order in orders.items():
        cells = (f"{pos} {math.exp(4 + rank + rank * NOISE[0]):.1f}" for rank, pos in enumerate(order))
        assert re.search(rf"\| {layers} +\| {', '.join(cells)}", text)


def test_a_setting_that_a_scheme_ignores_or_owns_does_not_break_the_pairs():
    runs = grid(lambda **cell: 0, rope_theta=[50.0, 500.0]) + grid(
        lambda **cell: 1, pos=["alibi"], pos_scale=[3.0]
    )
    assert said(runs).keys() == {"pos", "rope_theta"}
    assert said(runs)["pos"].startswith("rope wins")
    assert families(arms_of(runs), {})[0].scope("pos") == "with rope_theta 50"


def test_twins_from_an_earlier_release_do_not_dilute_an_effect():
    runs = grid(
        lambda pos, rope_theta: 0.2 * (pos == "rope" and rope_theta == 50),
        pos=["rope", "none"],
        rope_theta=[1e4, 50.0],
    )
    assert "22% higher" in said(runs)["rope_theta"]


@pytest.mark.usefixtures("blank_figures")
def test_results_on_another_text_never_pass_for_the_runs_own(tmp_path):
    runs = grid(lambda pos: 0, pos=["rope", "t5"])
    for one in runs:
        one.measurements[0] |= {"data": "other.txt", "data_hash": "o" * 8}
    text = report_on(runs, tmp_path)
    assert "At 1,024 tokens" not in text and "4×" not in text.partition("## Perplexity")[0]
    assert "as it was trained, on other.txt" in text


def test_tokenizers_are_compared_in_bits_per_byte():
    runs = [
        run(seed, loss=loss + NOISE[seed], vocab_size=size, tokenizer=str(size))
        for size, loss in ((4096, 4), (512, 3))
        for seed in SEEDS
    ]
    assert "bits per byte is 25% lower" in said(runs)["vocab_size"]


def test_a_band_is_as_narrow_as_the_paired_difference():
    [lines] = comparable(arms_of(grid(lambda pos: 0, pos=["rope", "t5"])), "evaluate")
    first, *_, last = paired_rows(lines, lines[0], "length", exp=False)
    low, high = stats.ttest_1samp(NOISE, 0).confidence_interval()
    assert first["mean_low"] is None
    assert last["mean_high"] - last["mean_low"] == pytest.approx(high - low)


@pytest.mark.parametrize(
    ("spread", "band"), [(0.3, "of the paired difference from rope"), (0.001, "of a line's own mean")]
)
@pytest.mark.usefixtures("blank_figures")
def test_bands_are_paired_unless_the_baseline_alone_is_noisy(tmp_path, spread, band):
    runs = [
        run(seed, evaluation(none=[50 * math.exp(seed * (0.3 if pos == "rope" else spread))] * 3), pos=pos)
        for pos in ("rope", "alibi", "t5", "fox")
        for seed in SEEDS
    ]
    caption = report_on(runs, tmp_path).partition("![perplexity")[2].split("\n\n")[1]
    assert caption.endswith(f"A band is the 95% interval {band}.")


def test_a_report_opens_with_the_answer_and_keeps_texts_apart(tmp_path):
    runs = grid(
        lambda qk_norm, **_: 0.2 * qk_norm,
        [0, 1],
        data=["a.txt", "猫.txt"],
        rope_theta=[100.0, 1e4],
        qk_norm=[True, False],
    )
    text = report_on(runs, tmp_path)
    opening = text.partition("![")[0]
    assert "vary in qk_norm (on, off), rope_theta (100, 10000) and the text (a.txt, 猫.txt)" in opening
    assert (
        "**qk_norm, on 猫.txt:** off wins" in opening
        and "**rope_theta, on a.txt:** the data cannot" in opening
    )
    assert "not tested" not in text
    drawn = (tmp_path / "figures" / "perplexity-qk-norm-rope-theta-猫-txt.svg").read_text("utf-8")
    assert "no qk norm, theta 10000<" in drawn and "on 猫.txt" in drawn
    with pytest.raises(minigpt.UserError, match="baseline matches no run"):
        minigpt.report(tmp_path, baseline="pos=t5")


@pytest.mark.usefixtures("blank_figures")
def test_twenty_models_are_drawn_a_few_at_a_time(tmp_path):
    runs = grid(lambda **cell: 0, [0], pos=["none", "sinusoidal", "rope", "alibi", "t5"], layers=[1, 2, 3, 4])
    names = re.findall(r"figures/(perplexity[\w-]+)", report_on(runs, tmp_path))
    assert names == [f"perplexity-schemes-layers-{layers}" for layers in (1, 2, 3, 4)]
