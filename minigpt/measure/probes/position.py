"""How well a linear probe reads a token's position from each layer (after Haviv et al., arXiv 2203.16634)."""

import numpy as np
import torch
from torch import Tensor

from minigpt.measure.driver import NOT_FINITE
from minigpt.measure.probes.context import Context, Findings, NotApplicable, with_interval
from minigpt.measure.probes.explanation import Column, Explanation, Plot, row_table
from minigpt.measure.statistics import Totals, behind_best
from minigpt.model.layers import layer_states
from minigpt.support.tables import listing

BINS = 16  # the classifier names one of this many ranges of positions
PLACES = 256  # the most positions that are read in a window
RIDGE = 1e-3  # it is added to the diagonal of the covariance, which can then always be inverted


def measure(context: Context) -> Findings:
    """Fit a classifier to each layer's states in every other document, and score it on the rest."""
    context.require_text()
    model, length = context.model, context.inside
    tokens, documents = context.windows(4 * context.samples)
    is_fitted = torch.tensor(np.isin(documents, np.unique(documents)[::2]))
    if is_fitted.all():
        raise NotApplicable("it is fitted and scored on different documents, and only one is long enough")
    scored_documents = documents[~is_fitted.numpy()]

    places = torch.linspace(0, length - 1, min(length, PLACES)).long()
    bins = places * min(BINS, length) // length
    middles = bins.bincount(places.double()) / bins.bincount()  # each bin's mean position
    by_batch = []
    for ids in context.batches(tokens[:, :-1]):
        by_batch.append([states[:, places].cpu() for states in layer_states(model, ids)])
    rows, totals = [], []
    for layer, batches in enumerate(zip(*by_batch, strict=True)):
        states = torch.cat(batches).double()  # on the CPU, since Apple's GPUs have no float64
        if not states.isfinite().all():  # the guesses would still be numbers
            raise NotApplicable(NOT_FINITE)
        scores = linear_classifier(states[is_fitted], bins, states[~is_fitted])
        # The median of the classifier's probabilities is the guess with the least absolute error.
        median_bins = (scores.softmax(dim=-1).cumsum(dim=-1) < 0.5).sum(dim=-1)  # [windows, places]
        guesses = middles[median_bins]
        errors = (guesses - places).abs().mean(dim=1).numpy()
        accuracy = float((scores.argmax(dim=-1) == bins).double().mean())
        row = {"label": model.settings.pos, "layer": layer, "accuracy": accuracy}
        rows.append(row | with_interval("error", errors, scored_documents))
        totals.append(Totals(np.bincount(scored_documents, errors), np.bincount(scored_documents)))
    for row, is_behind in zip(rows, behind_best(totals), strict=True):
        row["behind_best"] = is_behind
    # A blind guess names the middle of the window, and so is off by a quarter of its length on average.
    return {"rows": rows, "bins": len(middles), "blind_error": length / 4}


def linear_classifier(fitted: Tensor, classes: Tensor, scored: Tensor) -> Tensor:
    """Class scores from linear discriminant analysis, which has a closed form and so nothing to tune.

    It is fitted to `fitted` and applied to `scored`, which are both [windows, places, dim]. `classes` is
    [places], and the result is [windows, places, number of classes].
    """
    centre, spread = fitted.mean(dim=(0, 1)), fitted.std(dim=(0, 1)) + 1e-12
    fitted, scored = (fitted - centre) / spread, (scored - centre) / spread
    means = torch.stack([fitted[:, classes == number].mean(dim=(0, 1)) for number in classes.unique()])
    residuals = (fitted - means[classes]).flatten(0, 1)
    covariance = residuals.T @ residuals / len(residuals) + RIDGE * torch.eye(len(centre))
    weights = torch.linalg.solve(covariance, means.T)
    return scored @ weights - (means @ weights).diagonal() / 2


def explain(findings: Findings) -> Explanation:
    rows = findings["rows"]
    blind = findings["blind_error"]
    best = min(rows, key=lambda row: row["error"])
    tied = [str(row["layer"]) for row in rows if not row["behind_best"]]
    if best["behind_best"] is None:
        where = "One document gives no interval, so no layer is shown to be best"
    elif len(tied) > 1:
        where = f"Layers {listing(tied)} tie, within the noise"
    else:
        where = f"It is easiest to read after layer {best['layer']}"
    meaning = (
        f"Position can be read to within {best['error']:.0f} tokens. {where}. "
        f"An error near {blind:.0f} means that a layer does not show it."
    )
    if best["error"] > 0.95 * blind:
        meaning = "No layer shows a token's position: the probe does no better than a blind guess."

    layer = Column("layer", "after layer")
    error = Column("error", "mean error (tokens)", ".1f")
    accuracy = Column("accuracy", f"right bin of {findings['bins']}", ".1%")
    guess = {"layer": "a blind guess", "error": blind, "accuracy": 1 / findings["bins"]}
    table = row_table([*rows, guess], layer, error, accuracy)
    look = {"xscale": "linear", "xticks": range(0, len(rows), 1 + len(rows) // 16), "ylim": (0, None)}
    return Explanation(meaning, [table], [Plot(rows, layer, error, chance=blind, look=look)])
