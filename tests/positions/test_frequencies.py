import math

import numpy as np
import pytest

from minigpt.positions.frequencies import RopeParameters
from minigpt.positions.rope import inv_freq
from minigpt.positions.scalings import Scaling
from minigpt.support.errors import UserError


def spectrum(text, dim=8, trained=64, factor=4, length=256):
    return Scaling.parse(text).frequencies(RopeParameters(dim, 10_000, trained, factor, length))


# Worked out from the papers' formulas for d = 8, θ = 10,000, L = 64, s = 4 and n = 256.
@pytest.mark.parametrize(
    ("scaling", "frequencies", "amplitude"),
    [
        ("none", [1, 0.1, 0.01, 0.001], 1),
        ("linear", [0.25, 0.025, 0.0025, 0.00025], 1),
        ("ntk", [1, 0.0629961, 0.0039685, 0.00025], 1),
        ("dynamic", [1, 0.042529, 0.0018087, 1 / 13_000], 1),
        ("yarn", [1, 0.0625, 0.0025, 0.00025], 1.138629),
        ("yarn:truncate=false", [1, 0.0255952, 0.0025, 0.00025], 1.138629),
        ("yarn:amplitude=1", [1, 0.0625, 0.0025, 0.00025], 1),
        ("ntk-by-parts", [1, 0.0625, 0.0025, 0.00025], 1),
        ("llama3", [1, 0.0254648, 0.0025, 0.00025], 1),
        ("longrope:long=1/2/4/8", [1, 0.05, 0.0025, 0.000125], math.sqrt(4 / 3)),
    ],
)
def test_frequencies_match_the_formulas(scaling, frequencies, amplitude):
    assert spectrum(scaling)[0] == pytest.approx(frequencies, rel=2e-5)
    assert spectrum(scaling)[1] == pytest.approx(amplitude, rel=1e-6)


def test_scalings_start_from_the_very_frequencies_of_plain_rope():
    assert np.array_equal(spectrum("none", dim=24)[0], inv_freq(24, 10_000))


@pytest.mark.parametrize("scaling", ["linear", "ntk", "dynamic", "yarn", "ntk-by-parts", "llama3"])
def test_a_factor_of_one_changes_nothing_inside_the_training_length(scaling):
    frequencies, amplitude = spectrum(scaling, factor=1, length=64)
    assert [*frequencies, amplitude] == pytest.approx([1, 0.1, 0.01, 0.001, 1])


@pytest.mark.parametrize("scaling", ["dynamic", "longrope:long=2/2/2/2"])
def test_scalings_by_length_leave_short_sequences_alone(scaling):
    assert spectrum(scaling, length=64)[0] == pytest.approx([1, 0.1, 0.01, 0.001])


@pytest.mark.parametrize("trained", [2, 4, 6, 64, 10**9])
@pytest.mark.parametrize("scaling", ["yarn", "yarn:beta_fast=2,beta_slow=2,truncate=false", "ntk"])
@pytest.mark.parametrize("dim", [2, 8])
def test_degenerate_ramps_stay_between_interpolated_and_plain(scaling, trained, dim):
    ratio = spectrum(scaling, dim, trained)[0] / spectrum("none", dim)[0]
    assert np.all((ratio > 0.25 - 1e-9) & (ratio < 1 + 1e-9))


@pytest.mark.parametrize("text", ["yarn", "logn", "rerope+logn:window=8", "longrope:amplitude=1,long=1/2.5"])
def test_a_scaling_is_written_as_it_is_read(text):
    assert str(Scaling.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("yran", "Did you mean 'yarn'"),
        ("yarn:beta=3", "beta_fast, beta_slow"),
        ("rerope:window=1.5", "whole number"),
        ("yarn:amplitude=nan", "positive number"),
        ("longrope", "needs 4 divisors"),
        ("rerope:window=64", "below the training length"),
        ("llama3:low=4", "low < high"),
        ("yarn:beta_slow=40", "beta_slow ≤ beta_fast"),
    ],
)
def test_a_bad_scaling_names_the_remedy(text, remedy):
    with pytest.raises(UserError, match=remedy):
        Scaling.parse(text).check(RopeParameters(8, 10_000, 64, 4, 256))
