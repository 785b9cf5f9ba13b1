"""`inspect`: the loss of each token of some texts, and the page that shows it beside the attention.

Losses are shown by piece. A piece is one token, or several if they share the bytes of a character.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from minigpt.data import Tokenizer
from minigpt.data.cache import digest
from minigpt.loading import Model
from minigpt.measure.driver import NOT_FINITE, Results
from minigpt.measure.inspection.attention import FAINTEST, packed_maps
from minigpt.measure.inspection.positions import position_figures
from minigpt.measure.plan import is_plain_rope, label, plan_lengths, plan_series
from minigpt.measure.subject import Subject
from minigpt.model.language_model import LanguageModel
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.options import InspectOptions, MeasureOptions, takes
from minigpt.support.devices import seeded
from minigpt.support.errors import UserError, note
from minigpt.support.figures import as_png
from minigpt.support.lock import require_free
from minigpt.support.pages import framed, page
from minigpt.support.tables import Row, table

EXAMPLES = ["the dog bit the man", "the man bit the dog"]
EXAMPLE_TOKENS = 20  # of the held-out text that stands in for them
LONGEST_PIECE = 16  # past this many tokens a piece ends, even if its bytes form no character
PAGE = "inspect.html"
MARK = b'<meta name="generator" content="minigpt inspect">'  # it shows that `inspect` wrote a page
CELLS = 6_000_000  # in all attention maps together. Each is a byte of the page
NARROWEST, WIDEST = 24, 128  # the limits of a map's side, in cells
PRINTED = 60  # the most pieces of each text that the summary prints
Scaled = dict[str, LanguageModel]  # the model under each scaling, by its label


class Inspection(Results):
    """The results of `inspect`. The key `page` is the page's path, and the attribute is its HTML."""

    kind = "inspection"
    page = ""

    def files(self) -> dict[str, bytes | str]:
        return {PAGE: self.page}

    def _saved_in(self, folder: Path | None) -> None:
        self["page"] = folder and str(folder / PAGE)

    def summary(self) -> str:
        first = self["scalings"][0]
        totals, header, columns = [], [], []
        for number, text in enumerate(self["texts"], start=1):
            if not text["is_held_out"]:
                nats = [f"{nats:,.2f}" for nats in text["nats"].values()]
                totals.append([_shortened(text["text"], 60), f"{text['tokens']:,}", *nats])
                pieces = text["pieces"][:PRINTED]
                header += [f"text {number}", "loss"]
                columns.append([f"“{_shortened(piece['text'], 20)}”" for piece in pieces])
                columns.append([f"{piece['loss'][first]:,.2f}" for piece in pieces])
        rows = list(itertools.zip_longest(*columns, fillvalue=""))
        parts = [
            self["conclusion"],
            "Total loss, in nats\n" + table(["", "tokens", *self["scalings"]], totals),
            f"The loss of each token, up to {PRINTED} of them ({first})\n" + table(header, rows),
        ]
        if self["page"]:
            parts.append(f"Page: {self['page']}")
        return "\n\n".join(parts).lstrip()

    def _rows(self) -> list[Row]:
        return [
            {"text": text["text"], "token": piece["text"], "scaling": name, "loss": piece["loss"][name]}
            for text in self["texts"]
            for name in self["scalings"]
            for piece in text["pieces"]
        ]

    def _repr_html_(self) -> str:
        return framed(self.page)


@takes(InspectOptions)
def inspect(model: Model, *texts: Any, options: InspectOptions) -> Inspection:
    """Write one page on what a model does with these texts, and return each token's loss.

    Each of `texts` is a string, or a list of them.
    """
    strings: list[str] = []
    for given in (*texts, options.text):
        if not isinstance(given, list | tuple):
            given = [given]
        strings += InspectOptions(text=tuple(given)).text  # checked as --text is
    subject = Subject(model, options)
    settings = subject.settings
    scaled = _scaled_models(subject, options)
    compared = _compared_texts(subject, strings)
    sequences = compared + _held_out_passage(subject, options.length)
    longest = max(map(len, sequences))
    subject.require_window(longest, "Give a shorter --text or --length.")
    folder = _free_folder(subject, options.out, digest(sequences, list(scaled), options.train_length))

    title = "/".join(Path(subject.model.source).parts[-2:])  # a page is for sharing, so it has no whole path
    map_count = len(scaled) * len(sequences) * settings.layers * settings.heads
    # A map is a triangle, so it has about side² / 2 cells.
    side = min(WIDEST, max(NARROWEST, math.isqrt(2 * CELLS // map_count)))
    scored, maps, figures = [], [], []
    first_token = sequences[0][1]  # after the start token. The figures show what positions do to it
    with torch.inference_mode(), seeded(subject.model.device):
        for number, ids in enumerate(sequences):
            text = _losses(scaled, subject.tokenizer, ids)
            scored.append(text | {"is_held_out": number >= len(compared)})
            maps.append(_maps(scaled, ids, text["pieces"], side))
        for name, scaled_model in scaled.items():
            for caption, figure in position_figures(scaled_model, first_token, longest):
                figures.append((name, caption, as_png(figure, f"{title[-40:]}: {name}")))

    results = Inspection(
        model=subject.model.source,
        pos=settings.pos,
        training_length=settings.context,
        scalings=list(scaled),
        texts=scored,
        conclusion=_conclusion(scored[: len(compared)], next(iter(scaled))),
    )
    data = results | {"model": title, "maps": maps, "faintest": FAINTEST}
    results.page = page("inspect.html", data=data, figures=figures)
    results.save(folder)
    return results


def _scaled_models(subject: Subject, options: InspectOptions) -> Scaled:
    """The model under each of --scalings, or by default under its own and, for plain RoPE, a few more."""
    settings = subject.settings
    usual = [settings.rope_scaling]
    if is_plain_rope(settings):
        usual.append("yarn")
        if isinstance(subject.model, Transformer):
            usual.append("auto")
    factors = [] if options.factor is None else [options.factor]
    all_series = plan_series(settings, options.scalings or usual, factors)
    return {label(*series, settings.pos): subject.model.scaled(*series) for series in all_series}


def _compared_texts(subject: Subject, strings: list[str]) -> list[list[int]]:
    """The tokens of the given texts or, without any, of our two sentences.

    A run that cannot read those gets some of its own text instead, in two orders.
    """
    start = subject.tokenizer.start_id
    try:
        sequences = [[start, *ids] for ids in subject.tokenizer.encode_batch(strings or EXAMPLES)]
        length = max(map(len, sequences))
        if reason := subject.model.why_too_long(length):
            raise UserError(f"a text has {length:,} tokens with the start token, and {reason}. Shorten it.")
        return sequences
    except UserError as error:  # which also comes from a tokenizer that lacks a letter
        if strings:
            raise
        if not subject.run:
            remedy = "Give a text that it can, with --text."
            raise UserError(f"this model cannot read “{EXAMPLES[0]}”. {remedy}") from error
    data = subject.choose_text(MeasureOptions())
    longest = data.store.document(int(data.sizes.argmax()))
    ids = longest[1 : min(EXAMPLE_TOKENS, subject.settings.context)].tolist()  # without its start token
    middle = len(ids) // 2
    return [[start, *ids], [start, *ids[middle:], *ids[:middle]]]


def _held_out_passage(subject: Subject, asked: str | None) -> list[list[int]]:
    """The passage of --length, if any. By default a small run has one longer than its training length."""
    if asked == "0" or (asked is None and (subject.is_large or not subject.run)):
        return []
    trained = subject.settings.context
    usual = "1x" if subject.model.why_too_long(2 * trained) else "2x"
    [length] = plan_lengths([asked or usual], trained)
    try:
        if reason := subject.model.why_too_long(length):
            raise UserError(f"{reason}.")
        data = subject.choose_text(MeasureOptions())
        if data.task:
            tokens, _ = data.task.examples(length, 0, range(1), held_out=True)
            return tokens[:, :length].tolist()
        longest = data.store.document(int(data.sizes.argmax()))
        if not 2 <= length <= len(longest):
            raise UserError(f"a held-out passage has from 2 to {len(longest):,} tokens.")
        return [longest[:length].tolist()]
    except UserError as error:
        if asked:
            raise UserError(f"--length {asked}: {error}") from error
        note(f"The page has no held-out passage: {error}")
        return []


def _free_folder(subject: Subject, out: str | None, request_hash: str) -> Path | None:
    """The folder for the page, if there is one. Only a page that `inspect` wrote may be replaced."""
    if out:
        folder = Path(out).expanduser()
    elif subject.home:
        folder = subject.home / "inspections" / request_hash[:6]
    else:
        return None
    is_ours = (folder / PAGE).is_file() and MARK in (folder / PAGE).read_bytes()
    require_free(folder, "inspection", [] if is_ours else [PAGE])
    return folder


def _losses(scaled: Scaled, tokenizer: Tokenizer, ids: list[int]) -> Row:
    """One text of the results: its loss under each scaling, in all and for each piece."""
    losses = {}
    for name, model in scaled.items():
        tokens = torch.tensor([ids], device=model.device)
        [in_float32] = token_losses(model, model.hidden(tokens)[:, :-1], tokens[:, 1:])
        losses[name] = in_float32.cpu().double()  # in this order, since Apple's GPUs have no float64
        if not losses[name].isfinite().all():
            raise UserError(f"{NOT_FINITE}, so its weights are broken. Use other weights.")

    def summed(start: int, end: int) -> dict[str, float]:
        """The loss of ids[start:end] under each scaling. The first token has none, hence the shift."""
        return {name: float(loss[start - 1 : end - 1].sum()) for name, loss in losses.items()}

    text = tokenizer.decode(ids)
    return {
        "text": text,
        "tokens": len(ids) - 1,
        "bytes": len(text.encode()),
        "nats": summed(1, len(ids)),
        "pieces": [
            {"text": piece, "tokens": end - start, "loss": summed(start, end)}
            for start, end, piece in _pieces(tokenizer, ids)
        ],
    }


def _pieces(tokenizer: Tokenizer, ids: list[int]) -> Iterator[tuple[int, int, str]]:
    """The start, end and text of each token after the first. Tokens that share a character are one piece."""
    before, start = 0, 1
    for end in range(2, len(ids) + 1):
        # The piece before is decoded too, since some tokenizers drop a space at the start of a text.
        text = tokenizer.decode(ids[before:end])[len(tokenizer.decode(ids[before:start])) :]
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or end == len(ids) or end - start > LONGEST_PIECE:
            yield start, end, text
            before, start = start, end


def _maps(scaled: Scaled, ids: list[int], pieces: list[Row], side: int) -> Row:
    """A text's attention maps, of at most `side` rows and columns.

    In a longer text, each row stands for `step` tokens, and shows the query of the last of them.
    """
    step = math.ceil(len(ids) / side)
    queries = [min(at + step, len(ids)) - 1 for at in range(0, len(ids), step)]
    labels = ["(start)"]
    for piece in pieces:
        text, parts = piece["text"], piece["tokens"]
        if parts == 1:
            labels.append(text)
        else:
            labels += [f"{text} {part + 1}/{parts}" for part in range(parts)]
    # For each scaling, these are the attention weights of every head, rounded to levels of shade.
    levels = [packed_maps(model, ids, queries, step) for model in scaled.values()]
    return {"step": step, "queries": queries, "labels": labels, "levels": levels}


def _conclusion(texts: list[Row], scaling: str) -> str:
    """A sentence that compares the two likeliest texts."""
    if len(texts) < 2:
        return ""
    best, second, *_ = sorted(texts, key=lambda text: text["nats"][scaling])
    gap = second["nats"][scaling] - best["nats"][scaling]
    winner, loser = _shortened(best["text"], 40), _shortened(second["text"], 40)
    if gap < 0.005:  # it would be printed as 0.00
        return f"The model finds “{winner}” and “{loser}” equally likely."
    sentence = f"The model finds “{winner}” likelier than “{loser}”, by {gap:.2f} nats"
    if gap < 13:  # a greater gap is a factor of over 400,000, which says no more
        sentence += f", or {math.exp(gap):,.1f} times"
    if best["bytes"] < 0.9 * second["bytes"]:
        sentence += ". It is also shorter, which alone lowers a total"
    return sentence + "."


def _shortened(text: str, most: int) -> str:
    """The start of a text. A line break or an escape code in it must not reach the terminal as one."""
    if len(text) > most:
        text = text[:most] + "…"
    return "".join(c if c.isprintable() else ascii(c).strip("'") for c in text)
