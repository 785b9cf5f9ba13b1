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
from minigpt.positions.scalings import AUTO
from minigpt.positions.scheme import Band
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
        yield from _band_figures(model, positions)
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
            f"The first layer reads one token over and over, {length:,} tokens in all, so only position "
            "tells its keys apart. This is the last query's score for each key, minus its best score."
        )
        yield caption, _lines(scores - scores.amax(dim=-1, keepdim=True), "score", trained)


def _vector_figures(vectors: Tensor | None, trained: int) -> Iterator[tuple[str, Figure]]:
    """Plots of the vectors [positions, dim] that are added to the tokens, if any are."""
    if vectors is None or not vectors.any():
        return
    caption = "The vector that is added to the token at each position. Each row is one of its numbers."
    yield caption, _heat_map(vectors.T, "position", "dimension", trained)
    step = math.ceil(len(vectors) / 1024)  # so that the map's side is at most 1,024
    unit = torch.nn.functional.normalize(vectors[::step], dim=-1)
    caption = (
        "The cosine similarity of two positions' vectors, which is 1 if they point the same way. "
        "A wide red diagonal makes neighbours alike."
    )
    yield caption, _heat_map(unit @ unit.T, "position", "position", trained, step)


def _band_figures(model: Transformer, positions: Tensor) -> Iterator[tuple[str, Figure]]:
    """Plots of the bias and the rotation with which the first layer's last query meets each key.

    A scaling may treat far keys apart or hide them, so each key is drawn from the band that holds it
    (positions/scheme.py). A key that is in no band stays NaN, which is not drawn.
    """
    settings, length = model.settings, len(positions)
    bands = as_banded(model.plan(positions, length)[0]).bands
    rotations = [rotation for band in bands for rotation in (band.query, band.key) if rotation]
    pairs = max((rotation.cos.shape[1] for rotation in rotations), default=0)  # A scheme may widen q and k.
    distances = positions.flip(0)  # of each key from the last query
    biases = torch.full((length, settings.heads), math.nan, device=model.device)
    cosines = torch.full((length, pairs), math.nan, device=model.device)
    for band in bands:
        in_reach = (distances >= band.start) & (distances < (band.stop or length))
        keys = positions[in_reach & (positions >= band.since) & (positions < (band.until or length))]
        if band.bias is None:
            biases[distances[keys]] = 0
        else:
            biases[distances[keys]] = band.bias[:, distances[keys]].T.float()
        cosines[distances[keys]] = _cosines(band, keys)

    if any(band.bias is not None for band in bands):
        caption = "The bias, a number that each head adds to a score, by the key's distance."
        yield caption, _lines(biases.T, "bias", settings.context)
    if rotations:
        caption = (
            "Queries and keys are turned by their positions, two numbers (a pair) at a time. "
            f"This is the cosine of each pair's angle between the last of {length:,} tokens and each key. "
            "Unscaled, the lower pairs turn so slowly that they meet new angles past 1×. "
            "A scaling may also strengthen or fade a pair, or hide keys, which are then grey."
        )
        if settings.rope_scaling == AUTO:
            caption += f" At this length, auto is {settings.at(length).rope_scaling}."
        yield caption, _heat_map(cosines.T, "distance (tokens)", "pair", settings.context)


def _cosines(band: Band, keys: Tensor) -> Tensor:
    """The cosine of the angle between the last query and these keys, times any gain: [keys, pairs]."""
    query_cos, query_sin, key_cos, key_sin = torch.tensor([1.0, 0.0, 1.0, 0.0], device=keys.device)  # no turn
    if band.query:
        query_cos, query_sin = band.query.cos[-1], band.query.sin[-1]
    if band.key:
        key_cos, key_sin = band.key.cos[keys], band.key.sin[keys]
    cosines = query_cos * key_cos + query_sin * key_sin  # cos(a − b)
    if band.damping is not None:  # The query carries this gain, but attention divides it out again.
        cosines = cosines / band.damping[-1]
    return cosines.float()


def _heat_map(values: Tensor, across: str, down: str, trained: int, step: int = 1) -> Figure:
    """A map of values [rows, tokens], with axes named `across` and `down`. A cell spans `step` each way."""
    figure, [axes] = new_figure(width=5.4, height=3.8)
    values = values.float().cpu()
    height, width = (step * size for size in values.shape)
    limit = float(values.abs().flatten()[:1_000_000].nanquantile(0.99))
    image = axes.imshow(
        values.numpy(), "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", extent=(0, width, height, 0)
    )
    figure.colorbar(image)
    axes.set(xlabel=across, ylabel=down, facecolor="grey")  # which shows where a value is NaN
    axes.grid(False)
    if width > trained:
        axes.axvline(trained, color="black", linestyle="--")
    return figure


def _lines(values: Tensor, name: str, trained: int) -> Figure:
    """A line for each of a few heads, from values [heads, distances]."""
    figure, [axes] = new_figure(width=5.4, height=3.8)
    for head in range(0, len(values), math.ceil(len(values) / MOST_LINES)):
        # The dots show a lone key among hidden ones, which no line would reach.
        axes.plot(values[head].tolist(), linewidth=0.9, marker=".", markersize=2, label=f"head {head}")
    axes.set(xlabel="distance (tokens)", ylabel=name)
    axes.update_datalim([(values.shape[1], 0)], updatey=False)  # Hidden keys keep their room on the axis.
    if values.shape[1] > trained:
        axes.axvline(trained, color="black", linestyle="--", label="training length")
    legend(figure, axes, loc="outside lower center", ncols=4)
    return figure
