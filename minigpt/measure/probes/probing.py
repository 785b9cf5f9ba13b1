"""`probe`: run the chosen probes on a model, and keep their tables, JSON and plots."""

import itertools
import json
from functools import partial
from typing import Any

import torch

from minigpt.data.cache import digest
from minigpt.loading import Model, why_not_ours
from minigpt.measure.cost import Part, Passes, describe_plan
from minigpt.measure.driver import NOT_FINITE, Measurement, Results, checked_out
from minigpt.measure.evaluation.display import auto_notes, model_and_text
from minigpt.measure.evaluation.plots import named
from minigpt.measure.plan import plan_lengths
from minigpt.measure.probes import attention, decoding, frequencies, order, pairs, passkey, position, recall
from minigpt.measure.probes.context import Findings, NotApplicable, ProbeContext
from minigpt.options import DEFAULT_PROBES, ProbeOptions, takes
from minigpt.settings import require_few_tokens
from minigpt.support.devices import seeded
from minigpt.support.errors import UserError
from minigpt.support.figures import as_png

SAMPLES, SAMPLES_IF_LARGE = 32, 4
MODULES = {
    **{"order": order, "pairs": pairs, "position": position, "bands": frequencies},
    **{"attention": attention, "recall": recall, "passkey": passkey, "decoding": decoding},
}
NEEDS_OUR_LAYERS = ("position", "bands", "attention", "decoding")
SENTENCE, SENTENCE_LENGTHS = 25, 40  # for the estimate: its tokens, and how many lengths there are


class Probed(Results):
    kind = "probe"
    how_to_shorten = "give fewer --probes, fewer --lengths (such as 1x 2x), fewer --scalings, or --samples 2"

    def summary(self) -> str:
        if "plan" in self:
            return describe_plan(self)
        heading = [model_and_text(self), *(f"Note: {text}." for text in self["notes"])]
        if self["inside_length"] < self["training_length"]:
            heading.append(f"Probes of one length run at {self['inside_length']:,} tokens, in place of 1×.")
        parts = ["\n".join(heading)]
        for name, findings in self["probes"].items():
            lines = [f"{name}: {MODULES[name].__doc__}"]
            lines += (
                [MODULES[name].meaning(findings), MODULES[name].describe(findings)]
                if findings["applies"]
                else []
            )
            notes = [*findings["notes"], *auto_notes(findings["rows"])]
            lines += [f"{'Note' if findings['applies'] else 'n/a'}: {text}." for text in notes]
            parts.append("\n".join(filter(None, lines)))
        return "\n\n".join(parts + ([f"JSON and plots: {self['folder']}"] if self["folder"] else []))

    def files(self) -> dict[str, bytes | str]:
        return super().files() | _plots(self)

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"probe": name} | row for name, findings in self["probes"].items() for row in findings["rows"]
        ]

    def _images(self) -> list[bytes | str]:
        return list(_plots(self).values())


@takes(ProbeOptions)
def probe(model: Model, *, options: ProbeOptions) -> Probed:
    """Probe a model, write the results and their plots to a folder, and return the results."""
    names = list(dict.fromkeys(options.probes or DEFAULT_PROBES))
    own = None if options.pairs is None else pairs.given_pairs(options.pairs, options.encoding)
    out = checked_out(options.out, "probe", [f"{name}.png" for name in names])
    m = Measurement(model, options, reads_text=names != ["passkey"])
    distances = plan_distances(options.distances, m.model.settings.context)
    m.tokenizer.encode_batch(list(itertools.chain(*own or [])))  # refuses what it cannot represent
    samples = options.samples or (SAMPLES_IF_LARGE if m.is_large else SAMPLES)
    require_few_tokens(samples, m.lengths[-1], "--samples", "--lengths")
    if "passkey" in names and not m.model.why_too_long(m.lengths[-1]):  # no document limits its length
        m.require_window(m.lengths[-1])
    context = ProbeContext(
        m.model, m.tokenizer, m.data, m.series, m.lengths, m.inside, samples, distances, own
    )
    parts = {
        name: Part(partial(_measure, name, context), _passes(name, context, m.is_large), name == "decoding")
        for name in names
    }

    def assemble(findings: dict[str, Findings]) -> dict[str, Any]:
        return {
            "lengths": m.lengths,
            "samples": samples,
            "pairs": options.pairs if isinstance(options.pairs, str | None) else "the given list",
            "pairs_hash": own and digest(own),
            "inside_length": m.inside,
            "notes": m.notes,
            "probes": findings,
        }

    return m.carry_out(Probed, parts, assemble, [names, samples, distances, own], out)


def _passes(name: str, c: ProbeContext, is_large: bool) -> list[Passes]:
    """Roughly what a probe runs. Only a large model is taken to pass the first test of `passkey`."""
    n, lines, inside = c.samples, len(c.series), c.inside
    lengths = [length for length in c.lengths if not c.why_impossible(length)] * lines
    if name in NEEDS_OUR_LAYERS and why_not_ours(c.model):
        return []
    sentences = 2 * (len(c.own_pairs) if c.own_pairs else 16 * n * len(pairs.DISTANCES))
    passage, distances = recall.passage_size(inside), c.distances or recall.default_distances(inside)
    endings = 2 * n * sum(distance < length for length in lengths for distance in distances)
    return {
        "order": [Passes(lines * 4 * n * (len(order.SPANS) + 2), inside)],
        "pairs": [
            Passes(lines * sentences, SENTENCE, SENTENCE, lines * min(sentences, 8 * SENTENCE_LENGTHS))
        ],
        "position": [Passes(4 * n, inside)],
        "bands": [
            Passes(6 * n, inside, inside / 2),
            Passes(96 * n, SENTENCE, SENTENCE, 6 * SENTENCE_LENGTHS + 9 * n),
        ]
        * c.model.settings.takes_scalings,
        "attention": [Passes(1.5 * max(1, n // 4), length) for length in lengths],
        "recall": [
            *(Passes(max(2, n), length) for length in lengths),
            Passes(endings, passage, passage, 2 * endings),
        ],
        "passkey": [Passes(3 * n, length) for length in [inside, *lengths * is_large]],
        "decoding": [Passes(2 + 2000 * n / length, length) for length in lengths],
    }[name]


def _plots(results: dict[str, Any]) -> dict[str, bytes | str]:
    applied = {name: found for name, found in results["probes"].items() if found["applies"]}
    return {
        f"{name}.png": as_png(MODULES[name].draw(found), named(results)) for name, found in applied.items()
    }


def plan_distances(distances: tuple[str, ...], trained: int) -> list[int] | None:
    if not distances:
        return None
    planned, size = plan_lengths(distances, trained), recall.passage_size(trained)
    if any(far - near < size for near, far in itertools.pairwise([0, *planned])):
        raise UserError(
            f"a passage has {size} tokens, so --distances must be at least {size}, and that far apart."
        )
    return planned


@torch.inference_mode()
def _measure(name: str, context: ProbeContext) -> Findings:
    try:
        if name in NEEDS_OUR_LAYERS and (why := why_not_ours(context.model)):
            raise NotApplicable(why)
        with seeded(context.model.tokens.device):
            findings = MODULES[name].measure(context)
    except NotApplicable as reason:
        return {"applies": False, "rows": [], "notes": [str(reason)]}
    except torch.linalg.LinAlgError:
        findings = {"rows": [float("nan")]}
    try:
        json.dumps(findings, allow_nan=False)
    except ValueError:
        return {"applies": False, "rows": [], "notes": [NOT_FINITE]}
    return {"applies": True} | findings
