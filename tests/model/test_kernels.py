"""Every kernel against plain torch in float64, in values and gradients, at sizes that fit no SIMD width."""

import math
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close

from minigpt import Band, Rotation, kernels
from minigpt.model.banded import Operands, banded_attention
from minigpt.model.loss import IGNORE, summed_loss
from minigpt.model.transformer import causal_attention, rms_norm, swiglu

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc"),
]


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def attend(*operands):
    return banded_attention(Operands(*operands))


def assert_matches_plain(function, *shapes, scale=1):
    generator = torch.Generator().manual_seed(0)
    fast = [(scale * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes]
    plain = [x.detach().double().requires_grad_() for x in fast]
    assert kernels.library() is not None
    outputs = function(*fast), function(*plain)
    d_out = torch.randn(outputs[0].shape, generator=generator)
    for out in outputs:
        out.backward(d_out.to(out.dtype))
    assert_close(outputs[0], outputs[1].float())
    assert_close([x.grad for x in fast], [x.grad.float() for x in plain])


@given(st.integers(2, 90), st.integers(2, 70))
def test_rms_norm_of_a_slice(tokens, dim):
    assert_matches_plain(lambda x, gain: rms_norm(x[:, :, 1:3], gain, 1e-3), (2, tokens, 5, dim), (dim,))


@given(st.integers(2, 20), st.integers(1, 70), st.sampled_from([1, 40]))
def test_swiglu(tokens, dim, scale):
    assert_matches_plain(swiglu, (2, tokens, 2 * dim), scale=scale)


@given(st.integers(16, 300), st.integers(1, 70), st.integers(1, 250), st.sampled_from([0.3, 2]))
def test_the_output_layer_with_its_loss(tokens, dim, vocab, scale):
    targets = torch.randint(-1, vocab, (tokens,), generator=torch.Generator().manual_seed(0))
    targets[targets < 0] = IGNORE

    def loss(x, weight):
        if x.dtype is torch.float32:
            return summed_loss(x, weight, targets) / tokens
        return F.cross_entropy(x @ weight.T, targets, reduction="sum") / tokens

    assert_matches_plain(loss, (tokens, dim), (vocab, dim), scale=scale)


@given(st.integers(2, 20), st.integers(1, 40), st.booleans())
def test_rotation(tokens, pairs, adjacent):
    angles = torch.arange(tokens * pairs).view(tokens, pairs)
    rotation = Rotation(1.2 * angles.cos(), 1.2 * angles.sin(), adjacent)
    assert_matches_plain(lambda x: rotation(x[:, :, :2]), (3, tokens, 4, 2 * pairs))


@given(
    queries=st.integers(2, 130) | st.just(300),
    cached=st.sampled_from([0, 1, 150]),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    dim=st.sampled_from([2, 10, 16, 32, 48]),
    window=st.none() | st.integers(1, 140),
)
def test_attention(queries, cached, heads, dim, window):
    def attention(q, k, v, bias):
        if window is None:
            return attend([q], [k], v, [Band(bias=bias)])
        return attend([q, -q], [k, 2 * k], v, [Band(bias=bias, stop=window), Band(start=window)])

    keys = (2, cached + queries, heads[1], dim)
    assert_matches_plain(attention, (2, queries, heads[0], dim), keys, keys, (heads[0], cached + queries))


@given(
    st.integers(1, 300), st.sampled_from([(1, 1), (4, 2)]), st.sampled_from([2, 24, 64]), st.integers(1, 140)
)
@torch.no_grad()
def test_attention_for_one_token_from_a_partly_filled_cache(keys, heads, dim, window):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 1, heads[0], dim), (3, 2, 310, heads[1], dim), (heads[0], 310)]

    def attention(q, cache, bias):
        near, far, v = cache[:, :, :keys]
        return attend([-q, q], [far, near], v, [Band(start=window), Band(bias=bias, stop=window)])

    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    assert_close(attention(*tensors), attention(*(x.double() for x in tensors)).float())


@given(
    st.sampled_from([1, 2, 70, 300]),
    st.integers(0, 120),
    st.integers(1, 140),
    st.integers(0, 130),
    st.booleans(),
)
def test_bands_that_split_the_keys_by_place_add_up_to_plain_attention(
    queries, cached, window, place, by_kernel
):
    q, k, v = torch.randn(3, 1, cached + queries, 2, 8, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    bands = [Band(stop=window), Band(start=window, since=place), Band(start=window, until=place)]
    q, k, v = (x if by_kernel else x.double() for x in (q[:, cached:], k, v))
    with torch.no_grad():
        assert_close(attend(3 * [q], 3 * [k], v, bands).float(), expected.transpose(1, 2)[:, cached:])


@given(queries=st.integers(2, 130), window=st.integers(1, 140), place=st.integers(0, 130))
def test_gradients_of_bands_bounded_by_place(queries, window, place):
    bands = [Band(stop=window), Band(start=window, since=place), Band(start=window, until=place)]
    shapes = 3 * [(1, queries, 2, 10)]
    assert_matches_plain(lambda q, k, v: attend([q, -q, q], [k, k, 2 * k], v, bands), *shapes)


@given(st.sampled_from([1, 2, 70, 300]), st.sampled_from([0, 1, 150]), st.sampled_from([(1, 1), (4, 2)]))
def test_causal_attention_after_cached_tokens(queries, cached, heads):
    keys = (2, cached + queries, heads[1], 10)
    assert_matches_plain(causal_attention, (2, queries, heads[0], 10), keys, keys)


@given(st.sampled_from([1, 2, 70, 300]), st.sampled_from([0, 150]), st.integers(1, 140))
def test_a_bias_for_each_key(queries, cached, window):
    def attention(q, k, v, key_bias):
        return attend([q, -q], [k, k], v, [Band(stop=window), Band(start=window)], key_bias.double() + 1e6)

    keys = (2, cached + queries, 2, 10)
    assert_matches_plain(attention, (2, queries, 4, 10), keys, keys, (2, cached + queries, 4))


@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from([1, 4]))
@torch.no_grad()
def test_one_token_under_both_kinds_of_bias_and_a_damped_band(keys, window, bias_rows):
    def attention(q, k, v, bias, key_bias):
        near = Band(bias=bias, stop=window)  # its table ends where it does
        crowd = Band(start=window, since=3, damping=q.new_full((1,), 1.7))
        return attend(3 * [q], 3 * [k], v, [near, crowd, Band(start=window, until=3)], key_bias.double())

    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 1, 4, 10), (2, keys, 2, 10), (2, keys, 2, 10), (bias_rows, window), (2, keys, 4)]
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    assert_close(attention(*tensors), attention(*(x.double() for x in tensors)).float())


@pytest.mark.parametrize("scale", [1, 6])
def test_attention_matches_torch_even_when_it_is_sharp(scale):
    q, k, v = scale * torch.randn(3, 2, 3, 200, 32, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True).float()
    out, _ = kernels.Attention.apply(*(x.transpose(1, 2) for x in (q, k, v)), None, None, kernels.Reach())
    assert_close(out.transpose(1, 2), expected, within=1e-5 * scale**3)


def test_nan_is_not_swallowed():
    x = torch.ones(1, 20, 1, 8)
    x[0, 3] = math.nan
    assert attend([torch.ones_like(x)], [x], torch.ones_like(x), [Band()])[0, 3:].isnan().all()
    assert swiglu(x)[0, 3].isnan().all()
    assert kernels.cross_entropy(x[0, :, 0].clone(), torch.zeros(20, dtype=torch.long), True)[3].isnan()


def test_shapes_that_do_not_fit_never_reach_c():
    q = torch.ones(1, 9, 4, 8)
    for k in (q[:, :5], q[:, :, :3], q[..., :4]):
        with pytest.raises(ValueError, match="expected the shape"):
            attend([q], [k], k, [Band()])
    with pytest.raises(IndexError):
        kernels.cross_entropy(torch.ones(2, 5), torch.tensor([0, 5]), True)


def test_without_a_compiler_the_model_still_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path))
    code = "import torch; from minigpt.model.transformer import swiglu\n"
    code += "print(swiglu(torch.ones(1, 2, 2))[0, 0, 0].item())"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert float(result.stdout) == pytest.approx(1 / (1 + math.exp(-1)))
    assert "Using plain torch" in result.stderr
