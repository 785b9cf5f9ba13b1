"""How often a number hidden in filler is recited exactly (Mohtashami and Jaggi's test, in our own words)."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from minigpt.errors import UserError
from minigpt.figures import heat_maps, message_figure
from minigpt.model.layers import last_hidden
from minigpt.model.transformer import Transformer
from minigpt.probes.context import Findings, NotApplicable, ProbeContext
from minigpt.tables import grouped, pivot, table

FILLER = " The river runs to the sea. The wind moves the trees. The day is long and quiet."
FACT = " Keep this in mind. The pass key is {key}. Once more, the pass key is {key}."
QUESTION = " What was the pass key? The pass key is"
DEPTHS = (0.1, 0.5, 0.9)  # how far back in the filler the key lies
ABLE = 0.5


def measure(context: ProbeContext) -> Findings:
    context.require_text()
    inside = max((row["accuracy"] for row in _trials(context.model, context, context.trained)), default=None)
    if inside is None:
        raise NotApplicable("the prompt does not fit the training length")
    findings: Findings = {"rows": [], "able": inside >= ABLE, "best_accuracy_inside": inside, "notes": []}
    if findings["able"]:
        cells = context.cells(reads_text=False)
        findings["rows"] = [
            keys | row for model, length, keys in cells for row in _trials(model, context, length)
        ]
        findings["notes"] = context.left_out(reads_text=False)
    return findings


def _trials(model: Transformer, context: ProbeContext, length: int) -> list[dict[str, Any]]:
    keys, rows = np.random.default_rng(0).integers(10_000, 100_000, context.samples), []
    for depth in DEPTHS:
        right = []
        for key in keys:
            if not (made := prompt(context, int(key), length, depth)):
                return []
            tokens, answer = made
            ids = torch.tensor([tokens], device=model.tokens.device)
            guesses = model.logits(last_hidden(model, ids[:, :-1], answer)).argmax(dim=-1)
            right.append(torch.equal(guesses, ids[:, -answer:]))  # just when greedy decoding would recite it
        rows.append({"depth": depth, "accuracy": float(np.mean(right)), "samples": len(right)})
    return rows


def prompt(context: ProbeContext, key: int, length: int, depth: float) -> tuple[list[int], int] | None:
    """length + 1 tokens, and how many of the last are the answer. None if they leave no room for filler."""
    try:
        texts = [FILLER, FACT.format(key=key), QUESTION, f" {key}"]
        filler, fact, question, answer = context.tokenizer.encode_batch(texts)
    except UserError as error:
        raise NotApplicable("the tokenizer cannot spell the prompt") from error
    room = length - len(fact + question + answer)
    if room < 1:
        return None
    after = round(depth * room)
    before = np.resize(filler[::-1], room - after)[::-1].tolist()  # so that it ends with a whole sentence
    return [
        context.tokenizer.start_id,
        *before,
        *fact,
        *np.resize(filler, after).tolist(),
        *question,
        *answer,
    ], len(answer)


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
