"""The model as any torch module: the kernels step aside where they cannot serve."""

import copy
import pickle

import pytest
import torch
from support import assert_close, random_ids, random_model
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import minigpt
from minigpt import kernels

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
SCHEMES = ["rope", "alibi", "fox"]


def loss_of(model):
    """A function of one number: how far every weight is moved in a fixed direction."""
    ids, weights = random_ids(12), dict(model.named_parameters())

    def loss(step):
        moved = {name: weight + step * (1 + weight).sin().detach() for name, weight in weights.items()}
        return torch.func.functional_call(model, moved, ids).logsumexp(dim=-1).mean()

    return loss


def differences(pos):
    loss, h = loss_of(random_model(pos=pos).cpu().double()), 1e-4
    below, at, above = (float(loss(step).detach()) for step in (-h, 0, h))
    return (above - below) / (2 * h), (above - 2 * at + below) / h**2


@pytest.mark.cpu_only
@pytest.mark.parametrize("pos_name", SCHEMES)
def test_second_derivatives_are_right_or_refused_with_a_remedy_that_works(pos_name, monkeypatch):
    def second():
        step = torch.zeros((), requires_grad=True)
        (slope,) = torch.autograd.grad(loss_of(random_model(pos=pos_name))(step), step, create_graph=True)
        return float(torch.autograd.grad(slope, step)[0])

    if kernels.kernels_take(torch.ones(1)):
        with pytest.raises(RuntimeError, match="MINIGPT_KERNELS=0"):
            second()
    monkeypatch.setattr(kernels, "ENABLED", False)
    assert second() == pytest.approx(differences(pos_name)[1], rel=0.02)


@pytest.mark.cpu_only
@pytest.mark.parametrize("pos_name", SCHEMES[:2])
def test_torch_func_and_forward_mode(pos_name):
    loss, (slope, curvature) = loss_of(random_model(pos=pos_name)), differences(pos_name)
    assert torch.func.hessian(loss)(torch.zeros(())).item() == pytest.approx(curvature, rel=0.02)
    with forward_ad.dual_level():
        dual = loss(forward_ad.make_dual(torch.zeros(()), torch.ones(())))
        assert forward_ad.unpack_dual(dual).tangent.item() == pytest.approx(slope, rel=0.01)


@pytest.mark.parametrize("pos_name", SCHEMES)
@pytest.mark.parametrize(
    "remade",
    [
        torch.jit.trace,
        lambda model, ids: make_fx(model)(ids),
        lambda model, ids: lambda x: torch.vmap(model)(x[:, None])[:, 0],
        lambda model, ids: copy.deepcopy(model),
        lambda model, ids: pickle.loads(pickle.dumps(model)),
    ],
    ids=["trace", "make_fx", "vmap", "deepcopy", "pickle"],
)
def test_a_recorded_or_copied_model_computes_the_same_on_other_tokens(remade, pos_name):
    model, other = random_model(pos=pos_name), random_ids(12, seed=1)
    assert_close(remade(model, random_ids(12))(other), model(other))


@pytest.mark.parametrize(
    ("hook", "function"),
    [
        ("embed", lambda self, x, positions: x[..., :3]),
        ("bias", lambda self, distances: torch.zeros(5, 3)),
        ("rotation", lambda self, positions, length: minigpt.Rotation(*torch.ones(2, 12, 3))),
        ("content_scores", lambda self, layer, x, q, k, keep: minigpt.Scores(q[:, :3], k)),
    ],
)
@pytest.mark.cpu_only
def test_a_hook_of_the_wrong_shape_is_named_with_both_shapes(hook, function, either_path):
    minigpt.register_scheme("wrong", type("Wrong", (minigpt.Scheme,), {hook: function}))
    with pytest.raises(minigpt.UserError, match=rf"`{hook}` gave the shape \[.*3.*\], where the shape \["):
        random_model(pos="wrong")(random_ids(12))
