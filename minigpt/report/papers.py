"""Our ratios of perplexity beside published ones, each under its paper's protocol."""

from collections.abc import Iterator
from typing import NamedTuple

from pandas import DataFrame

from minigpt.report.document import Section, Table
from minigpt.report.words import say
from minigpt.study.arms import Arm
from minigpt.study.evidence import Evidence, Schemes
from minigpt.study.statistics import as_ratios, as_rows, one_basis, over_seeds, paired
from minigpt.support.tables import Row, shown

HAVIV = "Haviv et al., arXiv 2203.16634"
PRESS = "Press et al., arXiv 2108.12409"
CHEN = "Chen et al., arXiv 2306.15595"
# Perplexities at 512, 1,012 and 3,512 tokens, as chunks; at 512, 1,024 and 2,048 with a stride of 1; at 1×.
CHUNKS = {
    "sinusoidal": (20.05, 43.54, 178.97),
    "rope": (20.07, 21.37, 35.54),
    "t5": (19.65, 18.79, 22.91),
    "alibi": (19.73, 18.73, 18.40),
}
STRIDE_1 = {
    "sinusoidal": (18.35, 204.42, 306.19),
    "t5": (17.92, 18.51, 22.62),
    "alibi": (17.98, 17.92, 18.28),
}
SCHEMES = {"none": 20.97, "learned": 20.42, "sinusoidal": 20.16, "alibi": 19.71}
LLAMA, LINEAR = 7.20, 16.10  # at 1×, and untuned at 4×
TUNED = {"linear": (1000, 6.95), "none": (10_000, 7.69)}  # steps, and perplexity at 4×
ALIKE = 0.02  # a change this small has no direction


class Ratio(NamedTuple):
    what: str
    source: str
    published: float
    ours: DataFrame  # differences of losses


def beside_the_papers(e: Evidence) -> Section:
    rows = []
    for what, source, published, ours in _ratios(e):
        for estimate in as_rows(as_ratios(over_seeds(one_basis(ours), ["basis"]))):
            figures = [f"{published:.2f}", shown(estimate, "mean", ",.2f")]
            rows.append([what, *figures, _remark(estimate, published), source])
    table = Table(say("papers"), ["Ratio", "Published", "Ours", "Here", "Source"], rows, prose=True)
    return Section("Beside the papers", [table] if rows else [])


def _remark(ours: Row, published: float) -> str:
    here, there = ours["mean"] - 1, published - 1
    is_in_the_interval = ours["mean_low"] is not None and ours["mean_low"] <= published <= ours["mean_high"]
    if max(abs(here), abs(there)) <= ALIKE or is_in_the_interval:
        return "alike"
    if here * there < 0 and min(abs(here), abs(there)) > ALIKE:
        return "the other way"
    if abs(here) > 2 * abs(there):
        return "a far larger change"
    if 2 * abs(here) < abs(there):
        return "a far smaller change"
    return "alike"


def _ratios(e: Evidence) -> Iterator[Ratio]:
    yield from _of_schemes(e, e.for_word_order)
    if e.copying != e.for_word_order:
        yield from _of_schemes(e, e.copying)

    at_1x = _loss(e, e.extendable, 1, "sliding")
    what = "{} at 4× relative to 1×, sliding".format
    untuned = _loss(e, e.extendable, 4, "sliding", "linear")
    yield Ratio(what("linear, untuned,"), f"{CHEN}, Table 3", LINEAR / LLAMA, paired(untuned, at_1x))
    for scaling, (steps, published) in TUNED.items():
        if arm := e.tuned(scaling):
            name = f"{scaling.replace('none', 'unscaled')}, tuned for {arm['steps']:,} steps,"
            rise = paired(_loss(e, arm, 1, "sliding"), at_1x)
            yield Ratio(what(name), f"{CHEN}, Table 1, after {steps:,} steps", published / LLAMA, rise)


def _of_schemes(e: Evidence, arms: Schemes) -> Iterator[Ratio]:
    def named(pos: str, words: str) -> str:
        scale = arms[pos]["pos_scale"]
        name = pos if scale == 1 else f"{pos} (scale {scale:g})"
        return f"{name} {words}, on {arms[pos].named['data']}"

    for pos in [pos for pos in SCHEMES if pos in arms and pos != "none"]:
        gap = paired(e.rows(arms[pos], "validation", "loss"), e.rows(arms.get("none"), "validation", "loss"))
        yield Ratio(named(pos, "relative to none"), f"{HAVIV}, Table 1", SCHEMES[pos] / SCHEMES["none"], gap)
    tables = (("chunks", CHUNKS, (2, 7), "Table 2"), ("same-targets", STRIDE_1, (2, 4), "Tables 13 to 15"))
    for protocol, table, multiples, place in tables:
        for pos in [pos for pos in table if pos in arms]:
            at_1x, *beyond = table[pos]
            for multiple, published in zip(multiples, beyond, strict=True):
                rise = paired(_loss(e, arms[pos], multiple, protocol), _loss(e, arms[pos], 1, protocol))
                what = named(pos, f"at {multiple}× relative to 1×, {protocol}")
                yield Ratio(what, f"{PRESS}, {place}", published / at_1x, rise)


def _loss(e: Evidence, arm: Arm | None, multiple: int, protocol: str, scaling: str = "") -> DataFrame:
    """Under any protocol but same-targets, a sample would give each length other targets."""
    losses = e.loss(arm, multiple, scaling, protocol)
    if protocol == "same-targets":
        return losses
    whole = [number for number, basis in e.study.bases.items() if "at most" not in basis.targets]
    return losses[losses["basis"].isin(whole)]
