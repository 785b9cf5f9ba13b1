"""Run a model over windows, or over a task's examples, and add up its losses. Never means of means."""

import hashlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from minigpt.data import Tokenizer, TokenStore
from minigpt.data.cache import digest
from minigpt.data.tasks import Task
from minigpt.measure.protocols import Window, at_most, chunks
from minigpt.measure.statistics import mean_interval
from minigpt.model.layers import last_hidden
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.settings import require_few_tokens
from minigpt.support.devices import seeded

BATCH_TOKENS = 4096
EXAMPLES = 256
TASK_METRICS = (
    "accuracy",
    "accuracy_low",
    "accuracy_high",
    "exact",
    "loss",
    "ppl",
    "bpb",
    "tokens",
    "examples",
)


@dataclass(frozen=True)
class Score:
    nats: np.ndarray  # the summed loss in each document of the store
    targets: np.ndarray  # and the number of targets in each
    bytes: np.ndarray  # and their bytes
    by_position: np.ndarray | None = None  # the mean loss at each place of the longest windows
    far_nats: float = 0.0  # of the targets that far context can help
    far_targets: int = 0

    def plain(self) -> dict[str, Any]:
        return {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in vars(self).items()}

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "Score":
        given: dict[str, Any] = {
            name: np.array(x) if isinstance(x, list) else x for name, x in values.items()
        }
        return cls(**given)

    @property
    def tokens(self) -> int:
        return int(self.targets.sum())

    @property
    def documents(self) -> int:
        return int(np.count_nonzero(self.targets))

    @property
    def loss(self) -> float:
        return float(self.nats.sum() / self.tokens)

    @property
    def ppl(self) -> float:
        return math.exp(min(self.loss, 700))  # a float holds no more

    @property
    def bpb(self) -> float:
        return float(self.nats.sum() / math.log(2) / max(1, self.bytes.sum()))


@torch.inference_mode()
def score(
    model: Transformer,
    store: TokenStore,
    tokenizer: Tokenizer,
    windows: list[Window],
    batch_size: int | None = None,
    by_position: bool = False,
    is_far: Callable[[Window], np.ndarray] | None = None,
    start: int | None = None,
) -> Score:
    """`start` replaces the first token of each window."""
    nats, (counts, byte_count) = np.zeros(store.documents), np.zeros((2, store.documents), np.int64)
    longest = max(window.length for window in windows)
    position_sums, far_nats, far_count = np.zeros(longest), 0.0, 0
    # Batched by length and never padded, since some scalings depend on the length.
    for length, group in itertools.groupby(sorted(windows, key=lambda w: w.length), lambda w: w.length):
        while batch := list(itertools.islice(group, batch_size or max(1, BATCH_TOKENS // length))):
            tokens = np.stack([store.tokens[w.end - length : w.end + 1] for w in batch]).astype(np.int64)
            tokens[:, 0] = tokens[:, 0] if start is None else start
            ids = torch.from_numpy(tokens).to(model.tokens.device)
            whole = by_position and length == longest
            tail = length if whole else max(window.scored for window in batch)
            with seeded(ids.device, batch[0].end):
                hidden = last_hidden(model, ids[:, :-1], tail)
            losses = token_losses(model, hidden, ids[:, -tail:]).cpu().double().numpy()
            for window, row, row_losses in zip(batch, tokens, losses, strict=True):
                nats[window.document] += row_losses[-window.scored :].sum()
                counts[window.document] += window.scored
                byte_count[window.document] += int(tokenizer.token_bytes[row[-window.scored :]].sum())
                if is_far:
                    far = row_losses[-window.scored :][is_far(window)]
                    far_nats, far_count = far_nats + float(far.sum()), far_count + len(far)
            if whole:
                position_sums += losses.sum(axis=0)
    position_means = position_sums / sum(window.length == longest for window in windows)
    return Score(nats, counts, byte_count, position_means if by_position else None, far_nats, far_count)


@torch.inference_mode()
def fingerprint(model: Transformer, length: int) -> str:
    """Of all that a scaling does at this length. Under equal ones, the same weights compute the same."""

    def described(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return hashlib.sha256(x.cpu().numpy().tobytes()).hexdigest()
        if is_dataclass(x):
            return [described(getattr(x, field.name)) for field in fields(x)]
        return list(map(described, x)) if isinstance(x, list) else None if callable(x) else repr(x)

    if not isinstance(model, Transformer):  # transformers has only scalings of the frequencies
        rope = model.settings.layout.rope
        frequencies, amplitude = rope.scaling.frequencies(rope.parameters(length))
        return digest(frequencies.tolist(), amplitude)
    with seeded(model.tokens.device):
        plans = model.plan(torch.arange(length, device=model.tokens.device), length)
    return digest(list(map(cache(described), plans)))


def validate(
    model: Transformer,
    store: TokenStore,
    tokenizer: Tokenizer,
    max_tokens: int | None = None,
    start: int | None = None,
) -> Score:
    """A run's own metric: `chunks` at the training length."""
    return score(
        model, store, tokenizer, at_most(chunks(store, model.settings.context), max_tokens), start=start
    )


def held_out_examples(
    task: Task, length: int, max_tokens: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The same for every model: 256 examples, or as many as hold `max_tokens` answers."""
    tokens, scored = task.examples(length, 0, range(EXAMPLES), held_out=True)
    if max_tokens is None:
        return tokens, scored
    require_few_tokens(max_tokens * EXAMPLES // int(scored.sum()), length, "--max-tokens", "--lengths")
    while scored.sum() < max_tokens:
        more = task.examples(
            length, 0, range(len(tokens), len(tokens) + max(EXAMPLES, len(tokens) // 8)), held_out=True
        )
        tokens, scored = np.concatenate([tokens, more[0]]), np.concatenate([scored, more[1]])
    scored &= scored.cumsum().reshape(scored.shape) <= max_tokens
    return tokens[scored.any(axis=1)], scored[scored.any(axis=1)]


@torch.inference_mode()
def score_answers(
    model: Transformer,
    tokenizer: Tokenizer,
    examples: tuple[np.ndarray, np.ndarray],
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Each answer is the likeliest token, given the true tokens before it."""
    tokens, scored = examples
    right, nats = np.zeros(scored.shape, bool), 0.0
    rows = batch_size or max(1, BATCH_TOKENS // scored.shape[1])
    for batch in (slice(at, at + rows) for at in range(0, len(tokens), rows)):
        ids, asked = (torch.from_numpy(x[batch]).to(model.tokens.device) for x in examples)
        with seeded(ids.device, batch.start):
            logits, answers = (
                model.logits(model.hidden(ids[:, :-1])[asked]),
                ids[:, 1:][asked],
            )
        right[batch][scored[batch]] = (logits.argmax(dim=-1) == answers).cpu().numpy()
        nats += float(F.cross_entropy(logits, answers, reduction="sum"))
    count = int(scored.sum())
    accuracy, low, high = mean_interval(right.sum(axis=1), scored.sum(axis=1), is_share=True)
    return {
        **{"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high},
        "exact": float((right == scored).all(axis=1).mean()),
        "loss": nats / count,
        "ppl": math.exp(min(nats / count, 700)),
        "bpb": nats / math.log(2) / int(tokenizer.token_bytes[tokens[:, 1:][scored]].sum()),
        "tokens": count,
        "examples": len(tokens),
        "by_example": {"wrong": (scored & ~right).sum(axis=1).tolist(), "asked": scored.sum(axis=1).tolist()},
    }
