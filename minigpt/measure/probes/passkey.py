"""How often a number hidden in filler is recited exactly (Mohtashami and Jaggi's test, in our own words)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from minigpt.measure.probes.context import Findings, NotApplicable, ProbeContext
from minigpt.model.layers import last_hidden
from minigpt.model.transformer import Transformer
from minigpt.support.errors import UserError
from minigpt.support.figures import heat_maps, message_figure
from minigpt.support.tables import grouped, pivot, table

FILLER = " The river runs to the sea. The wind moves the trees. The day is long and quiet."
FACT = " Keep this in mind. The pass key is {key}. Once more, the pass key is {key}."
QUESTION = " What was the pass key? The pass key is"
DEPTHS = (0.1, 0.5, 0.9)  # how far back in the filler the key lies
ABLE = 0.5
CUE_TOKENS, FILLER_TOKENS = 12, 80  # where the prompt comes from the model's own text


class Prompt(NamedTuple):
    """Its parts, as tokens."""

    filler: list[int]
    fact: list[int]
    question: list[int]
    answer: list[int]


def measure(context: ProbeContext) -> Findings:
    context.require_text()
    try:
        prompts, notes = _in_english(context), []
    except UserError:
        prompts = _from_its_own_text(context)
        notes = ["the tokenizer cannot spell our prompt, so filler, cue and keys come from the text"]
    length = min(context.inside, context.lengths[-1])
    inside = max((row["accuracy"] for row in _trials(context.model, context, prompts, length)), default=None)
    if inside is None:
        raise NotApplicable(f"the prompt does not fit in {length:,} tokens")
    findings: Findings = {"rows": [], "able": inside >= ABLE, "best_accuracy_inside": inside, "notes": notes}
    if findings["able"]:
        cells = context.cells(reads_text=False)
        findings["rows"] = [
            keys | row for model, length, keys in cells for row in _trials(model, context, prompts, length)
        ]
        findings["notes"] += context.left_out(reads_text=False)
    return findings


def _in_english(context: ProbeContext) -> list[Prompt]:
    return [
        Prompt(*context.tokenizer.encode_batch([FILLER, FACT.format(key=key), QUESTION, f" {key}"]))
        for key in np.random.default_rng(0).integers(10_000, 100_000, context.samples)
    ]


def _from_its_own_text(context: ProbeContext) -> list[Prompt]:
    """A key is five of the text's tokens, drawn evenly. A short passage is the cue that stands before it."""
    tokens = context.data.store.tokens[:10_000]
    tokens = tokens[tokens != context.tokenizer.start_id]
    passage = np.resize(tokens, CUE_TOKENS + FILLER_TOKENS).tolist()
    cue, filler = passage[:CUE_TOKENS], passage[CUE_TOKENS:]
    keys = np.random.default_rng(0).choice(np.unique(tokens), (context.samples, 5)).tolist()
    return [Prompt(filler, 2 * (cue + key), cue, key) for key in keys]


def _trials(
    model: Transformer, context: ProbeContext, prompts: list[Prompt], length: int
) -> list[dict[str, Any]]:
    if any(_room_for_filler(prompt, length) < 1 for prompt in prompts):
        return []
    rows = []
    for depth in DEPTHS:
        right = []
        for prompt in prompts:
            tokens, answer = [context.tokenizer.start_id, *_filled(prompt, length, depth)], len(prompt.answer)
            ids = torch.tensor([tokens], device=model.tokens.device)
            guesses = model.logits(last_hidden(model, ids[:, :-1], answer)).argmax(dim=-1)
            right.append(torch.equal(guesses, ids[:, -answer:]))  # just when greedy decoding would recite it
        rows.append({"depth": depth, "accuracy": float(np.mean(right)), "samples": len(right)})
    return rows


def _room_for_filler(prompt: Prompt, length: int) -> int:
    return length - len(prompt.fact + prompt.question + prompt.answer)


def _filled(prompt: Prompt, length: int, depth: float) -> list[int]:
    """`length` tokens that end with the answer."""
    room = _room_for_filler(prompt, length)
    after = round(depth * room)
    before = np.resize(prompt.filler[::-1], room - after)[::-1]  # so that it ends with a whole sentence
    return [
        *before.tolist(),
        *prompt.fact,
        *np.resize(prompt.filler, after).tolist(),
        *prompt.question,
        *prompt.answer,
    ]


def _unable(findings: Findings) -> str:
    return (
        "This model cannot do it even inside its training length, where it recites at most "
        f"{findings['best_accuracy_inside']:.0%} of the keys."
    )


def meaning(findings: Findings) -> str:
    if not findings["rows"]:
        return _unable(findings)
    row = min(findings["rows"], key=lambda row: (row["accuracy"], -row["length"]))
    return (
        f"At worst, {row['accuracy']:.0%} of keys are recited ({row['label']}, {row['length']:,} tokens). "
        "A guess would get none. Depth is how far back the key lies."
    )


def describe(findings: Findings) -> str:
    return "\n\n".join(
        f"{name}, by length\n" + table(*pivot(rows, "accuracy", ".0%", "depth", down="length"))
        for name, rows in grouped(findings["rows"]).items()
    )


def draw(findings: Findings) -> Figure:
    if not findings["rows"]:
        return message_figure(_unable(findings))
    return heat_maps(grouped(findings["rows"]), "accuracy", "share of keys recited", across="depth")
