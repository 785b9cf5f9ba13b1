"""How well a linear probe reads a token's position from each layer (after Haviv et al., arXiv 2203.16634)."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from minigpt.measure.probes.context import Findings, NotApplicable, ProbeContext, batches, with_interval
from minigpt.measure.statistics import Totals, behind_best
from minigpt.model.layers import layer_states
from minigpt.support.figures import legend, new_figure, plot_lines
from minigpt.support.tables import listing, shown, table

BINS = 16
PLACES = 256  # the most positions that are read in a window
RIDGE = 1e-3


def measure(context: ProbeContext) -> Findings:
    context.require_text()
    model, length = context.model, context.inside
    tokens, documents = context.windows(length, 4 * context.samples)
    fitted = np.isin(documents, np.unique(documents)[::2])
    if fitted.all():
        raise NotApplicable("it is fitted and scored on different documents, and only one is long enough")

    places = torch.linspace(0, length - 1, min(length, PLACES)).long()
    bins = places * min(BINS, length) // length
    middles = torch.stack([places[bins == number].double().mean() for number in bins.unique()])
    by_batch = [
        [x[:, places].cpu() for x in layer_states(model, ids)] for ids in batches(tokens[:, :-1], model)
    ]
    rows, totals, chosen = [], [], torch.from_numpy(fitted)
    for layer, states in enumerate(map(torch.cat, zip(*by_batch, strict=True))):
        scores = linear_classifier(states[chosen].double(), bins, states[~chosen].double())
        # The median of its belief is the guess with the least absolute error.
        guesses = middles[(scores.softmax(dim=-1).cumsum(dim=-1) < 0.5).sum(dim=-1)]
        errors = (guesses - places).abs().mean(dim=1).numpy()
        accuracy = float((scores.argmax(dim=-1) == bins).double().mean())
        row = {"label": model.settings.pos, "layer": layer, "accuracy": accuracy}
        rows.append(row | with_interval("error", errors, documents[~fitted]))
        totals.append(Totals(np.bincount(documents[~fitted], errors), np.bincount(documents[~fitted])))
    rows = [row | {"behind_best": behind} for row, behind in zip(rows, behind_best(totals), strict=True)]
    return {"rows": rows, "bins": len(middles), "blind_error": length / 4, "notes": []}


def linear_classifier(fitted: Tensor, classes: Tensor, scored: Tensor) -> Tensor:
    """Linear discriminant analysis, which has a closed form and so nothing to tune.

    `fitted` and `scored` are [windows, places, dim], and `classes` is [places]. Returns class scores.
    """
    centre, size = fitted.mean(dim=(0, 1)), fitted.std(dim=(0, 1)) + 1e-12
    fitted, scored = (fitted - centre) / size, (scored - centre) / size
    means = torch.stack([fitted[:, classes == number].mean(dim=(0, 1)) for number in classes.unique()])
    residuals = (fitted - means[classes]).flatten(0, 1)
    covariance = residuals.T @ residuals / len(residuals) + RIDGE * torch.eye(residuals.shape[1])
    weights = torch.linalg.solve(covariance, means.T)
    return scored @ weights - (means @ weights).diagonal() / 2


def meaning(findings: Findings) -> str:
    best = min(findings["rows"], key=lambda row: row["error"])
    if best["error"] > 0.95 * findings["blind_error"]:
        return "No layer shows a token's position: the probe does no better than a blind guess."
    tied = [str(row["layer"]) for row in findings["rows"] if not row["behind_best"]]
    if best["behind_best"] is None:
        where = "One document gives no interval, so no layer is shown to be best"
    elif len(tied) > 1:
        where = f"Layers {listing(tied)} tie, within the noise"
    else:
        where = f"It is easiest to read after layer {best['layer']}"
    return (
        f"Position can be read to within {best['error']:.0f} tokens. {where}. "
        f"An error near {findings['blind_error']:.0f} means that a layer does not show it."
    )


def describe(findings: Findings) -> str:
    rows = [
        [str(r["layer"]), shown(r, "error", ".1f"), shown(r, "accuracy", ".1%")] for r in findings["rows"]
    ]
    blind = ["a blind guess", f"{findings['blind_error']:.1f}", f"{1 / findings['bins']:.1%}"]
    return table(["after layer", "mean error (tokens)", f"right bin of {findings['bins']}"], [*rows, blind])


def draw(findings: Findings) -> Figure:
    figure, [axes] = new_figure()
    axes.axhline(findings["blind_error"], color="grey", linewidth=0.8, label="a blind guess")
    plot_lines(axes, findings["rows"], "layer", "error")
    legend(axes, axes)
    axes.set(xlabel="after layer", ylabel="mean error of the position (tokens)", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    return figure
