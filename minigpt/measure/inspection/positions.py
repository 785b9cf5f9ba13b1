"""A model's own positions: its vectors, its biases, its rotations, and what they do to a score."""

from collections.abc import Iterator
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from minigpt.loading import why_not_ours
from minigpt.model.banded import as_banded, attention_weights
from minigpt.model.layers import layer_operands
from minigpt.model.transformer import Transformer
from minigpt.support.figures import as_png, legend, new_figure, plot_lines

LONGEST, LONGEST_ELSEWHERE = 4096, 256  # transformers holds every layer's whole attention
HEADS = 7  # the most lines in a plot
Figures = Iterator[tuple[str, Figure]]


def attention_rows(model: Any, ids: list[int], queries: list[int]) -> Iterator[Tensor]:
    """For each layer, [heads, these queries, keys]."""
    tokens = torch.tensor([ids], device=model.tokens.device)
    if why_not_ours(model):
        yield from (weights[0][:, queries].float() for weights in model.attention_maps(tokens))
        return
    for o in layer_operands(model, tokens):
        spans = [slice(0, len(ids))] if len(queries) == len(ids) else [slice(at, at + 1) for at in queries]
        rows = (attention_weights(o, span)[0] for span in spans)
        yield torch.cat([torch.nn.functional.pad(row, (0, len(ids) - row.shape[-1])) for row in rows], dim=1)


def position_figures(
    scaled: dict[str, Transformer], token: int, longest: int, title: str
) -> list[dict[str, Any]]:
    """Each with its `caption`, its `png`, and the number of the `scaling` that it shows."""
    found = []
    for number, (name, model) in enumerate(scaled.items()):
        most = LONGEST_ELSEWHERE if why_not_ours(model) else LONGEST
        length = min(max(longest, 2 * model.settings.context), model.max_length or most, most)
        for caption, figure in (
            *_vectors(model, length),
            *_plan(model, length),
            *_scores(model, token, length),
        ):
            found.append(
                {"caption": caption, "png": as_png(figure, f"{title[-40:]}: {name}"), "scaling": number}
            )
    return found


def _vectors(model: Any, length: int) -> Figures:
    if why_not_ours(model):
        vectors = model.position_table
    else:
        zeros = model.tokens.new_zeros(1, length, model.settings.dim)
        vectors = model.scheme.embed(zeros, torch.arange(length, device=zeros.device))[0]
    if vectors is None or not vectors.any():
        return
    yield "The vector that is added to the token at each position.", _map(model, vectors.T, "dimension")
    unit = torch.nn.functional.normalize(vectors[:: -(-len(vectors) // 1024)], dim=-1)
    caption = "The cosine similarity of two positions' vectors. A wide red diagonal makes neighbours alike."
    yield caption, _map(model, unit @ unit.T, "position", (len(vectors), len(vectors)))


def _plan(model: Transformer, length: int) -> Figures:
    if why_not_ours(model):
        return
    band = as_banded(model.plan(torch.arange(length, device=model.tokens.device), length)[0]).bands[0]
    if band.bias is not None:
        yield (
            "The bias that each head adds to a score, by the key's distance.",
            _lines(model, band.bias[:, :length], "bias"),
        )
    if band.key is not None:
        caption = "The cosine of each pair's angle. Unscaled, slow pairs meet new angles past 1×."
        yield caption, _map(model, band.key.cos.T, "pair")


def _scores(model: Transformer, token: int, length: int) -> Figures:
    for weights in attention_rows(model, [token] * length, [length - 1]):
        scores = weights[:, 0].flip(-1).log()
        caption = (
            "The first layer reads one token many times over, so only position tells its keys apart. "
            "This is the last query's score for each key, minus its best score."
        )
        yield caption, _lines(model, scores - scores.max(dim=-1, keepdim=True).values, "score")
        return


def _map(model: Transformer, values: Tensor, name: str, size: tuple[int, int] | None = None) -> Figure:
    figure, [axes] = new_figure(width=5.4, height=3.8)
    (height, width), limit = size or values.shape, float(values.abs().flatten()[:1_000_000].quantile(0.99))
    image = axes.imshow(
        values.float().cpu().numpy(),
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
        aspect="auto",
        extent=(0, width, height, 0),
    )
    figure.colorbar(image)
    axes.set(xlabel="position", ylabel=name)
    axes.grid(False)
    _mark_training_length(axes, model, width)
    return figure


def _lines(model: Transformer, values: Tensor, name: str) -> Figure:
    figure, [axes] = new_figure(width=5.4, height=3.8)
    heads = range(0, len(values), -(-len(values) // HEADS))
    rows = [{"label": f"head {h}", "x": x, "y": y} for h in heads for x, y in enumerate(values[h].tolist())]
    plot_lines(axes, rows, "x", "y")
    for line in axes.lines:
        line.set_linewidth(0.9)
    axes.set(xlabel="distance (tokens)", ylabel=name)
    _mark_training_length(axes, model, values.shape[1])
    legend(figure, axes, loc="outside lower center", ncols=4)
    return figure


def _mark_training_length(axes: Any, model: Transformer, length: int) -> None:
    if length > model.settings.context:
        axes.axvline(
            model.settings.context, color="black", linewidth=1, linestyle="--", label="training length"
        )
