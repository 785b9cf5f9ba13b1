import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SCALINGS, assert_close, random_ids, random_model

import minigpt
from minigpt.positions.rope_scheme import Rope
from minigpt.settings import ModelSettings

shapes = st.fixed_dictionaries(
    {
        "dim": st.sampled_from([8, 16, 64]),
        "rope_pairing": st.sampled_from(["halves", "adjacent"]),
        "rope_fraction": st.sampled_from([0.25, 0.5, 1.0]),
        "rope_theta": st.floats(10, 1e6),
    }
)
positions = st.integers(0, 1000)


def rotate(vector, position, **settings):
    scheme = Rope(ModelSettings(**{"dim": len(vector), "heads": 1} | settings).layout)
    return scheme.rotation(torch.tensor([position]), 1)(vector.view(1, 1, 1, -1)).flatten()


def vectors(dim, seed):
    return torch.randn(2, dim, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("pairing", "expected"),
    [("adjacent", [-1.1426, 1.9221, 2.9599, 4.0298]), ("halves", [-1.9841, 1.9599, 2.4624, 4.0198])],
)
def test_both_pairings_match_a_worked_example(pairing, expected):
    assert_close(rotate(torch.tensor([1.0, 2, 3, 4]), 1, rope_pairing=pairing), torch.tensor(expected))


@given(shapes, positions, positions, positions, st.integers(0, 99))
def test_scores_depend_on_the_offset_alone(shape, m, n, shift, seed):
    q, k = vectors(shape["dim"], seed)
    here = rotate(q, m, **shape) @ rotate(k, n, **shape)
    assert_close(rotate(q, m + shift, **shape) @ rotate(k, n + shift, **shape), here, within=2e-3)


@given(shapes, st.integers(0, 10**6), st.integers(0, 99))
def test_rotation_keeps_norms(shape, position, seed):
    q, _ = vectors(shape["dim"], seed)
    assert_close(rotate(q, position, **shape).norm(), q.norm())


def test_a_fraction_rotates_as_a_smaller_head_and_leaves_the_rest():
    x, _ = vectors(16, 0)
    turned = rotate(x, 7, rope_fraction=0.5, rope_pairing="adjacent")
    assert_close(turned, torch.cat([rotate(x[:8], 7, rope_pairing="adjacent"), x[8:]]))


def test_shifting_every_position_changes_nothing():
    model, ids = random_model(), random_ids(20)
    assert_close(model.hidden(ids, start=100), model.hidden(ids))


def test_angles_are_never_in_half_precision():
    model = random_model().to(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        rotation = model.scheme.rotation(torch.tensor([257]), 258)
    assert float(rotation.cos[0, 0]) == pytest.approx(0.8193, abs=1e-4)


@pytest.mark.parametrize("scheme", ["none", "rope", "sinusoidal", "alibi"])
def test_schemes_without_a_table_save_nothing(scheme):
    assert not random_model(pos=scheme).scheme.state_dict()


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_rescaled_model_equals_a_fresh_one_and_leaves_the_original(scaling):
    model, ids = random_model(context=8), random_ids(30)
    before, scaled = model(ids), model.scaled(scaling, 4 if scaling != "logn" else None)
    fresh = random_model(context=8, rope_scaling=scaling, rope_factor=scaled.settings.rope_factor)
    assert_close(scaled(ids), fresh(ids), within=0)
    assert_close(model(ids), before, within=0)
    assert (scaled(ids) - before).abs().max() > 0.01


def test_without_a_factor_it_is_the_length_over_the_training_length():
    model, ids = random_model(context=8), random_ids(24)
    assert_close(model.scaled("yarn")(ids), model.scaled("yarn", 3)(ids), within=0)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("pieces", [[5, 3, 1], [1] * 20, [2, 1, 30, 1, 1]])
@torch.no_grad()
def test_cached_pieces_equal_one_pass_under_every_scaling(scaling, pieces, either_path):
    model = random_model(context=6, rope_scaling=scaling, heads=4, kv_heads=2, dim=32)
    ids, cache = random_ids(sum(pieces)), minigpt.Cache(sum(pieces))
    assert_close(torch.cat([model(piece, cache) for piece in ids.split(pieces, dim=1)], dim=1), model(ids))


def test_a_full_cache_says_so():
    with pytest.raises(minigpt.UserError, match="full at 4"):
        random_model()(random_ids(5), minigpt.Cache(4))


@pytest.mark.cpu_only
def test_rotated_values_turn_by_their_own_position(either_path):
    """The first token attends to itself alone, so its output is its value, turned by where it stands."""
    plain, turned = (random_model(rope_values=values, heads=1, dim=2, layers=1) for values in (False, True))
    x = torch.tensor([[[1.0, 2.0]]])
    for model, angle in ((plain, 0), (turned, 5)):
        attention = model.blocks[0].attention
        value = torch.complex(*attention.qkv(x)[0, 0, 4:]) * torch.exp(torch.tensor(1j * angle))
        expected = attention.out(torch.view_as_real(value))
        assert_close(attention(x, model.plan(torch.tensor([5]), 6)[0], None)[0, 0], expected)


@pytest.mark.parametrize("scaling", ["none", "yarn", "rerope"])
@torch.no_grad()
def test_rotated_values_are_cached(scaling):
    model, ids, cache = (
        random_model(rope_values=True, rope_scaling=scaling),
        random_ids(70),
        minigpt.Cache(70),
    )
    assert_close(
        torch.cat([model(piece, cache) for piece in ids.split([50, 19, 1], dim=1)], dim=1), model(ids)
    )


def test_rotated_values_cannot_be_exported(tiny, tmp_path):
    run = minigpt.train(**tiny | {"steps": 1}, rope_values=True, out=tmp_path / "run")
    with pytest.raises(minigpt.UserError, match="do not rotate v"):
        minigpt.export(run, tmp_path / "exported")


def test_dynamic_with_no_factor_is_ntk_for_the_length_at_hand(rope_run, tmp_path):
    model, ids = random_model(context=8), random_ids(24)
    assert_close(model.scaled("dynamic")(ids), model.scaled("ntk", 3)(ids), within=1e-6)
    assert_close(model.scaled("yarn", 2).scaled("dynamic")(ids), model.scaled("ntk", 3)(ids), within=1e-6)

    tuned = minigpt.train(
        init_from=rope_run, context=32, rope_scaling="dynamic", steps=1, out=tmp_path / "run"
    )
    for run in (rope_run, tuned):
        asked = {"lengths": [64], "scalings": ["ntk", "dynamic"], "max_tokens": 32, "out": tmp_path / "out"}
        ntk, dynamic = minigpt.evaluate(run, **asked)["rows"]
        assert (ntk["factor"], dynamic["factor"], dynamic["loss"]) == (4, 1, pytest.approx(ntk["loss"]))
