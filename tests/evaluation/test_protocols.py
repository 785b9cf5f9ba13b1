import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt.data import TokenStore
from minigpt.measure import protocols
from minigpt.measure.scoring import Score, score
from minigpt.measure.statistics import usable_length

sizes = st.lists(st.integers(2, 60), min_size=1, max_size=5)


def store_of(*sizes):
    return TokenStore(np.zeros(sum(sizes), np.uint16), np.cumsum([0, *sizes]), "")


def targets(windows):
    return [place for w in windows for place in range(w.end - w.scored + 1, w.end + 1)]


def assert_within_documents(windows, store):
    for w in windows:
        assert store.offsets[w.document] <= w.end - w.length < w.end < store.offsets[w.document + 1]
        assert 0 < w.scored <= w.length


@pytest.mark.parametrize("stride", [1, 3, 8])
def test_each_of_twenty_targets_is_scored_once(stride):
    assert targets(protocols.sliding(store_of(21), 8, stride)) == list(range(1, 21))


@given(sizes, st.integers(1, 20), st.integers(1, 20))
def test_sliding_scores_everything_but_start_tokens_once(sizes, stride, overlap):
    store = store_of(*sizes)
    windows = protocols.sliding(store, stride + overlap - 1, stride)
    assert targets(windows) == [place for place in range(sum(sizes)) if place not in store.offsets]
    assert_within_documents(windows, store)


@given(sizes, st.integers(1, 8), st.integers(1, 100))
def test_same_targets_are_the_same_at_every_length(sizes, span, cap):
    store = store_of(*sizes)
    short, long = (protocols.at_most(protocols.same_targets(store, n, 24, span), cap) for n in (8, 24))
    assert targets(short) == targets(long)
    assert len(set(targets(long))) == len(targets(long))
    assert all(w.length == 24 for w in long)
    assert_within_documents(short + long, store)


@given(sizes, st.integers(1, 20), st.integers(1, 300))
def test_a_cap_is_met_exactly(sizes, length, cap):
    kept = targets(protocols.at_most(protocols.chunks(store_of(*sizes), length), cap))
    assert len(set(kept)) == len(kept) == min(cap, sum(sizes) - len(sizes))


def test_a_cap_draws_on_the_whole_text():
    kept = protocols.at_most(protocols.chunks(store_of(101, 101, 101), 10), 30)
    assert [w.document for w in kept] == [0, 1, 2]


def context_free_model(log_probabilities):
    weight = torch.tensor(log_probabilities)[:, None]
    return SimpleNamespace(
        device=weight.device,
        output_weight=weight,
        logits=lambda x: x @ weight.T,
        hidden=lambda ids: torch.ones(*ids.shape, 1),
    )


def test_tokens_are_averaged_not_windows():
    model = context_free_model([math.log(1 - math.exp(-1) - math.exp(-3)), -1, -3])
    store = TokenStore(np.array([0, 1, 1, 1, 2]), np.array([0, 5]), "")
    found = score(model, store, SimpleNamespace(token_bytes=np.array([0, 1, 3])), protocols.chunks(store, 3))
    assert found.ppl == pytest.approx(4.4817, abs=1e-4)
    assert found.bpb == pytest.approx(6 / 6 / math.log(2))


def test_a_uniform_model_over_bytes():
    store = TokenStore(np.arange(256), np.array([0, 256]), "")
    bytewise = SimpleNamespace(token_bytes=np.ones(256))
    found = score(context_free_model([0.0] * 256), store, bytewise, protocols.chunks(store, 10))
    assert (found.ppl, found.bpb) == pytest.approx((256, 8))


def score_of(nats, targets):
    return Score(nats, targets, bytes=targets, by_position=np.zeros(0))


def test_the_interval_is_that_of_a_mean_over_documents():
    losses = np.random.default_rng(0).normal(3, 0.5, 400)
    low, high = score_of(10 * losses, np.full(400, 10)).interval()
    margin = 1.96 * losses.std() / 20
    assert np.log([low, high]) == pytest.approx([losses.mean() - margin, losses.mean() + margin], abs=0.005)


def test_pairing_takes_out_how_hard_each_document_is():
    nats, counts = np.array([10.0, 50, 0, 20]), np.array([10, 10, 0, 10])
    assert score_of(nats + 0.1 * counts, counts).interval(score_of(nats, counts)) == pytest.approx(
        [math.e**0.1] * 2
    )


def test_one_document_gives_no_interval():
    assert score_of(np.array([5.0, 0]), np.array([4, 0])).interval() == (None, None)


@pytest.mark.parametrize(
    ("ratios", "usable"),
    [
        ({8: 1, 16: 1.05, 32: 1.06, 64: 1.0}, 16),
        ({2: 1.5, 8: 1, 16: 0.9}, 16),
        ({8: 1, 16: None}, 8),
        ({8: 1.2, 16: 1}, None),
    ],
)
def test_usable_length(ratios, usable):
    assert usable_length(ratios, trained=8) == usable


@pytest.mark.parametrize("documents", [4, 8, 30])
@pytest.mark.parametrize("spread", [0, 1])
def test_intervals_cover_the_true_perplexity_95_times_in_100(documents, spread):
    """Documents differ in how hard they are and, with a spread, in length."""
    random, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        counts = 128 * np.ceil(4 * random.lognormal(0, spread, documents))
        nats = counts * random.normal(3, 0.3, documents) + random.normal(0, 3 * np.sqrt(counts))
        low, high = score_of(nats, counts).interval()
        covered += low <= math.exp(3) <= high
    assert 0.93 < covered / 2000 < 0.98


@given(st.lists(st.integers(0, 1), min_size=40, max_size=40), st.integers(2, 9), st.integers(1, 20))
def test_a_far_target_completes_a_trigram_that_was_last_seen_far_back(tokens, near, more):
    def is_far(t, first):
        earlier = [u for u in range(first + 2, t) if tokens[u - 2 : u + 1] == tokens[t - 2 : t + 1]]
        return bool(earlier) and near < t - (earlier[-1] - 2) <= near + more

    store = TokenStore(np.array(tokens), np.array([0, 12, 40]), "")
    for window in protocols.sliding(store, 8, 3):
        expected = [is_far(t, store.offsets[window.document]) for t in targets([window])]
        assert protocols.far_targets(store, window, near, near + more).tolist() == expected
