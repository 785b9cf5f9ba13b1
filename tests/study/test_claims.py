"""Made-up results drive every rule to each of its verdicts."""

import math
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import CLAIMS, SEEDS, claim, evaluation, evidence, probe, run
from pandas import DataFrame
from scipy import stats

from minigpt.report.papers import beside_the_papers
from minigpt.runs.records import ReportedModel
from minigpt.settings import SCHEME_DEFAULTS
from minigpt.study.arms import arms_of
from minigpt.study.statistics import ENDS, over_seeds, paired

# Each world below takes a seed and x, the room by which the claim holds for that seed.


def who_bit_whom(seed, x):
    blind = [run(seed, data="task:roles", pos="none", layers=layers, accuracy=0.55 - x) for layers in (1, 2)]
    return [*blind, run(seed, data="task:roles", accuracy=1.0)]


def positions_help(seed, x):
    losses = {"none": 4 + seed, "alibi": 4 + seed - x}
    return [
        run(seed, pos=pos, steps=steps, loss=loss) for pos, loss in losses.items() for steps in (100, 400)
    ]


def rotating_beats_adding(seed, x):
    losses = {"rope": 4 - x, "sinusoidal": 4, "learned": 4}
    return [
        run(seed, pos=pos, steps=steps, loss=loss) for pos, loss in losses.items() for steps in (100, 400)
    ]


def fast_and_slow_pairs(seed, x):
    rows = [{"off": "none", "far_recall": 2}, {"off": "fast", "local_margin": 5 - x}]
    return [
        run(seed, probe("bands", *rows, {"off": "slow", "local_margin": 5, "far_recall": 2 * (0.95 - x)}))
    ]


def copying(*rows, inside=2):
    return probe("recall", *rows, best_gain_inside=inside)


def to_8x(**by_scaling):
    return evaluation(lengths=(256, 320, 1024, 2048), **by_scaling)


def extends(scaling):
    def world(seed, x):
        gains = (
            {"scaling": scaling, "length": n, "distance": n * 7 // 8, "gain": 0.5 + x} for n in (1024, 2048)
        )
        flat = 50 * (1.05 - x)
        return [run(seed, to_8x(none=(50, 60, 150, 300), **{scaling: (50, 50, flat, flat)}), copying(*gains))]

    return world


def fails_at_once(seed, x):
    return [run(seed, to_8x(none=(50, 50 * (1.5 + x), 900, 900)), pos="sinusoidal")]


def hybrid(seed, x):
    return [
        run(
            seed,
            to_8x(none=(50, 50, 50, 50 * (1.05 - x))),
            copying(),
            window=64,
            global_every=3,
            nope_every=3,
        )
    ]


def values_stay_still(seed, x):
    return [run(seed), run(seed, rope_values=True, loss=4 + x)]


def extrapolates(pos):
    return lambda seed, x: [run(seed, evaluation(none=(50, 50 * (1.05 - x), 50 * (1.05 - x))), pos=pos)]


def linear_interpolation(seed, x, unscaled=150, inside=2):
    parent = run(
        seed, evaluation(none=(50, 60, unscaled), linear=(50, 60, unscaled * (1 - x))), copying(inside=inside)
    )
    at_4x = {"linear": 50 * (1.05 - x), "none": 50 * 1.05, "yarn": 99 * (1 - x)}
    tunes = [
        run(
            seed,
            evaluation(**{scaling: (99, 99, ppl if steps == 800 else 500)}),
            parent=parent,
            context=1024,
            rope_scaling=scaling,
            steps=steps,
        )
        for scaling, ppl in at_4x.items()
        for steps in (50, 800)
    ]
    return [*tunes, parent]


def local_order_under_scaling(seed, x):
    margins = {"linear": 3, "ntk": 3 + x, "yarn": 3 + 2 * x}
    return [
        run(
            seed,
            probe(
                "pairs",
                *({"scaling": s, "fixed_factor": 4, "distance": 1, "margin": m} for s, m in margins.items()),
            ),
        )
    ]


def biases_slow_decoding(seed, x, device="cpu"):
    times = {"rope": 2, "alibi": 2 * (1.25 + x), "t5": 2 * (1.25 + x)}
    return [
        run(seed, probe("decoding", {"length": 1024, "slowdown": time}, device=device), pos=pos)
        for pos, time in times.items()
    ]


def flat_means_used(seed, x):
    def gains(far):
        return copying(
            {"length": 1024, "distance": 224, "gain": 3},
            {"length": 1024, "distance": 896, "gain": far},
        )

    flat, rising = evaluation(none=(50, 50, 51)), evaluation(none=(50, 60, 70))
    return [run(seed, flat, gains(0.5 + x), pos="alibi"), run(seed, rising, gains(0), pos="none")]


WORLDS = {
    (2, 15): who_bit_whom,
    (3,): positions_help,
    (4, 16): rotating_beats_adding,
    (6, 30): fast_and_slow_pairs,
    (7,): values_stay_still,
    (9,): extrapolates("sinusoidal"),
    (10,): extrapolates("rope"),
    (11, 18, 19, 28): linear_interpolation,
    (12,): local_order_under_scaling,
    (13,): biases_slow_decoding,
    (14,): flat_means_used,
    (17,): fails_at_once,
    (20, 21, 22, 23): extends("ntk"),
    (24, 25, 26, 27): extends("yarn"),
    (29,): hybrid,
    (31,): partial(biases_slow_decoding, device="cuda:0"),
}


@pytest.mark.parametrize(("number", "world"), [(n, world) for ids, world in WORLDS.items() for n in ids])
@pytest.mark.parametrize(
    ("rooms", "verdict"),
    [
        ((0.029, 0.03, 0.031), "reproduced"),
        ((-0.029, -0.03, -0.031), "contradicted"),
        ((0.001, 0.01, 0.04), "inconclusive"),  # it holds for every seed, but not surely
        ((-0.001, -0.01, -0.04), "inconclusive"),
        ((0.04,), "inconclusive"),
    ],
)
def test_statistical_rules(number, world, rooms, verdict):
    found = claim(number, [one for seed, x in enumerate(rooms) for one in world(seed, x)])
    assert found["verdict"] == verdict
    assert ("one seed, no interval" in found["parts"][0]["figure"]) == (len(rooms) == 1)


@pytest.mark.parametrize("number", range(1, len(CLAIMS) + 1))
def test_what_was_not_measured_is_not_tested(number):
    assert claim(number, [run(seed) for seed in SEEDS])["verdict"] == "not tested"


@pytest.mark.parametrize(("number", "name"), [(1, "unmasked"), (5, "shift"), (5, "norm")])
@pytest.mark.parametrize(("worst", "verdict"), [(1e-6, "reproduced"), (1e-2, "contradicted")])
def test_an_identity_must_hold_in_every_run(number, name, worst, verdict):
    def controls(changes):
        every = dict.fromkeys(("unmasked", "shift", "norm"), 1e-7) | changes
        return probe("order", controls=[{"name": key, "change": change} for key, change in every.items()])

    assert claim(number, [run(0, controls({name: worst})), run(1, controls({}))])["verdict"] == verdict


@pytest.mark.parametrize(
    ("learned", "other", "verdict"),
    [(None, 60, "reproduced"), (60, 60, "contradicted"), (None, None, "not tested")],
)
def test_learned_positions_stop_only_where_others_go_on(learned, other, verdict):
    runs = [
        run(0, evaluation(none=(50, ppl, None)), pos=pos)
        for pos, ppl in (("learned", learned), ("rope", other))
    ]
    assert claim(8, runs)["verdict"] == verdict


def test_one_failing_part_contradicts_and_one_missing_part_leaves_doubt():
    runs = [one for seed in SEEDS for one in biases_slow_decoding(seed, 0.1) if one.settings["pos"] != "t5"]
    assert claim(13, runs)["verdict"] == "inconclusive"
    quick = [one for seed in SEEDS for one in biases_slow_decoding(seed, -0.1) if one.settings["pos"] == "t5"]
    assert claim(13, runs + quick)["verdict"] == "contradicted"
    assert claim(31, runs + quick)["verdict"] == "not tested"


@pytest.mark.parametrize("lack", [{"unscaled": 70}, {"inside": 0.1}])
@pytest.mark.parametrize("number", [11, 18, 19, 28])
def test_a_model_that_never_breaks_or_cannot_copy_says_nothing_of_extension(number, lack):
    runs = [one for seed in SEEDS for one in linear_interpolation(seed, 0.03, **lack)]
    assert claim(number, runs)["verdict"] == "not tested"


def test_neither_a_toy_task_nor_a_model_that_cannot_copy_speaks_of_far_recall():
    task = probe("bands", {"off": "none", "accuracy": 1}, {"off": "slow", "accuracy": 1})
    assert (
        claim(30, [run(seed, task, data="task:copy", accuracy=1.0) for seed in SEEDS])["verdict"]
        == "not tested"
    )
    unable = copying({"length": 1024, "distance": 896, "gain": 0}, inside=0.1)
    runs = [run(seed, evaluation(none=(50, 50, 50)), unable, pos="alibi") for seed in SEEDS]
    assert claim(14, runs)["verdict"] == "not tested"


def test_a_hybrid_counts_among_the_flat_models_that_may_not_use_their_context():
    blind = copying({"length": 1024, "distance": 896, "gain": 0})
    pattern = {"window": 64, "global_every": 3, "nope_every": 3}
    runs = [run(seed, evaluation(none=(50, 50, 50)), blind, **pattern) for seed in SEEDS]
    assert claim(14, runs)["verdict"] == "contradicted"


def test_a_gap_that_is_closing_is_only_learning_speed():
    gaps = {100: 0.3, 400: 0.1}
    runs = [
        run(seed, pos=pos, steps=n, loss=4 - gaps[n] * (pos == "t5"))
        for seed in SEEDS
        for n in gaps
        for pos in ("none", "t5")
    ]
    assert claim(3, runs)["verdict"] == "inconclusive"


def test_our_ratios_stand_beside_the_papers():
    chunks = evaluation("chunks", lengths=(256, 512, 1792), none=(50, 45, 500)) | {"max_tokens": None}
    [table] = beside_the_papers(evidence([run(0, chunks)])).elements
    assert [row[1:4] for row in table.rows] == [
        ["1.06", "0.90", "the other way"],
        ["1.77", "10.00", "a far larger change"],
    ]


def test_a_budget_that_teaches_nothing_proves_nothing():
    runs = [
        run(seed, data="task:roles", pos="none", layers=n, accuracy=0.05) for seed in SEEDS for n in (1, 2)
    ]
    assert claim(2, runs)["verdict"] == "not tested"


def test_a_fine_tune_is_paired_with_its_own_parent():
    runs = [one for seed in SEEDS for one in linear_interpolation(seed, 0.03)]
    for tuned in (one for one in runs if one.parent):
        tuned.settings["seed"] = 0
    assert claim(11, runs)["parts"][0]["seeds"] == 3


def test_a_claim_rests_on_the_largest_evaluation_of_the_runs_own_text():
    trial, other = (
        evaluation(none=(50, 50, 50)) | {"max_tokens": 8},
        evaluation(none=(50, 50, 50)) | {"data_hash": "other"},
    )
    part, _ = claim(10, [run(seed, trial, other, evaluation(none=(50, 60, 70))) for seed in SEEDS])["parts"]
    assert (part["mean"], "4,096" in part["basis"]) == (pytest.approx(1.2), True)


def test_one_budget_cannot_show_that_rotating_beats_adding():
    runs = [one for seed in SEEDS for one in rotating_beats_adding(seed, 0.1) if one.settings["steps"] == 400]
    assert claim(4, runs)["verdict"] == "not tested"


@pytest.mark.parametrize(
    "difference", [{"tokenizer": "other"}, {"lr": 0.5}, {"steps": 9}, {"precision": "bf16"}]
)
def test_schemes_are_compared_only_where_nothing_else_differs(difference):
    runs = [
        one
        for seed in SEEDS
        for steps in (100, 400)
        for one in (run(seed, pos="none", **{"steps": steps} | difference), run(seed, loss=3, steps=steps))
    ]
    assert claim(3, runs)["verdict"] == "not tested"


def test_other_targets_are_not_compared():
    runs = [one for seed in SEEDS for one in linear_interpolation(seed, 0.03)]
    for tuned in (one for one in runs if one.parent):
        tuned.measurements[0]["stride"] = 64
    part = claim(11, runs)["parts"][0]
    assert (part["verdict"], "not compared" in part["figure"]) == ("not tested", True)
    assert (
        claim(10, [run(seed, evaluation("chunks", none=(50, 40, 30))) for seed in SEEDS])["verdict"]
        == "not tested"
    )


def test_a_seed_counts_once(capsys):
    [arm] = arms_of([run(0), run(0), run(1)])
    assert list(arm.runs) == [0, 1]
    assert "left out" in capsys.readouterr().err


def by_seed(values, basis=1):
    return DataFrame({"basis": basis, "seed": range(len(values)), "value": values})


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=2, max_size=9))
def test_a_difference_has_the_interval_of_a_paired_t_test(pairs):
    first, second = zip(*[*pairs, (200, 0)], strict=True)
    gaps = paired(by_seed([*first, 12345]), by_seed(second))  # a seed with no partner is left out
    [found] = over_seeds(gaps, ["basis"]).itertuples()
    assert (found.mean_low, found.mean_high) == pytest.approx(
        tuple(stats.ttest_rel(first, second).confidence_interval())
    )


def test_three_seeds_use_t_of_4_303():
    margin = 4.303 / math.sqrt(3)
    found = over_seeds(by_seed([1, 2, 3]), ["basis"]).loc[0, ENDS]
    assert list(found) == pytest.approx([2, 2 - margin, 2 + margin], abs=1e-3)


def test_other_tokenizers_or_texts_are_never_paired():
    assert paired(by_seed([1, 2]), by_seed([1, 2], basis=2)).empty


def test_a_model_that_breaks_unevenly_with_every_seed_does_not_extrapolate():
    ratios = (1.5, 3, 20)
    assert stats.ttest_1samp([math.log(ratio) for ratio in ratios], math.log(1.05)).pvalue > 0.05
    runs = [run(seed, evaluation(none=(50, 50 * ratio, 50 * ratio))) for seed, ratio in enumerate(ratios)]
    assert claim(10, runs)["verdict"] == "contradicted"


def test_schemes_with_defaults_of_their_own_are_compared():
    runs = [one for seed in SEEDS for one in rotating_beats_adding(seed, 0.03)]
    for one in runs:
        one.settings |= SCHEME_DEFAULTS.get(one.settings["pos"], {})
    runs += [
        run(seed, pos="none", steps=n, loss=5, **SCHEME_DEFAULTS["none"])
        for seed in SEEDS
        for n in (100, 400)
    ]
    assert [claim(number, runs)["verdict"] for number in (3, 4)] == ["reproduced", "reproduced"]


def pretrained(scaling, ratio, gain, unscaled=9.0, copies=True, distance=896):
    def row(name, metric, value, **rest):
        interval = {metric: value, f"{metric}_low": value - 0.02, f"{metric}_high": value + 0.02}
        return {"scaling": name, "fixed_factor": None, "length": 1024} | interval | rest

    rows = [row("none", "ratio", unscaled, loss=4), row(scaling, "ratio", ratio, loss=4)]
    near, far = row(scaling, "gain", 3, distance=224), row(scaling, "gain", gain, distance=distance)
    scored = evaluation() | {"rows": rows, "training_length": 256}
    trial = scored | {"max_tokens": 8, "rows": [row(scaling, "ratio", 5, loss=4)]}
    recalled = probe("recall", far, near, best_gain_inside=2 if copies else 0.1)
    return ReportedModel.model_construct(name="hf:big", measurements=[trial, scored, recalled])


@pytest.mark.parametrize(("scaling", "first"), [("ntk", 32), ("yarn", 34)])
@pytest.mark.parametrize(
    ("found", "verdicts"),
    [
        ({"ratio": 1.0, "gain": 0.1}, ["reproduced", "contradicted"]),
        ({"ratio": 1.3, "gain": 2.0}, ["contradicted", "reproduced"]),
        ({"ratio": 1.04, "gain": 0.51}, ["inconclusive", "inconclusive"]),
        ({"ratio": 1.0, "gain": 2.0, "distance": 250}, ["reproduced", "not tested"]),
        ({"ratio": 1.0, "gain": 2.0, "unscaled": 1.2}, ["not tested", "not tested"]),
        ({"ratio": 1.0, "gain": 2.0, "copies": False}, ["not tested", "not tested"]),
    ],
)
def test_a_pretrained_model_is_judged_over_its_documents(scaling, first, found, verdicts):
    assert [claim(n, [], pretrained(scaling, **found))["verdict"] for n in (first, first + 1)] == verdicts


@pytest.mark.parametrize("corpus", ["sotu", "sympy-source", "/home/me/{genomes}.txt"])
def test_a_claim_names_its_corpus_and_calls_none_prose(corpus):
    runs = [run(seed, data=corpus, rope_values=on, loss=4 + on) for seed in SEEDS for on in (False, True)]
    found = claim(7, runs)
    assert found["verdict"] == "reproduced"
    assert found["parts"][0]["what"].endswith(f", on {corpus}")
    assert not any("prose" in each.rule for each in CLAIMS)


def test_word_order_is_judged_on_the_studys_code_only_if_there_is_nothing_else():
    code = [run(data="sympy-source", pos=pos) for pos in ("rope", "none", "alibi")]
    [part] = claim(7, [*code, run(data="sympy-source", rope_values=True), run(), run(rope_values=True)])[
        "parts"
    ]
    assert part["what"].endswith("on sotu")
