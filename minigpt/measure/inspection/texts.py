"""`inspect`: the loss of each token, and where each head looks."""

import base64
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minigpt.data import Tokenizer
from minigpt.data.cache import digest
from minigpt.loading import Model
from minigpt.measure.driver import Results
from minigpt.measure.inspection.positions import attention_rows, position_figures
from minigpt.measure.plan import is_plain_rope, label, plan_lengths, plan_series
from minigpt.measure.subject import Subject
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.options import InspectOptions, MeasureOptions, takes
from minigpt.support.devices import seeded
from minigpt.support.errors import UserError, note
from minigpt.support.lock import require_free
from minigpt.support.pages import framed, page
from minigpt.support.tables import table

EXAMPLES = ("the dog bit the man", "the man bit the dog")
EXAMPLE_TOKENS = 20
PAGE, MARK = "inspect.html", b'<meta name="generator" content="minigpt inspect">'
CELLS = 6_000_000  # in all attention maps together. Each is a byte of the page
WIDEST, NARROWEST = 128, 24  # a map's side
PRINTED = 60  # tokens of each text
FAINTEST = 1e-4  # a weight that is shown


class Inspection(Results):
    kind = "inspection"
    page = ""

    def files(self) -> dict[str, bytes | str]:
        return {PAGE: self.page}

    def _saved_in(self, folder: Path | None) -> None:
        self["page"] = folder and str(folder / PAGE)

    def summary(self) -> str:
        texts = [text for text in self["texts"] if not text["is_held_out"]]
        totals = [
            [
                _printable(t["text"], 60),
                f"{t['tokens']:,}",
                *(_nats(t["nats"][name]) for name in self["scalings"]),
            ]
            for t in texts
        ]
        first = self["scalings"][0]
        columns = [
            [[f"“{_printable(p['text'], 20)}”", _nats(p["loss"][first])] for p in t["pieces"][:PRINTED]]
            for t in texts
        ]
        rows = [
            [cell for column in columns for cell in (column[at] if at < len(column) else ["", ""])]
            for at in range(max(map(len, columns)))
        ]
        header = [head for number in range(len(texts)) for head in (f"text {number + 1}", "loss")]
        parts = [
            self["conclusion"],
            "Total loss, in nats\n" + table(["", "tokens", *self["scalings"]], totals),
        ]
        parts.append(f"The loss of each token, up to {PRINTED} of them ({first})\n{table(header, rows)}")
        return "\n\n".join(filter(None, [*parts, self["page"] and f"Page: {self['page']}"]))

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"text": text["text"], "token": piece["text"], "scaling": name, "loss": loss}
            for text in self["texts"]
            for name in self["scalings"]
            for piece in text["pieces"]
            for loss in [piece["loss"][name]]
        ]

    def _repr_html_(self) -> str:
        return framed(self.page)


@takes(InspectOptions)
def inspect(model: Model, *texts: str | list[str], options: InspectOptions) -> Inspection:
    """Write one page on what a model does with these texts, and return each token's loss."""
    given = InspectOptions(
        text=tuple(t for x in texts for t in (x if isinstance(x, list | tuple) else [x]))
    ).text
    strings = [*given, *options.text]
    subject = Subject(model, options)
    loaded, tokenizer, scaled = subject.model, subject.tokenizer, _scaled(subject, options)
    encoded = tokenizer.encode_batch(strings) if strings else _examples(subject)
    sequences = [[tokenizer.start_id, *ids] for ids in encoded]
    for ids in sequences:
        if reason := loaded.why_too_long(len(ids)):
            raise UserError(f"a text has {len(ids):,} tokens with the start token, and {reason}. Shorten it.")
    sequences += _held_out(subject, options.length)
    subject.require_window(max(map(len, sequences)), "Give a shorter --text or --length.")
    name = digest(sequences, list(scaled), options.train_length)[:6]
    folder = subject.home and subject.home / "inspections" / name
    if options.out:
        folder = Path(options.out).expanduser()
    if folder:
        _require_free(folder)

    title = "/".join(Path(loaded.source).parts[-2:])  # a page is for sharing, so it holds no whole path
    maps = len(scaled) * len(sequences) * loaded.settings.layers * loaded.settings.heads
    side = min(WIDEST, max(NARROWEST, math.isqrt(2 * CELLS // maps)))
    with torch.inference_mode(), seeded(loaded.tokens.device):
        found = [_losses(scaled, tokenizer, ids) for ids in sequences]
        looks = [_maps(scaled, tokenizer, ids, side) for ids in sequences]
        figures = position_figures(scaled, sequences[0][1], max(map(len, sequences)), title)
    for number, text in enumerate(found):
        text["is_held_out"] = number >= len(encoded)
    s = loaded.settings
    results = Inspection(
        model=loaded.source, pos=s.pos, training_length=s.context, scalings=list(scaled), texts=found
    )
    results |= {"conclusion": _conclusion(found[: len(encoded)], next(iter(scaled)))}
    shown = {
        "scalings": list(scaled),
        "texts": found,
        "maps": looks,
        "trained": s.context,
        "faintest": FAINTEST,
    }
    results.page = page("inspect.html", title=title, results=results, data=shown, figures=figures)
    results.save(folder)
    return results


def _scaled(subject: Subject, options: InspectOptions) -> dict[str, Any]:
    """The model under each scaling of the page, by its label."""
    settings, names = subject.settings, list(options.scalings)
    if not names:
        names = [settings.rope_scaling]
        if is_plain_rope(settings):
            names.append("yarn")
            if isinstance(subject.model, Transformer):
                names.append("auto")
    factors = [] if options.factor is None else [options.factor]
    return {
        label(name, factor, settings.pos): subject.model.scaled(name, factor)
        for name, factor in plan_series(settings, names, factors)
    }


def _examples(subject: Subject) -> list[list[int]]:
    """Our two sentences or, if the model cannot read them, some of its own text in two orders."""
    model = subject.model
    with suppress(UserError):  # the tokenizer may lack a letter
        encoded = subject.tokenizer.encode_batch(list(EXAMPLES))
        if not model.why_too_long(1 + max(map(len, encoded))):
            return encoded
    if subject.run is None:
        raise UserError(f"this model cannot read “{EXAMPLES[0]}”. Give a text that it can, with --text.")
    store = subject.choose_text(MeasureOptions()).store
    document = store.document(int(np.diff(store.offsets).argmax()))
    ids = document[1 : min(EXAMPLE_TOKENS, model.settings.context)].tolist()
    return [ids, ids[len(ids) // 2 :] + ids[: len(ids) // 2]]


def _held_out(subject: Subject, asked: str | None) -> list[list[int]]:
    """A passage long enough to show what happens past the training length."""
    model, s = subject.model, subject.settings
    if str(asked) == "0" or (asked is None and (subject.is_large or not subject.run)):
        return []
    [length] = plan_lengths([asked or ("1x" if model.why_too_long(2 * s.context) else "2x")], s.context)
    try:
        if reason := model.why_too_long(length):
            raise UserError(f"{reason}.")
        data = subject.choose_text(MeasureOptions())
        if data.task:
            return [data.task.examples(length, 0, range(1), held_out=True)[0][0, :length].tolist()]
        longest = data.store.document(int(np.diff(data.store.offsets).argmax()))
        if not 2 <= length <= len(longest):
            raise UserError(f"a held-out passage has from 2 to {len(longest):,} tokens.")
        return [longest[:length].tolist()]
    except UserError as error:
        if asked:
            raise UserError(f"--length {asked}: {error}") from error
        note(f"The page has no held-out passage: {error}")
        return []


def _require_free(folder: Path) -> None:
    """Refuse to replace a page that `inspect` did not write."""
    is_ours = (folder / PAGE).is_file() and MARK in (folder / PAGE).read_bytes()
    require_free(folder, "inspection", [] if is_ours else [PAGE])


def _losses(scaled: dict[str, Transformer], tokenizer: Tokenizer, ids: list[int]) -> dict[str, Any]:
    losses = {}
    for name, model in scaled.items():
        tokens = torch.tensor([ids], device=model.tokens.device)
        losses[name] = token_losses(model, model.hidden(tokens)[:, :-1], tokens[:, 1:])[0].double().cpu()
        if not losses[name].isfinite().all():
            raise UserError("the model's output is not finite, so its weights are broken. Use other weights.")
    pieces = [
        {
            "text": text,
            "tokens": end - start,
            "loss": {n: float(x[start - 1 : end - 1].sum()) for n, x in losses.items()},
        }
        for start, end, text in _pieces(tokenizer, ids)
    ]
    text = tokenizer.decode(ids)
    found = {"text": text, "tokens": len(ids) - 1, "bytes": len(text.encode())}
    return found | {"nats": {name: float(x.sum()) for name, x in losses.items()}, "pieces": pieces}


def _pieces(tokenizer: Tokenizer, ids: list[int]) -> Iterator[tuple[int, int, str]]:
    """The tokens after the start token, joined where one ends inside a character."""
    before, start = 0, 1
    for end in range(2, len(ids) + 1):
        text = tokenizer.decode(ids[before:end])[len(tokenizer.decode(ids[before:start])) :]
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or end == len(ids) or end - start > 16:
            yield start, end, text
            before, start = start, end


def _maps(scaled: dict[str, Transformer], tokenizer: Tokenizer, ids: list[int], side: int) -> dict[str, Any]:
    """In a long text, a column sums several keys, and a row is the last query among those tokens."""
    step = math.ceil(len(ids) / side)
    queries = [min(at + step, len(ids)) - 1 for at in range(0, len(ids), step)]
    labels = ["(start)"]
    for start, end, text in _pieces(tokenizer, ids):
        labels += (
            [text]
            if end - start == 1
            else [f"{text} {part + 1}/{end - start}" for part in range(end - start)]
        )
    distinct: dict[str, int] = {}  # inside the training length, most scalings change nothing
    which, shape = [], (0, 0)
    for model in scaled.values():
        layers = []
        for weights in attention_rows(model, ids, queries):
            summed = (
                torch.nn.functional.pad(weights, (0, -len(ids) % step)).unflatten(-1, (-1, step)).sum(dim=-1)
            )
            levels = (255 * (1 - summed.clamp(FAINTEST, 1).log() / math.log(FAINTEST))).round().byte()
            layers.append(levels[:, *torch.tril_indices(len(queries), len(queries))].cpu().numpy())
        shape = (len(layers), len(layers[0]) if layers else 0)
        which.append(
            distinct.setdefault(
                base64.b64encode(b"".join(x.tobytes() for x in layers)).decode(), len(distinct)
            )
        )
    return {
        "step": step,
        "queries": queries,
        "labels": labels,
        "shape": shape,
        "levels": list(distinct),
        "which": which,
    }


def _conclusion(texts: list[dict[str, Any]], scaling: str) -> str:
    if len(texts) < 2:
        return ""
    best, second = sorted(texts, key=lambda text: text["nats"][scaling])[:2]
    gap, names = (
        second["nats"][scaling] - best["nats"][scaling],
        [_printable(t["text"], 40) for t in (best, second)],
    )
    if gap < 0.005:
        return f"The model finds “{names[0]}” and “{names[1]}” equally likely."
    odds = f", or {math.exp(gap):,.1f} times" if gap < 13 else ""
    shorter = " It is also shorter, which alone lowers a total." * (best["bytes"] < 0.9 * second["bytes"])
    return f"The model finds “{names[0]}” likelier than “{names[1]}”, by {gap:.2f} nats{odds}.{shorter}"


def _printable(text: str, most: int) -> str:
    """A line break or an escape code in a text must not reach the terminal as one."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:most])
    return shown + "…" * (len(text) > most)


def _nats(value: float) -> str:
    return f"{value:,.2f}"
