"""How far the last token's output and loss move when the tokens before it are shuffled."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.kernels.products import precision
from minigpt.measure.probes.context import Context, Findings, with_interval
from minigpt.measure.probes.explanation import Column, Explanation, Plot, row_table
from minigpt.measure.statistics import ROUNDING
from minigpt.model.banded import as_banded
from minigpt.model.language_model import LACKS_OUR_LAYERS
from minigpt.model.layers import last_hidden
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.support.tables import table

SPANS = (2, 4, 16, 64)  # tokens are shuffled within spans of these sizes
# A control checks an identity that the architecture either has or lacks, such as ignoring order.
CONTROL_TOKENS = 32  # few, so that one token's place weighs far more than rounding does
SHIFT = 100
CONTROLS = {
    "unmasked": "No mask and no positions: shuffle, run, and undo the shuffle",
    "one-layer": "One causal layer without positions: shuffle the prefix",
    "two-layers": "Two causal layers without positions: shuffle the prefix",
    "shift": f"The model itself: add {SHIFT} to every position",
    "norm": "The length of a vector, before and after its rotation",
}


def measure(context: Context) -> Findings:
    """Shuffle within each span, and then all at once. The last input and its target stay where they are."""
    tokens, documents = context.windows(4 * context.samples)
    first = int(context.data.start is not None)  # a start token stays too
    prefix = context.inside - 1 - first  # how many tokens are shuffled
    rows = []
    for cell in context.cells_inside():
        intact_state, intact_log_probs, intact_loss = _last_output(cell, tokens)
        for span in [span for span in SPANS if span < prefix] + [prefix]:
            mixed = tokens.copy()
            mixed[:, first:-2] = shuffled(tokens[:, first:-2], span)
            state, log_probs, loss = _last_output(cell, mixed)
            divergence = F.kl_div(log_probs, intact_log_probs, log_target=True, reduction="batchmean")
            row = {
                "span": span,
                "whole": span == prefix,
                "output_change": float(relative_change(state, intact_state).mean()),
                "divergence": float(divergence),
            }
            rows.append(cell.keys | row | with_interval("loss_change", loss - intact_loss, documents))

    controls = []
    if isinstance(context.model, Transformer):
        ids = context.batches(tokens[:2, :-1])[0][:, -CONTROL_TOKENS:]
        with torch.autocast(ids.device.type, enabled=False), precision(ids.device, bf16=False):
            for name, changes in _controls(context.model, ids):
                change = float(changes.max())
                controls.append(
                    {"name": name, "meaning": CONTROLS[name], "change": change, "changes": change > ROUNDING}
                )
    else:
        context.notes.append(f"there is no exact control, since {LACKS_OUR_LAYERS}")
    return {"rows": rows, "controls": controls}


def _last_output(cell: Context, tokens: np.ndarray) -> tuple[Tensor, Tensor, np.ndarray]:
    """The state, the log-probabilities and the loss at the last position of each window."""
    state = torch.cat([last_hidden(cell.model, ids[:, :-1], 1)[:, 0] for ids in cell.batches(tokens)])
    losses = token_losses(cell.model, state, cell.tensor(tokens[:, -1]))
    return state, cell.model.logits(state).float().log_softmax(dim=-1), losses.cpu().numpy()


def shuffled(tokens: np.ndarray, span: int) -> np.ndarray:
    """Each row shuffled within spans of this many tokens, which are counted back from its end."""
    spans_from_end = np.arange(tokens.shape[1])[::-1] // span
    # Noise below 1 reorders the tokens of a span, and never moves one into another span.
    order = np.argsort(np.random.default_rng(0).random(tokens.shape) - spans_from_end)
    return np.take_along_axis(tokens, order, axis=1)


def relative_change(after: Tensor, before: Tensor) -> Tensor:
    """How far each vector has moved, as a share of its length."""
    return (after - before).norm(dim=-1) / before.norm(dim=-1)


def _controls(model: Transformer, ids: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the relative changes of each control that applies, on the model's own weights.

    Where an identity holds, it holds for any weights, and only rounding makes a change.
    """
    blocks: list[Any] = list(model.blocks)
    count = ids.shape[1]
    generator = torch.Generator().manual_seed(0)
    order = [*torch.randperm(count - 1, generator=generator).tolist(), count - 1]  # the last token stays
    intact = x = model.token_vectors(ids)
    mixed = x[:, order]
    yield "unmasked", relative_change(_unmasked(blocks, mixed), _unmasked(blocks, x)[:, order])

    for name, block in zip(("one-layer", "two-layers"), itertools.cycle(blocks)):
        mixed, intact = block(mixed, None, None), block(intact, None, None)  # no positions, and no cache
        yield name, relative_change(mixed, intact)[:, -1]

    if not model.why_too_long(count + SHIFT):
        # The unshifted input is padded, so that a scaling that follows the length is the same for both.
        unshifted = model.hidden(F.pad(ids, (0, SHIFT)))[:, :count]
        yield "shift", relative_change(model.hidden(ids, start=SHIFT), unshifted)

    plan = as_banded(model.plan(torch.arange(count, device=ids.device), count)[0])
    rotate = plan.bands[0].key  # the first layer's rotation of its nearest keys, if any (model/banded.py)
    if rotate and not plan.content_scores:
        _, keys, _ = blocks[0].attention.project(blocks[0].attention_norm(x))
        yield "norm", abs(rotate(keys).norm(dim=-1) / keys.norm(dim=-1) - 1)


def _unmasked(blocks: list[Any], x: Tensor) -> Tensor:
    """Run the blocks with no positions, and with every token in sight of every other."""
    for block in blocks:
        q, k, v = (part.transpose(1, 2) for part in block.attention.project(block.attention_norm(x)))
        mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        x = x + block.attention.out(mixed.transpose(1, 2).flatten(-2))
        x = x + block.mlp(block.mlp_norm(x))
    return x


def explain(findings: Findings) -> Explanation:
    rows = findings["rows"]
    whole = next(row for row in rows if row["whole"])
    meaning = (
        f"Shuffling all earlier tokens moves the loss by {whole['loss_change']:+.2f} nats "
        f"({whole['label']}). A model that ignored order would have 0."
    )
    output = Column("output_change", "output change", ".3f")
    divergence = Column("divergence", "KL (nats)", ".3f")
    loss = Column("loss_change", "loss change (nats)", ".3f")
    named = [row | {"span": "all"} if row["whole"] else row for row in rows]
    tables = [row_table(named, Column("label"), Column("span", "span"), output, divergence, loss)]
    controls = [
        [row["meaning"], f"{row['change']:.1e}", "changes" if row["changes"] else "the same"]
        for row in findings["controls"]
    ]
    if controls:
        tables.append(table(["Exact controls, on these weights", "relative change", ""], controls))
    span = Column("span", "shuffled within spans of this many tokens")
    return Explanation(meaning, tables, [Plot(rows, span, output), Plot(rows, span, loss)])
