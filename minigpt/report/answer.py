"""The report's first section: what varied, what each setting did, the main plot and the main table."""

import math
import statistics

from minigpt.report.document import Element, Paragraph, Section, Table
from minigpt.report.lines import cell
from minigpt.study.arms import Arm, value_words
from minigpt.study.effects import Effect, Family, difference, lengths_scored, loss_at
from minigpt.study.statistics import BySeed, Estimate
from minigpt.support.tables import change, listing, number


def answer(families: list[Family], pictures: list[Element]) -> Section:
    if not families:
        return Section("The answer")
    elements: list[Element] = [Paragraph(_what_varied(families))]
    effects = {family.title: family.effects() for family in families}
    for family in families:
        for axis in dict.fromkeys(effect.axis for effect in effects[family.title]):
            text = " ".join(sentence(effect) for effect in effects[family.title] if effect.axis == axis)
            lead = [axis, f"on {family.title}" * (len(families) > 1), family.scope(axis)]
            elements.append(Paragraph(text, lead=", ".join(filter(None, lead)) + ":"))
    if len(texts := {f.text: f.baseline for f in reversed(families) if not f.baseline.task}) > 1:
        values = [
            f"{_mean(arm.get('validation', 'bpb'), '.3f')} on {text}" for text, arm in reversed(texts.items())
        ]
        text = f"texts are not ranked. Their baselines have, in bits per byte, {listing(values)}."
        elements.append(Paragraph(text, lead="data:"))
    elements += [*pictures, *map(_main_table, families), *(table for f in families for table in _rankings(f))]
    return Section("The answer", elements + [_effects_table(*item) for item in effects.items() if item[1]])


def _what_varied(families: list[Family]) -> str:
    varied: dict[str, dict[str, None]] = {}
    for family in families:
        for axis, groups in family.axes.items():
            varied.setdefault(axis, {}).update(
                dict.fromkeys(value_words(v) for group in groups for v in group)
            )
    if len(texts := dict.fromkeys(family.text for family in families)) > 1:
        varied["the text"] = texts
    arms = [arm for family in families for arm in family.arms]
    seeds = sorted({len(arm.runs) for arm in arms})
    each = (
        "one seed" if seeds == [1] else f"{' to '.join(map(str, dict.fromkeys([seeds[0], seeds[-1]])))} seeds"
    )
    what = listing([f"{axis} ({', '.join(values)})" for axis, values in varied.items()] or [""])
    if len(arms) == 1:
        return f"One model, with {each}."
    start = (
        f"{len(arms)} models with {each} each vary in {what}."
        if what
        else f"{len(arms)} models, with {each} each."
    )
    start += " Each effect is averaged over the other settings." * (len(varied) > 1)
    if seeds == [1]:
        return f"{start} One seed gives no interval, so add seeds before you trust a small gap."
    return f"{start} Brackets hold 95% intervals, paired by seed."


def sentence(e: Effect) -> str:
    """Which value won, and by how much: the best against the baseline, or else the runner-up against it."""
    best, where = value_words(e.best), f"{e.metric.where.capitalize()}, " if e.metric.where else ""
    value = e.best if e.best != e.baseline else min(e.changes, key=lambda v: e.changes[v].mean)
    found = e.changes[value]
    if found.low is None:
        verdict = f"{best} is ahead, but with one seed the data cannot tell"
    elif e.tied:
        verdict = f"the data cannot tell {best} from {listing(list(map(value_words, e.tied)))}"
        if worse := len(e.changes) - len(e.tied):
            verdict += ", and the other is worse" if worse == 1 else ", and the others are worse"
    else:
        verdict = f"{best} wins"
    points = f"{100 * abs(found.mean):.1f} points {'higher' if found.mean < 0 else 'lower'}"
    size = change(found.exp().mean) if e.metric.is_ratio else points
    interval = "" if found.low is None else f" ({_signed(found, e).partition('(')[2]}"
    one, other = ("it " * isinstance(v, bool | None) + value_words(v) for v in (value, e.baseline))
    caution = " Which is better depends on the other settings." * e.depends
    return f"{where}{verdict}. With {one}, {e.metric.name} is {size} than with {other}{interval}.{caution}"


def _signed(found: Estimate, e: Effect) -> str:
    if e.metric.is_ratio:
        mean, *ends = (
            f"{'+' * (x >= 1)}{number(100 * (x - 1), ',.1f')}%" for x in found.exp()[:3] if x is not None
        )
    else:
        mean, *ends = (f"{-100 * x:+z.1f}" for x in (found.mean, found.high, found.low) if x is not None)
    return f"{mean} ({' to '.join(ends)})" if ends else mean


def _effects_table(title: str, effects: list[Effect]) -> Table:
    def head(e: Effect) -> str:
        return f"{e.metric.name} {e.metric.where}".strip().capitalize() + ", in points" * (
            not e.metric.is_ratio
        )

    rows: dict[str, dict[str, str]] = {}
    for e in effects:
        for value, found in e.changes.items():
            name = f"{e.axis}: {value_words(value)} against {value_words(e.baseline)}"
            rows.setdefault(name, {})[head(e)] = _signed(found, e)
    header = list(dict.fromkeys(map(head, effects)))
    caption = f"The effect of each setting on {title}: averaged over the other settings, and paired by seed."
    return Table(
        caption,
        ["Change", *header],
        [[name, *(row.get(h, "n/a") for h in header)] for name, row in rows.items()],
    )


def _main_table(family: Family) -> Table:
    base, metric = family.baseline, "accuracy" if family.baseline.task else "loss"
    scored = {n for arm in family.arms for n in lengths_scored(arm)}
    seen = {
        n / arm["context"]
        for arm in family.arms
        for n in arm.seen("evaluate", "length", variant=None)
        if n in scored
    }
    multiples = [] if base.task else sorted(multiple for multiple in seen if multiple > 1)

    def row(arm: Arm) -> list[str]:
        own = arm.get("validation", metric)
        gap = difference(own, base.get("validation", metric))
        form, versus = (".1%", ".1%") if base.task else (",.2f", ".3f")
        cells = [
            cell(found.estimate() if base.task else found.estimate().exp(), look) if found else "n/a"
            for found, look in ((own, form), (gap, versus))
        ]
        cells[1] = "baseline" if arm is base else cells[1]
        cells += [] if base.task else [_mean(arm.get("validation", "bpb"), ".3f")]
        for multiple in multiples:
            rise = difference(loss_at(arm, round(multiple * arm["context"])), loss_at(arm, arm["context"]))
            cells.append(number(rise.estimate().exp().mean, ",.2f") if rise else "n/a")
        return [arm.label_on_its_text, str(len(arm.runs)), *cells]

    header = (
        ["Accuracy", "Minus the baseline's"]
        if base.task
        else ["Perplexity", "Relative to the baseline's", "Bits per byte"]
    )
    caption = f"Validation on {family.title}, at each model's own length."
    caption += " The last columns are perplexity at each length relative to 1×, on the same targets." * bool(
        multiples
    )
    return Table(
        caption, ["Model", "Seeds", *header, *(f"{m:.3g}×" for m in multiples)], list(map(row, family.arms))
    )


def _rankings(family: Family) -> list[Table]:
    """Whether the order of the schemes survives a change of the other settings."""
    groups = [group for group in family.axes.get("pos", []) if len(group) > 2]
    if len(groups) < 2 or family.baseline.task:
        return []
    seeds = set.intersection(*(set(arm.runs) for group in groups for arm in group.values()))
    firsts = [next(iter(group.values())).named for group in groups]
    others = [axis for axis in family.axes if axis != "pos" and len({named[axis] for named in firsts}) > 1]

    def ranking(group: dict[str, Arm]) -> str:
        losses = {
            pos: statistics.fmean(arm.runs[seed].summary["val_loss"] for seed in seeds)
            for pos, arm in group.items()
        }
        return ", ".join(
            f"{pos} {math.exp(losses[pos]):,.1f}" for pos in sorted(losses, key=losses.__getitem__)
        )

    if not seeds or not others:
        return []
    rows = [
        [*(value_words(named[axis]) for axis in others), ranking(group)]
        for named, group in zip(firsts, groups, strict=True)
    ]
    shared = f"seed{'s' * (len(seeds) > 1)} {listing(list(map(str, sorted(seeds))))}"
    caption = f"The ranking of the schemes on {family.title}, under each other setting, with {shared}."
    return [Table(caption, [*others, "Validation perplexity, from the best"], rows, prose=True)]


def _mean(found: BySeed, form: str) -> str:
    return number(found.estimate().mean, form) if found else "n/a"
