"""Short pieces early in training, and a learned table that starts smooth."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, assert_close, assert_same_weights, random_ids, random_model, undo_last_save

import minigpt
from minigpt.settings import Settings
from minigpt.training.batches import Batch
from minigpt.training.distributed import ProcessGroup
from minigpt.training.gradients import SummedLoss, compute_gradients
from minigpt.training.length_warmup import hidden_in_pieces, piece_length


def test_pieces_double_in_equal_stages():
    s = Settings(steps=100, length_warmup=0.6, first_length=8)
    stages = itertools.groupby(piece_length(s, step) for step in range(1, 101))
    counts = [(length, len(list(steps))) for length, steps in stages]
    assert counts == [(8, 12), (16, 12), (32, 12), (64, 12), (128, 12), (256, 40)]
    assert [piece_length(s.replace(copy_drill=20), step) for step in (20, 21)] == [256, 16]


@given(st.integers(2, 600), st.integers(2, 600), st.floats(0, 1), st.integers(1, 50))
def test_pieces_never_shrink_or_pass_the_context(context, first, share, steps):
    s = Settings(context=context, first_length=first, length_warmup=share, steps=steps)
    lengths = [piece_length(s, step) for step in range(1, steps + 2)]
    assert lengths == sorted(lengths) and lengths[-1] == context


def test_no_piece_sees_another(pos):
    model, ids = random_model(pos=pos), random_ids(20, batch=1)
    changed = ids.clone()
    changed[0, 8:16] = random_ids(8, batch=1, seed=1)
    before, after = hidden_in_pieces(model, ids, 8), hidden_in_pieces(model, changed, 8)
    assert_close(after[[0, 2]], before[[0, 2]])
    assert not torch.allclose(after[1], before[1], atol=1e-2)


@pytest.mark.parametrize("scheme", ["none", "sinusoidal", "learned", "rope", "alibi", "t5", "fox"])
@pytest.mark.parametrize("micro_batch_size", [3, 2])
def test_the_gradient_is_that_of_each_piece_alone_at_its_own_positions(scheme, micro_batch_size):
    model, inputs, targets = random_model(pos=scheme), random_ids(20, batch=3), random_ids(20, 3, seed=1)
    hidden = [model.hidden(inputs[:, first : first + 8], start=first) for first in (0, 8, 16)]
    expected = F.cross_entropy(model.logits(torch.cat(hidden, dim=1)).mT, targets)
    s, alone = Settings(micro_batch_size=micro_batch_size), ProcessGroup(torch.device(DEVICE))
    losses = compute_gradients(SummedLoss(model), Batch(inputs, targets, 8), s, alone)
    assert losses["loss"] == pytest.approx(expected.item(), abs=1e-5)
    weights = list(model.parameters())
    assert_close(tuple(p.grad for p in weights), torch.autograd.grad(expected, weights))


def test_the_induction_loss_counts_hits_within_a_piece():
    model, ids = random_model(), random_ids(17, batch=2) % 3
    s, alone = Settings(), ProcessGroup(torch.device(DEVICE))
    cut = Batch(ids[:, :-1], ids[:, 1:], 8)
    apart = Batch(cut.inputs.reshape(4, 8), cut.targets.reshape(4, 8), 8)
    found, expected = (compute_gradients(SummedLoss(model), batch, s, alone, True) for batch in (cut, apart))
    assert found == pytest.approx(expected) and found["induction_loss"] > 0


def test_a_run_resumes_exactly_from_within_the_warm_up(tiny, tmp_path):
    settings = tiny | {"length_warmup": 0.9, "first_length": 2, "start_token": "on", "save_every": 10}
    unbroken, broken = (minigpt.train(**settings, out=tmp_path / name) for name in "ab")
    undo_last_save(broken.folder)
    assert_same_weights(minigpt.train(resume=True, out=broken), unbroken)


def test_every_length_is_compiled(tiny, tmp_path, monkeypatch):
    """Four lengths and three layers of FoX make more variants than the 8 at which torch would give up."""
    lengths = set()

    def backend(graph, inputs):
        lengths.update(x.shape[1] for x in inputs if x.dim() == 3 and x.shape[2] == tiny["dim"])
        return graph.forward

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, backend=backend, **options))
    settings = {"pos": "fox", "layers": 3, "length_warmup": 0.75, "first_length": 2, "steps": 4}
    minigpt.train(**tiny | settings | {"compile": "on"}, out=tmp_path / "run")
    assert lengths == {2, 4, 8, 16}


@pytest.mark.parametrize("setting", [{"length_warmup": 0.5}, {"start_token": "on"}])
def test_a_tasks_examples_are_never_cut(setting):
    with pytest.raises(minigpt.UserError, match="--data must be text"):
        minigpt.train(data="task:copy", **setting)


@pytest.mark.parametrize("distance", [1, 8, 64])
def test_a_smooth_table_has_the_correlations_of_its_random_walks(distance):
    rows, columns = 256, 2048
    layout = Settings(pos="learned", pos_init="smooth", context=rows, dim=columns).layout
    torch.manual_seed(0)
    table = type(random_model(pos="learned").scheme)(layout).table.detach()
    expected = sum(math.exp(-distance / rows ** (j / (columns - 1))) for j in range(columns)) / columns
    assert float(table.square().mean()) == pytest.approx(0.25, rel=0.05)
    assert float((table[distance:] * table[:-distance]).mean()) / 0.25 == pytest.approx(expected, abs=0.03)
