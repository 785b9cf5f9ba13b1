"""How far the last token's output and loss move when the tokens before it are shuffled."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from minigpt.kernels.products import precision
from minigpt.loading import why_not_ours
from minigpt.measure.probes.context import Findings, ProbeContext, batches, with_interval
from minigpt.measure.statistics import ROUNDING
from minigpt.model.banded import as_banded
from minigpt.model.layers import last_hidden
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Block, Transformer
from minigpt.support.figures import doubling_axis, legend, new_figure, plot_lines
from minigpt.support.tables import shown, table

SPANS = (2, 4, 16, 64)
TOKENS = 32  # few, so that one token's place weighs far more than rounding does
SHIFT = 100

MEANINGS = {
    "unmasked": "No mask and no positions: shuffle, run, and undo the shuffle",
    "one-layer": "One causal layer without positions: shuffle the prefix",
    "two-layers": "Two causal layers without positions: shuffle the prefix",
    "shift": f"The model itself: add {SHIFT} to every position",
    "norm": "The length of a vector, before and after its rotation",
}


def measure(context: ProbeContext) -> Findings:
    tokens, documents = context.windows(context.inside, 4 * context.samples)
    fixed = int(context.data.start is not None)  # a start token stays first
    prefix, rows = context.inside - 1 - fixed, []
    for model, _, keys in context.variants():
        intact, intact_loss = _last_output(model, tokens)
        for span in [*(span for span in SPANS if span < prefix), prefix]:
            mixed = np.concatenate([tokens[:, :fixed], shuffled(tokens[:, fixed:], span)], axis=1)
            output, loss = _last_output(model, mixed)
            before, after = (model.logits(x).float().log_softmax(dim=-1) for x in (intact, output))
            row = keys | {"span": span, "whole": span == prefix}
            row["output_change"] = float(relative_change(output, intact).mean())
            row["divergence"] = float(F.kl_div(after, before, log_target=True, reduction="batchmean"))
            rows.append(row | with_interval("loss_change", loss - intact_loss, documents))
    if reason := why_not_ours(context.model):
        return {"rows": rows, "controls": [], "notes": [f"there is no exact control, since {reason}"]}
    ids = batches(tokens[:2, :-1], context.model)[0]
    with torch.autocast(ids.device.type, enabled=False), precision(ids.device, bf16=False):
        return {"rows": rows, "controls": controls(context.model, ids), "notes": []}


def shuffled(tokens: np.ndarray, span: int) -> np.ndarray:
    """The last input and its target stay. The rest are shuffled within spans, counted back from there."""
    prefix = tokens.shape[1] - 2
    spans = -(np.arange(prefix)[::-1] // span)
    order = np.argsort(spans + np.random.default_rng(0).random((len(tokens), prefix)), axis=1)
    return np.concatenate([np.take_along_axis(tokens, order, axis=1), tokens[:, prefix:]], axis=1)


def _last_output(model: Transformer, tokens: np.ndarray) -> tuple[Tensor, np.ndarray]:
    hidden = torch.cat([last_hidden(model, ids[:, :-1], 1)[:, 0] for ids in batches(tokens, model)])
    targets = torch.from_numpy(tokens[:, -1]).to(hidden.device)
    return hidden, token_losses(model, hidden, targets).cpu().numpy()


def meaning(findings: Findings) -> str:
    row = next(row for row in findings["rows"] if row["whole"])
    return (
        f"Shuffling all earlier tokens moves the loss by {row['loss_change']:+.2f} nats ({row['label']}). "
        "A model that ignored order would have 0."
    )


def describe(findings: Findings) -> str:
    shuffles = [
        [
            row["label"],
            "all" if row["whole"] else str(row["span"]),
            *(shown(row, name, ".3f") for name in ("output_change", "divergence", "loss_change")),
        ]
        for row in findings["rows"]
    ]
    checks = [
        [row["meaning"], shown(row, "change", ".1e"), "changes" if row["changes"] else "the same"]
        for row in findings["controls"]
    ]
    tables = [table(["", "span", "output change", "KL (nats)", "loss change (nats)"], shuffles)]
    tables += [table(["Exact controls, on these weights", "relative change", ""], checks)] if checks else []
    return "\n\n".join(tables)


def draw(findings: Findings) -> Figure:
    figure, panels = new_figure(2, width=5)
    titles = {"output_change": "relative change of the last output", "loss_change": "rise in its loss (nats)"}
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        plot_lines(axes, findings["rows"], "span", name)
        legend(axes, axes)
        doubling_axis(axes, "shuffled within spans of this many tokens")
        axes.set_ylabel(title)
    return figure


def controls(model: Transformer, ids: Tensor) -> list[dict[str, Any]]:
    """Identities that hold for any weights, checked on a model's own. Only rounding can move an exact one."""
    ids = ids[:, -TOKENS:]
    blocks: list[Any] = list(model.blocks)
    x, count = model.token_vectors(ids), ids.shape[1]
    order = [*torch.randperm(count - 1, generator=torch.Generator().manual_seed(0)).tolist(), count - 1]

    changes = {"unmasked": relative_change(_unmasked(blocks, x[:, order]), _unmasked(blocks, x)[:, order])}
    for name, some in (("one-layer", blocks[:1]), ("two-layers", (2 * blocks)[:2])):
        changes[name] = relative_change(_causal(some, x[:, order])[:, -1], _causal(some, x)[:, -1])
    if not model.why_too_long(count + SHIFT):
        # Padded, so that a scaling that follows the length is the same on both sides.
        longer = F.pad(ids, (0, SHIFT))
        changes["shift"] = relative_change(model.hidden(ids, start=SHIFT), model.hidden(longer)[:, :count])
    first = as_banded(model.plan(torch.arange(count, device=ids.device), count)[0])
    if (rotation := first.bands[0].key) and not first.content_scores:
        _, keys, _ = blocks[0].attention.project(blocks[0].attention_norm(x))
        changes["norm"] = (rotation(keys).norm(dim=-1) / keys.norm(dim=-1) - 1).abs()
    largest = {name: float(change.max()) for name, change in changes.items()}
    return [
        {"name": name, "meaning": MEANINGS[name], "change": change, "changes": change > ROUNDING}
        for name, change in largest.items()
    ]


def relative_change(after: Tensor, before: Tensor) -> Tensor:
    return (after - before).norm(dim=-1) / before.norm(dim=-1)


def _causal(blocks: list[Block], x: Tensor) -> Tensor:
    for block in blocks:
        x = block(x, None, None)
    return x


def _unmasked(blocks: list[Block], x: Tensor) -> Tensor:
    for block in blocks:
        q, k, v = (t.transpose(1, 2) for t in block.attention.project(block.attention_norm(x)))
        mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        x = x + block.attention.out(mixed.transpose(1, 2).flatten(-2))
        x = x + block.mlp(block.mlp_norm(x))
    return x
