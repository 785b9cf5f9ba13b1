"""How often a sentence scores above itself with two words swapped. Chance is a half."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from minigpt.data import Tokenizer, TokenStore
from minigpt.data.columns import Reading
from minigpt.data.formats import TABLE_READERS
from minigpt.data.textfile import format_suffix
from minigpt.measure.probes.context import Findings, NotApplicable, ProbeContext, batches, with_interval
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.support.errors import UserError
from minigpt.support.figures import COLOURS, doubling_axis, legend, new_figure, plot_lines
from minigpt.support.tables import pivot, shown, table

DISTANCES = (1, 2, 4, 8)
TIE = 1e-4  # nats
# The scripts that put no spaces between words.
THAI_LAO_TIBETAN_BURMESE_KHMER = "\u0e00-\u109f\u1780-\u17ff"
KANA_AND_HAN = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
UNSPACED = THAI_LAO_TIBETAN_BURMESE_KHMER + KANA_AND_HAN
# A character with the marks and punctuation after it, or a word of another script.
CHARACTER = re.compile(rf"[{UNSPACED}]\W*|[^ {UNSPACED}]+ ?")
SENTENCE_END = re.compile(
    r"(?<=[.!?؟।])\s+|\n\s*\n"
    r"|(?<=[。！？។။།])(?![」』）”。！？])"
    rf"|(?<=[{UNSPACED}]{{10}})\s+"  # Thai has no full stop, and ends a clause with a space
)
FEWEST_WORDS, MOST_WORDS, MOST_CHARACTERS = 4, 30, 100
LONGEST_MEAN_WORD = 5  # in characters of those scripts
DOCUMENTS, TOKENS_EACH = 200, 20_000  # the most that are read
COLUMNS = (("good", "bad"), ("sentence_good", "sentence_bad"))  # the second is BLiMP's spelling


class Sentence(NamedTuple):
    words: list[str]
    space: str  # what stands between them
    document: int


class Pair(NamedTuple):
    good: str
    bad: str
    document: int


def measure(context: ProbeContext) -> Findings:
    notes = []
    sets: dict[int | None, list[Pair]]
    if context.own_pairs:
        given = [Pair(good, bad, number) for number, (good, bad) in enumerate(context.own_pairs)]
        sets = {None: [pair for pair in given if _fits(context, pair)]}
        long = len(given) - len(sets[None])
        if long:
            notes.append(
                f"{long} of {len(given)} pairs are longer than the training length, and are left out"
            )
    else:
        sets = {distance: swapped_pairs(context, distance) for distance in DISTANCES}
        if any(_is_unspaced(pair.good) for pair in sets[1]):
            notes.append("in a script without spaces, each character counts as a word")
    if not any(sets.values()):
        if notes:
            raise NotApplicable(notes[0])
        raise NotApplicable(
            f"no sentence of {FEWEST_WORDS} to {MOST_WORDS} words fits the training length; "
            "give yours with --pairs"
        )
    rows = [
        keys | {"distance": distance, "pairs": len(pairs)} | preference(model, context, pairs)
        for model, _, keys in context.variants()
        for distance, pairs in sets.items()
        if pairs
    ]
    return {"rows": rows, "notes": notes}


def swapped_pairs(context: ProbeContext, distance: int) -> list[Pair]:
    context.require_text()
    random, pairs = np.random.default_rng(distance), []
    for words, space, document in held_out_sentences(context.data.store, context.tokenizer):
        swapped = swap(words, distance, random)
        if swapped is None:
            continue
        pair = Pair(space.join(words), space.join(swapped), document)
        if _fits(context, pair):
            pairs.append(pair)
        if len(pairs) == 16 * context.samples:
            break
    return pairs


def preference(model: Transformer, context: ProbeContext, pairs: list[Pair]) -> dict[str, float | None]:
    """A tie counts as a half. The margin is in nats, over the whole sentence."""
    good, bad, documents = zip(*pairs, strict=True)
    margins = _losses(model, context, list(bad)) - _losses(model, context, list(good))
    wins = np.where(np.abs(margins) < TIE, 0.5, margins > 0)
    return with_interval("accuracy", wins, np.array(documents)) | {"margin": float(margins.mean())}


def _losses(model: Transformer, context: ProbeContext, texts: list[str]) -> np.ndarray:
    """Each text's summed loss after the start token. Texts of one length go together, so none is padded."""
    encoded = [[context.tokenizer.start_id, *ids] for ids in context.tokenizer.encode_batch(texts)]
    lengths, sums = np.array(list(map(len, encoded))), np.zeros(len(texts))
    for length in set(lengths):
        [alike] = np.nonzero(lengths == length)
        sums[alike] = np.concatenate(
            [
                token_losses(model, model.hidden(ids[:, :-1]), ids[:, 1:]).sum(dim=1).cpu()
                for ids in batches(np.array([encoded[index] for index in alike]), model)
            ]
        )
    return sums


def _fits(context: ProbeContext, pair: Pair) -> bool:
    return max(map(len, context.tokenizer.encode_batch([pair.good, pair.bad]))) <= context.trained


def meaning(findings: Findings) -> str:
    row = findings["rows"][0]
    return (
        f"The true sentence wins in {row['accuracy']:.0%} of the first cell's {row['pairs']:,} pairs. "
        "A model that is blind to order would have 50%."
    )


def describe(findings: Findings) -> str:
    rows = findings["rows"]
    if rows[0]["distance"] is None:
        lines = [[row["label"], shown(row, "accuracy", ".1%"), str(row["pairs"])] for row in rows]
        return table(["", "good above bad", "pairs"], lines)
    return table(*pivot(rows, "accuracy", ".1%", "distance"))


def draw(findings: Findings) -> Figure:
    figure, [axes] = new_figure()
    rows = findings["rows"]
    if rows[0]["distance"] is None:
        axes.bar([row["label"] for row in rows], [row["accuracy"] for row in rows], color=COLOURS[0])
    else:
        plot_lines(axes, rows, "distance", "accuracy")
        legend(axes, axes)
        doubling_axis(axes, "distance between the swapped words")
    axes.axhline(0.5, color="grey", linewidth=0.8)
    axes.set_ylabel("share of pairs where the true sentence wins")
    return figure


def held_out_sentences(store: TokenStore, tokenizer: Tokenizer) -> list[Sentence]:
    """The sentences of a usable length, in a fixed random order."""
    random, sentences = np.random.default_rng(0), []
    for document in random.permutation(store.documents)[:DOCUMENTS].tolist():
        tokens = store.document(document)
        texts = SENTENCE_END.split(tokenizer.decode(tokens[:TOKENS_EACH]))
        if len(tokens) > TOKENS_EACH:
            texts.pop()  # the last one was cut short
        for text in texts:
            if _is_unspaced(text):  # only a dictionary could find its words
                words, space, most = CHARACTER.findall(" ".join(text.split())), "", MOST_CHARACTERS
            else:
                words, space, most = text.split(), " ", MOST_WORDS
            if FEWEST_WORDS <= len(words) <= most:
                sentences.append(Sentence(words, space, document))
    return [sentences[index] for index in random.permutation(len(sentences))]


def _is_unspaced(text: str) -> bool:
    """Whether words run together. They do not around a Chinese name in English, or in segmented Japanese."""
    return len(re.findall(f"[{UNSPACED}]", text)) > LONGEST_MEAN_WORD * len(text.split())


def swap(words: list[str], distance: int, random: np.random.Generator) -> list[str] | None:
    """The first and last words stay, since a stray capital or full stop would give the swap away."""
    places = [at for at in range(1, len(words) - 1 - distance) if words[at] != words[at + distance]]
    if not places:
        return None
    at, swapped = random.choice(places), list(words)
    swapped[at], swapped[at + distance] = words[at + distance], words[at]
    return swapped


def given_pairs(given: Any, encoding: str | None) -> list[tuple[str, str]]:
    """From a file's name, or from Python as (good, bad) strings."""
    if isinstance(given, str):
        return read_pairs(Path(given).expanduser(), encoding)
    if not isinstance(given, list | tuple) or {isinstance(p, list | tuple) and len(p) for p in given} != {2}:
        raise UserError('pairs is a file, or a list such as [("the dog barks", "dog the barks")].')
    return [_checked(f"pair {number}", *pair) for number, pair in enumerate(given, start=1)]


def read_pairs(path: Path, encoding: str | None) -> list[tuple[str, str]]:
    remedy = "--pairs takes a CSV, TSV, JSON Lines or Parquet file with the columns good and bad."
    if not path.is_file() or format_suffix(path) not in TABLE_READERS:
        raise UserError(f"{path} is not a table. {remedy}")

    def column(name: str) -> list[tuple[str, Any]]:
        return list(TABLE_READERS[format_suffix(path)](path, Reading(name, encoding)))

    errors = []
    for names in COLUMNS:
        try:
            pairs = [
                _checked(where, good, bad)
                for (where, good), (_, bad) in zip(*map(column, names), strict=True)
            ]
        except UserError as error:
            errors.append(str(error))
            continue
        if not pairs:
            raise UserError(f"{path} has no pairs. {remedy}")
        return pairs
    cause = next((error for error in errors if "there is no column" not in error), errors[0])
    raise UserError(f"{cause.removesuffix(' Name one with --text-column.')} {remedy}")


def _checked(where: str, good: Any, bad: Any) -> tuple[str, str]:
    if not all(isinstance(text, str) and text.strip() for text in (good, bad)):
        raise UserError(f"{where}: both sentences must be text, and neither empty.")
    if good.strip() == bad.strip():
        raise UserError(f"{where}: the two sentences are the same.")
    return good.strip(), bad.strip()
