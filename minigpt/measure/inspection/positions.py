"""Plots of a model's own positions: its vectors, its biases, its rotations, and what they do to a score."""

import math
from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor

from minigpt.measure.inspection.attention import attention_rows
from minigpt.model.banded import as_banded
from minigpt.model.language_model import LanguageModel
from minigpt.model.transformer import Transformer
from minigpt.support.figures import legend, new_figure

LONGEST = 4096  # the most positions in a plot
LONGEST_IF_WRAPPED = 256  # for a model that runs through transformers, which holds all attention weights
MOST_LINES = 7  # in a plot, where each line is a head


def position_figures(model: LanguageModel, token: int, longest_text: int) -> Iterator[tuple[str, Figure]]:
    """Yield the caption and the figure of each plot that applies to the model's positional scheme.

    For the last plot, the model reads `token` over and over.
    """
    trained = model.settings.context
    length = min(max(longest_text, 2 * trained), model.max_length or LONGEST, LONGEST)
    if isinstance(model, Transformer):
        positions = torch.arange(length, device=model.device)
        vectors = model.scheme.embed(model.tokens.new_zeros(1, length, model.settings.dim), positions)[0]
        yield from _vector_figures(vectors, trained)
        # The first layer's first band holds the bias and the rotation of its nearest keys (model/banded.py).
        band = as_banded(model.plan(positions, length)[0]).bands[0]
        if band.bias is not None:
            caption = "The bias that each head adds to a score, by the key's distance."
            yield caption, _lines(band.bias[:, :length], "bias", trained)
        if band.key is not None:
            caption = "The cosine of each pair's angle. Unscaled, slow pairs meet new angles past 1×."
            yield caption, _heat_map(band.key.cos.T, "pair", trained)
    else:
        length = min(length, LONGEST_IF_WRAPPED)
        yield from _vector_figures(model.position_table, trained)

    ids = [token] * length
    if model.start_id is not None:
        ids[0] = model.start_id
    first_layer = next(attention_rows(model, ids, [length - 1]), None)
    if first_layer is not None:
        scores = first_layer[:, 0].flip(-1).log()  # [heads, distances]: the log undoes the softmax
        caption = (
            "The first layer reads one token many times over, so only position tells its keys apart. "
            "This is the last query's score for each key, minus its best score."
        )
        yield caption, _lines(scores - scores.amax(dim=-1, keepdim=True), "score", trained)


def _vector_figures(vectors: Tensor | None, trained: int) -> Iterator[tuple[str, Figure]]:
    """Plots of the vectors [positions, dim] that are added to the tokens, if any are."""
    if vectors is None or not vectors.any():
        return
    yield (
        "The vector that is added to the token at each position.",
        _heat_map(vectors.T, "dimension", trained),
    )
    step = math.ceil(len(vectors) / 1024)  # so that the map's side is at most 1,024
    unit = torch.nn.functional.normalize(vectors[::step], dim=-1)
    caption = "The cosine similarity of two positions' vectors. A wide red diagonal makes neighbours alike."
    yield caption, _heat_map(unit @ unit.T, "position", trained, step)


def _heat_map(values: Tensor, name: str, trained: int, step: int = 1) -> Figure:
    """A map of values [rows, positions], whose rows are called `name`. A cell spans `step` each way."""
    figure, [axes] = new_figure(width=5.4, height=3.8)
    values = values.float().cpu()
    height, width = (step * size for size in values.shape)
    limit = float(values.abs().flatten()[:1_000_000].quantile(0.99))
    image = axes.imshow(
        values.numpy(), "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", extent=(0, width, height, 0)
    )
    figure.colorbar(image)
    axes.set(xlabel="position", ylabel=name)
    axes.grid(False)
    if width > trained:
        axes.axvline(trained, color="black", linestyle="--")
    return figure


def _lines(values: Tensor, name: str, trained: int) -> Figure:
    """A line for each of a few heads, from values [heads, distances]."""
    figure, [axes] = new_figure(width=5.4, height=3.8)
    for head in range(0, len(values), math.ceil(len(values) / MOST_LINES)):
        axes.plot(values[head].tolist(), linewidth=0.9, label=f"head {head}")
    axes.set(xlabel="distance (tokens)", ylabel=name)
    if values.shape[1] > trained:
        axes.axvline(trained, color="black", linestyle="--", label="training length")
    legend(figure, axes, loc="outside lower center", ncols=4)
    return figure
