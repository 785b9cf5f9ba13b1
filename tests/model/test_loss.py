from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, random_ids, random_model
from torch.utils._python_dispatch import TorchDispatchMode

from minigpt.kernels.products import precision
from minigpt.model.loss import IGNORE, summed_loss, token_losses


def output_layer(weight):
    return SimpleNamespace(head=weight, output_weight=weight, logits=lambda x: x @ weight.T)


@pytest.mark.parametrize("vocab", [3, 65, 5003])  # the last takes several chunks
def test_the_chunked_loss_equals_torchs(vocab, either_path):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(3, 200, 8, generator=generator).to(DEVICE).requires_grad_()
    weight = torch.randn(vocab, 8, generator=generator).to(DEVICE).requires_grad_()
    targets = torch.randint(vocab, (3, 200), generator=generator).to(DEVICE)
    targets[1, 50:] = IGNORE

    expected = F.cross_entropy((hidden @ weight.T).mT, targets, reduction="none")
    assert_close(token_losses(output_layer(weight), hidden, targets), expected)
    loss = summed_loss(hidden, weight, targets)
    assert_close(loss, expected.sum())
    assert_close(*(torch.autograd.grad(total / 7, (hidden, weight)) for total in (loss, expected.sum())))


def test_bf16_gives_nearly_the_gradients_of_fp32(pos):
    def gradient(bf16):
        model, ids = random_model(pos=pos), random_ids(20)
        with precision(ids.device, bf16):
            loss = summed_loss(model.hidden(ids[:, :-1]), model.output_weight, ids[:, 1:])
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

    assert 0 < (gradient(True) - gradient(False)).norm() < 0.1 * gradient(False).norm()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.size = max(self.size, out.numel())
        return out


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pos": "alibi"},
        {"pos": "t5"},
        {"rope_scaling": "rerope"},
        {"rope_scaling": "self-extend"},
        {"pos": "fox"},
        {"window": 9},
    ],
)
@pytest.mark.skipif(DEVICE == "mps", reason="it holds all the scores up to 4,096 tokens")
def test_no_tensor_grows_faster_than_the_length(settings, either_path):
    def largest(length):
        with torch.no_grad(), LargestTensor() as watch:
            random_model(layers=1, **settings).hidden(random_ids(length, batch=1))
        return watch.size

    assert largest(2048) <= 2.1 * largest(1024)


def test_the_logits_of_a_long_sequence_are_never_held_whole():
    with LargestTensor() as watch:
        losses = token_losses(
            output_layer(torch.zeros(50_257, 2)), torch.zeros(1, 2048, 2), random_ids(2048, batch=1).cpu()
        )
    assert watch.size <= 256 * 50_257
    assert_close(losses.exp(), torch.full((1, 2048), 50_257.0))


@pytest.mark.parametrize("settings", [{"pos": "t5"}, {"pos": "fox"}, {"rope_scaling": "rerope"}])
def test_what_is_kept_for_the_backward_pass_grows_linearly(settings, either_path):
    def kept(length):
        sizes = {}

        def keep(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            random_model(layers=1, **settings).hidden(random_ids(length, batch=1))
        return sum(sizes.values())

    assert kept(2048) <= 2.1 * kept(1024)
