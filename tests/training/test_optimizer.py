import copy

import pytest
import torch
from support import DEVICE, assert_close, random_ids, random_model

from minigpt.settings import RecipeSettings
from minigpt.training.optimizer import (
    ADAM_BETAS,
    EPS,
    MUON_MOMENTUM,
    NEWTON_SCHULZ_ROUNDS,
    Optimizer,
    learning_rate,
    orthogonalize,
)


def test_the_rate_rises_holds_and_falls():
    recipe = RecipeSettings(steps=10, lr=1.0, warmup=0.2, decay=0.5)
    rates = [learning_rate(recipe, step) for step in range(1, 11)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])


def by_singular_values(x):
    """Newton-Schulz rounds act on each singular value alone."""
    u, s, vh = torch.linalg.svd(x.cpu().double(), full_matrices=False)
    s = s / s.pow(4).sum().pow(0.25)
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ vh).float()


def test_orthogonalize_is_newton_schulz_for_every_shape_and_size():
    generator = torch.Generator().manual_seed(0)
    tall, wide, square, other = (
        torch.randn(s, generator=generator) for s in [(48, 16), (16, 40), (16, 16), (9, 5)]
    )
    matrices = [tall, 1e-5 * wide, 100 * square, other, tall[:, :1] @ wide[:1, :16]]
    assert_close(
        orthogonalize([x.to(DEVICE) for x in matrices]),
        [by_singular_values(x) for x in matrices],
        within=1e-3,
    )


def test_a_zero_gradient_gives_a_zero_update():
    assert not orthogonalize([torch.zeros(4, 8)])[0].any()


def test_muon_takes_the_blocks_matrices_and_no_table():
    optimizer = Optimizer(random_model(pos="learned", layers=1), RecipeSettings())
    assert {name.split(".")[-2] for name in optimizer.matrices} == {"qkv", "out", "gate_up", "down"}


def test_muon_steps_along_the_orthogonalised_nesterov_momentum():
    model, recipe = random_model(), RecipeSettings(steps=2, lr=0.1, warmup=0, decay=0, weight_decay=0.5)
    optimizer, weight = Optimizer(model, recipe), model.blocks[0].mlp.down.weight
    expected, velocity = weight.detach().cpu().clone(), 0
    for step in (1, 2):
        model.zero_grad()
        model(random_ids(20, seed=step)).square().mean().backward()
        velocity = MUON_MOMENTUM * velocity + weight.grad
        update = by_singular_values(weight.grad + MUON_MOMENTUM * velocity)
        expected = 0.95 * expected - 0.1 * 0.2 * max(weight.shape) ** 0.5 * update
        optimizer.step(step)
    assert_close(weight.detach(), expected)


def test_adamw_equals_torchs():
    ours, recipe = random_model(), RecipeSettings(optimizer="adamw", steps=5, lr=0.01, warmup=0, decay=0)
    theirs, optimizer = copy.deepcopy(ours), Optimizer(ours, recipe)
    decayed = [p for p in theirs.blocks.parameters() if p.dim() == 2]
    groups = [
        {"params": [p], "weight_decay": recipe.weight_decay * any(p is m for m in decayed)}
        for p in theirs.parameters()
    ]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=ADAM_BETAS, eps=EPS)
    for step in range(1, 6):
        ours.zero_grad()
        ours(random_ids(20, seed=step)).square().mean().backward()
        for source, weight in zip(ours.parameters(), theirs.parameters(), strict=True):
            weight.grad = source.grad.clone()
        optimizer.step(step)
        reference.step()
    assert_close(ours.state_dict(), theirs.state_dict(), within=1e-5)
