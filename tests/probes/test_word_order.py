"""Each probe must fire where its effect is known to exist, and stay quiet where it cannot."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from probe_support import NOISE, byte_model, probed

import minigpt
from minigpt.measure.probes.order import shuffled

COUNTING = [". ".join(" ".join("abcdefghijklmnop"[at : at + 12]) for at in (0, 1, 2, 3, 4) * 3)] * 3


def controls(model):
    return {row["name"]: row["changes"] for row in probed("order", model)["controls"]}


@pytest.mark.parametrize(
    ("scheme", "layers", "sees"), [("none", 1, False), ("none", 2, True), ("rope", 1, True)]
)
def test_order_is_seen_through_positions_or_a_second_layer(scheme, layers, sees):
    rows = probed("order", byte_model(pos=scheme, layers=layers))["rows"]
    assert [row["span"] for row in rows] == [2, 4, 16, 63]
    assert [row["output_change"] > 1e-4 for row in rows] == [sees] * 4
    assert sees or max(abs(row["loss_change"]) for row in rows) < 1e-4


def test_the_exact_controls(pos):
    found = controls(byte_model(pos=pos, kv_heads=1))
    assert [found[name] for name in ("unmasked", "one-layer", "two-layers")] == [False, False, True]


@pytest.mark.parametrize(
    ("settings", "shift", "norm"),
    [
        ({}, False, False),
        ({"rope_scaling": "dynamic"}, False, False),
        ({"rope_values": True}, True, False),
        ({"rope_scaling": "yarn", "rope_factor": 4}, False, True),
        ({"pos": "sinusoidal"}, True, None),
        ({"pos": "learned"}, None, None),
    ],
)
def test_shifts_and_norms(settings, shift, norm):
    found = controls(byte_model(**settings))
    assert (found.get("shift"), found.get("norm")) == (shift, norm)


@given(st.integers(3, 40), st.integers(1, 40))
def test_a_shuffle_keeps_each_token_in_its_span(length, span):
    [order] = shuffled(np.arange(length)[None], span)
    assert sorted(order) == list(range(length))
    assert all((length - 1 - to) // span == (length - 1 - at) // span for to, at in enumerate(order))


def test_pairs_are_a_tie_for_a_model_of_single_tokens():
    model = byte_model()
    model.hidden = lambda ids: torch.ones(*ids.shape, 32)
    assert {row["accuracy"] for row in probed("pairs", model, COUNTING)["rows"]} == {0.5}


def test_pairs_are_won_by_a_model_that_knows_the_order(tiny, tmp_path):
    (tmp_path / "letters.txt").write_text(" ".join(COUNTING * 3))
    settings = tiny | {"data": tmp_path / "letters.txt", "context": 32, "steps": 100, "out": tmp_path / "run"}
    run = minigpt.train(**settings, val_data=tiny["data"])  # the letters repeat, so none can be held out
    rows = probed("pairs", minigpt.load(run)[0], COUNTING)["rows"]
    assert {row["distance"]: row["accuracy"] for row in rows} == {1: 1, 2: 1, 4: 1, 8: 1}


def sentences_scored(text):
    model, seen = byte_model(context=256), set()

    def hidden(ids):
        seen.update(bytes(row[1:].tolist()).decode(errors="ignore") for row in ids)
        return torch.ones(*ids.shape, 32)

    model.hidden = hidden
    return probed("pairs", model, [text]), seen


@pytest.mark.parametrize(
    ("sentence", "between"),
    [
        ("きのう、犬が男を噛んだ。", ""),
        ("彼は「はい。」とPythonで答えた！", ""),
        ("昨天那条狗咬了一个人。", "\n"),
        ("เมื่อวานสุนัขกัดผู้ชาย", " "),
        ("ឆ្កែបានខាំបុរសម្នាក់។", " "),
    ],
    ids=["japanese", "mixed", "chinese", "thai", "khmer"],
)
def test_pairs_swap_characters_in_a_script_without_spaces(sentence, between):
    found, seen = sentences_scored(between.join([sentence] * 30))
    assert found["rows"][0]["pairs"] == 30
    assert "each character counts as a word" in found["notes"][0]
    # The last token is only ever a target, so the model does not see the last character whole.
    assert sentence[:-1] in seen
    assert len(seen) > 5
    assert all(sorted(text) == sorted(sentence[:-1]) for text in seen)


def test_a_swap_moves_two_unlike_inner_words():
    words = ["The", "a", "b", "a", "c", "d", "d", "e", "f", "g", "h", "end"]
    found, seen = sentences_scored((" ".join(words) + ". ") * 30)
    assert [(row["distance"], row["pairs"]) for row in found["rows"]] == [(1, 30), (2, 30), (4, 30), (8, 30)]
    distances = set()
    for swapped in map(str.split, seen - {" ".join(words)}):
        first, second = (at for at, word in enumerate(words) if word != swapped[at])
        assert sorted(swapped) == sorted(words)
        assert 0 < first < second < len(words) - 1
        distances.add(second - first)
    assert distances == {1, 2, 4, 8}
    assert not sentences_scored("The same same same end. " * 30)[0]["applies"]


def test_a_vowel_mark_moves_with_its_letter():
    _, seen = sentences_scored("กากีขูคือดำงู " * 30)
    assert len(seen) > 5
    assert all("กี" in text and "ขู" in text and "คื" in text for text in seen)


@pytest.mark.parametrize(
    "sentence",
    ["We flew from 東京 to 北京 today.", "개가 어제 그 남자를 물었다.", "犬 が 昨日 男 を 噛んだ ."],
)
def test_pairs_keep_words_whole_where_spaces_part_them(sentence):
    found, seen = sentences_scored(" ".join([sentence] * 30))
    assert found["notes"] == []
    assert len(seen) > 2
    assert all(sorted(text.split()) == sorted(sentence[:-1].split()) for text in seen)


def test_pairs_say_when_a_text_has_no_sentences():
    found = probed("pairs", byte_model(), ["ACGT" * 100])
    assert not found["applies"]
    assert "--pairs" in found["notes"][0]


@pytest.mark.parametrize(("scheme", "readable"), [("sinusoidal", True), ("none", False), ("rope", False)])
def test_position_is_read_from_the_input_only_if_it_was_added(scheme, readable):
    first = probed("position", byte_model(pos=scheme, token_scale=0.3), samples=16)["rows"][0]
    if readable:
        assert first["accuracy"] > 0.7
        assert first["error"] < 3
    else:
        assert first["accuracy"] == pytest.approx(1 / 16, abs=0.03)
        assert first["error"] == pytest.approx(64 / 4, abs=1)


def test_position_cannot_be_learnt_by_heart():
    """Every window of a document is the same, so a probe scored on what it was fitted to would do well."""
    texts = ["".join(random.Random(seed).sample([chr(n) for n in range(33, 127)], 64)) for seed in range(4)]
    assert probed("position", byte_model(pos="none", dim=128), texts)["rows"][0]["accuracy"] < 0.2
    assert "different documents" in probed("position", byte_model(), NOISE[:1])["notes"][0]


@pytest.mark.parametrize(("used", "unused"), [("fast", "slow"), ("slow", "fast")])
def test_bands_harm_only_the_pairs_that_a_model_uses(used, unused):
    model = byte_model(rope_theta=10, rope_pairing="adjacent")
    with torch.no_grad():
        for block in model.blocks:
            block.attention.q_norm.weight *= 5 * torch.tensor(
                [used == "fast", used == "slow"]
            ).repeat_interleave(8)
    loss = {row["off"]: row["loss"] for row in probed("bands", model)["rows"]}
    assert loss[unused] == pytest.approx(loss["none"], abs=1e-6)
    assert abs(loss[used] - loss["none"]) > 1e-3


def test_bands_need_rope():
    assert "needs RoPE" in probed("bands", byte_model(pos="alibi"))["notes"][0]


def without_scores(model):
    with torch.no_grad():
        for block in model.blocks:
            block.attention.q_norm.weight.zero_()
    return model


@pytest.mark.parametrize("scaling", ["none", "rerope"])
def test_even_attention_has_the_entropy_of_its_length(scaling):
    inside, past = probed("attention", without_scores(byte_model()), lengths=[64, 256], scalings=[scaling])[
        "rows"
    ]
    keys = np.arange(249, 257)  # seen by each of the last 8 queries
    assert inside["share_beyond"] == 0
    assert past["entropy"] == pytest.approx(np.log(keys).mean())
    assert past["share_beyond"] == pytest.approx((1 - 64 / keys).mean())
    assert past["mean_distance"] == pytest.approx((keys - 1).mean() / 2)
    assert sum(part["share"] for part in past["by_distance"]) == pytest.approx(1)


def test_attention_under_a_slope_is_geometric_at_any_length():
    model = without_scores(byte_model(pos="alibi", heads=1))
    model.scheme.bias = lambda distances: -math.log(2) * distances[None]
    for row in probed("attention", model, lengths=[64, 256])["rows"]:
        assert row["by_distance"][0]["share"] == pytest.approx(1 / 2)
        assert (row["mean_distance"], row["entropy"]) == pytest.approx((1, 2 * math.log(2)), rel=1e-4)
        assert row["share_beyond"] < 1e-12
