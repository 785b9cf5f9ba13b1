"""Our ratios of perplexity beside published ones, each under its paper's protocol."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minigpt.report.document import Section, Table
from minigpt.report.lines import cell
from minigpt.study.arms import Arm
from minigpt.study.claims import CHEN, HAVIV, PRESS
from minigpt.study.effects import difference
from minigpt.study.evidence import Evidence, get
from minigpt.study.observations import Basis, Variant
from minigpt.study.statistics import BySeed, Estimate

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
    ours: BySeed  # a difference of losses


def beside_the_papers(arms: list[Arm]) -> Section:
    rows = [
        [
            r.what,
            f"{r.published:.2f}",
            cell(ours := r.ours.estimate().exp(), ",.2f"),
            _remark(ours, r.published),
            r.source,
        ]
        for r in _ratios(Evidence(arms))
        if r.ours
    ]
    caption = (
        "Ratios of perplexity. The papers' models have 100 million parameters or more, other text and "
        "lengths, and no induction loss. Our same-targets has a stride of half of 1×, where the paper's is "
        "1, so at 1× our targets have less context: a model that keeps to its last 1× of tokens gains what "
        "window gains. Our sliding has a stride of half the length, where the paper's is 256."
    )
    return Section(
        "Beside the papers",
        [Table(caption, ["Ratio", "Published", "Ours", "Here", "Source"], rows, prose=True)] if rows else [],
    )


def _remark(ours: Estimate, published: float) -> str:
    here, there = ours.mean - 1, published - 1
    if max(abs(here), abs(there)) <= ALIKE or (ours.low or math.inf) <= published <= (ours.high or 0):
        return "alike"
    if here * there < 0 and min(abs(here), abs(there)) > ALIKE:
        return "the other way"
    if abs(here) > 2 * abs(there):
        return "a far larger change"
    return "a far smaller change" if 2 * abs(here) < abs(there) else "alike"


def _name(arms: dict[str, Arm], pos: str) -> str:
    scale = arms[pos]["pos_scale"] if pos in arms else 1
    return pos if scale == 1 else f"{pos} (scale {scale:g})"


def _of_schemes(arms: dict[str, Arm]) -> Iterator[Ratio]:
    text = f", on {next(iter(arms.values())).named['data']}"
    for pos in [pos for pos in SCHEMES if pos != "none"]:
        gap = difference(*(get(arms.get(name), "validation", "loss") for name in (pos, "none")))
        yield Ratio(
            f"{_name(arms, pos)} relative to none{text}",
            f"{HAVIV}, Table 1",
            SCHEMES[pos] / SCHEMES["none"],
            gap,
        )
    tables = (("chunks", CHUNKS, (2, 7), "Table 2"), ("same-targets", STRIDE_1, (2, 4), "Tables 13 to 15"))
    for protocol, table, multiples, place in tables:
        for pos, (at_home, *beyond) in table.items():
            for multiple, published in zip(multiples, beyond, strict=True):
                rise = difference(*(_loss(arms.get(pos), protocol, m) for m in (multiple, 1)))
                what = f"{_name(arms, pos)} at {multiple}× relative to 1×, {protocol}{text}"
                yield Ratio(what, f"{PRESS}, {place}", published / at_home, rise)


def _ratios(e: Evidence) -> Iterator[Ratio]:
    for arms in filter(None, [e.prose, e.copying if e.copying != e.prose else {}]):
        yield from _of_schemes(arms)
    rope = e.extendable
    found = [("linear, untuned,", "Table 3", LINEAR, _loss(rope, "sliding", 4, Variant("linear")))]
    for scaling, (steps, published) in TUNED.items():
        if arm := e.tuned(scaling):
            what = f"{scaling.replace('none', 'unscaled')}, tuned for {arm['steps']:,} steps,"
            found.append((what, f"Table 1, after {steps:,} steps", published, _loss(arm, "sliding", 1)))
    for what, place, published, ours in found:
        rise = difference(ours, _loss(rope, "sliding", 1))
        yield Ratio(f"{what} at 4× relative to 1×, sliding", f"{CHEN}, {place}", published / LLAMA, rise)


def _loss(arm: Arm | None, protocol: str, multiple: int, variant: Variant | None = None) -> BySeed:
    def is_sampled(basis: Basis) -> bool:  # which gives each length other targets
        return protocol != "same-targets" and "at most" in basis.targets

    found = get(arm, "evaluate", "loss", variant, length=arm and multiple * arm["context"]).values
    return BySeed(
        {key: value for key, value in found.items() if key[0].protocol == protocol and not is_sampled(key[0])}
    )
