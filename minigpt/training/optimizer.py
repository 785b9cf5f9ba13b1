"""Muon for the blocks' matrices and AdamW for the rest, with one learning rate between them.

This is no `torch.optim.Optimizer`, since making one imports the compiler, which doubles the start-up time.
torch's own Muon always works in bf16, which most CPUs lack.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from minigpt.model.transformer import Transformer
from minigpt.settings import RecipeSettings

MOMENTUM = 0.9
ROUNDS = 4
BETAS = (0.8, 0.95)
EPS = 1e-10


def learning_rate(s: RecipeSettings, step: int) -> float:
    """For step 1 to `steps`: a linear rise, a plateau, and a linear fall towards zero."""
    rise = step / max(1, s.warmup * s.steps)
    fall = (s.steps - step + 1) / max(1, s.decay * s.steps)
    return s.lr * min(1, rise, fall)


class Optimizer:
    def __init__(self, model: Transformer, settings: RecipeSettings) -> None:
        self.settings = settings
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # By role, not by shape: token and position tables are two-dimensional too.
        self.matrices = {
            name: p for name, p in trained.items() if name.startswith("blocks.") and p.dim() == 2
        }
        self.others = {name: p for name, p in trained.items() if name not in self.matrices}
        self.state = {f"{name}/mean": torch.zeros_like(p) for name, p in trained.items()}
        for name, p in (self.others if settings.optimizer == "muon" else trained).items():
            self.state[f"{name}/square"] = torch.zeros_like(p)

    def load(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    @torch.no_grad()
    def step(self, step: int) -> None:
        lr = learning_rate(self.settings, step)
        own = {name: p for name, p in self.others.items() if name.startswith("scheme.")}
        self._adamw(
            {name: p for name, p in self.others.items() if name not in own}, step, lr, weight_decay=0.0
        )
        if own:
            self._adamw(own, step, lr * self.settings.pos_lr, weight_decay=0.0)
        if self.settings.optimizer == "muon":
            self._muon(lr)
        else:
            self._adamw(self.matrices, step, lr, self.settings.weight_decay)

    def _adamw(self, group: dict[str, nn.Parameter], step: int, lr: float, weight_decay: float) -> None:
        used = {name: p for name, p in group.items() if p.grad is not None}
        adamw(
            list(used.values()),
            [p.grad for p in used.values() if p.grad is not None],
            [self.state[f"{name}/mean"] for name in used],
            [self.state[f"{name}/square"] for name in used],
            [],
            [p.new_full((), step - 1) for p in used.values()],
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=EPS,
            maximize=False,
        )

    def _muon(self, lr: float) -> None:
        """Nesterov momentum, orthogonalised (Jordan et al., kellerjordan.github.io/posts/muon)."""
        updates = []
        for name, p in self.matrices.items():
            assert p.grad is not None
            mean = self.state[f"{name}/mean"].lerp_(p.grad, 1 - MOMENTUM)
            updates.append(p.grad.lerp_(mean, MOMENTUM))
        for p, update in zip(self.matrices.values(), orthogonalize(updates), strict=True):
            size = 0.2 * math.sqrt(max(p.shape))  # that of AdamW's updates (Liu et al., arXiv 2502.16982)
            p.mul_(1 - lr * self.settings.weight_decay).add_(update, alpha=-lr * size)


def orthogonalize(matrices: list[Tensor]) -> list[Tensor]:
    """Move each matrix's singular values towards 1 by Newton-Schulz rounds, X ← (a + bG + cG²) X.

    G = X Xᵀ is small and square, so the rounds are run on it alone, and for all matrices of a width at once.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    by_width = defaultdict(list)
    for index, x in enumerate(matrices):
        by_width[min(x.shape)].append(index)
    results = list(matrices)
    for indices in by_width.values():
        xs = [matrices[index] for index in indices]
        gram = torch.stack([x.T @ x if len(x) > x.shape[1] else x @ x.T for x in xs])
        bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=1e-20)  # on its largest eigenvalue
        gram /= bound
        product = bound.rsqrt()
        for done in range(ROUNDS):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor @ product if done else factor * product
            if done < ROUNDS - 1:
                gram = factor @ gram @ factor
        for index, x, whitener in zip(indices, xs, product, strict=True):
            results[index] = x @ whitener.T if len(x) > x.shape[1] else whitener @ x
    return results
