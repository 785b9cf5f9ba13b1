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
from minigpt.loading import Model, is_path, opened, run_of, why_not_ours
from minigpt.measure.driver import LARGE, evaluation_data
from minigpt.measure.inspection.positions import attention_rows, position_figures
from minigpt.measure.plan import as_trained, label, plan_lengths
from minigpt.measure.room import require_window
from minigpt.model.loss import token_losses
from minigpt.model.transformer import Transformer
from minigpt.options import InspectOptions, MeasureOptions, takes
from minigpt.runs.folder import Run, home_of
from minigpt.support.devices import seeded
from minigpt.support.errors import Incomplete, UserError, note
from minigpt.support.files import write_atomically
from minigpt.support.lock import require_free
from minigpt.support.pages import Displayed, framed, page
from minigpt.support.tables import table

EXAMPLES = ("the dog bit the man", "the man bit the dog")
EXAMPLE_TOKENS = 20
PAGE, MARK = "inspect.html", b'<meta name="generator" content="minigpt inspect">'
CELLS = 6_000_000  # in all attention maps together. Each is a byte of the page
WIDEST, NARROWEST = 128, 24  # a map's side
PRINTED = 60  # tokens of each text
FAINTEST = 1e-4  # a weight that is shown


class Inspection(Displayed):
    page = ""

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
    loaded, tokenizer = opened(model, options.device)
    loaded.settings = as_trained(loaded.settings, options)
    run, scaled = run_of(loaded.source) if loaded.source else None, _scaled(loaded, options)
    encoded = tokenizer.encode_batch(strings) if strings else _examples(loaded, tokenizer, run)
    sequences = [[tokenizer.start_id, *ids] for ids in encoded]
    for ids in sequences:
        if reason := loaded.why_too_long(len(ids)):
            raise UserError(f"a text has {len(ids):,} tokens with the start token, and {reason}. Shorten it.")
    sequences += _held_out(loaded, tokenizer, run, options.length)
    require_window(loaded, max(map(len, sequences)), "Give a shorter --text or --length.")
    name = digest(sequences, list(scaled), options.train_length)[:6]
    own = home_of(loaded.source, run) / "inspections" / name if is_path(model) else None
    path = _free_page(Path(options.out).expanduser() if options.out else own)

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
    results |= {
        "conclusion": _conclusion(found[: len(encoded)], next(iter(scaled))),
        "page": path and str(path),
    }
    shown = {
        "scalings": list(scaled),
        "texts": found,
        "maps": looks,
        "trained": s.context,
        "faintest": FAINTEST,
    }
    results.page = page("inspect.html", title=title, results=results, data=shown, figures=figures)
    if path:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, results.page)
        except OSError as error:
            results["page"] = None
            reason = f"the page could not be saved as {path} ({error.strerror})."
            raise Incomplete(f"{reason} Make room, or give another folder with --out.", results) from error
    return results


def _scaled(model: Transformer, options: InspectOptions) -> dict[str, Transformer]:
    s, names = model.settings, list(options.scalings)
    if not names:
        extends = s.takes_scalings and s.rope_scaling == "none"
        names = [s.rope_scaling, *["yarn"] * extends, *["auto"] * (extends and not why_not_ours(model))]
    factors = {name: options.factor if s.resolved(name).uses_factor else None for name in names}
    if options.factor is not None and all(factor is None for factor in factors.values()):
        raise UserError("--factor needs a RoPE model and a scaling that takes one, as in --scalings yarn.")
    return {label(name, factor, s.pos): model.scaled(name, factor) for name, factor in factors.items()}


def _examples(model: Transformer, tokenizer: Tokenizer, run: Run | None) -> list[list[int]]:
    """Our two sentences or, if the model cannot read them, some of its own text in two orders."""
    with suppress(UserError):  # the tokenizer may lack a letter
        encoded = tokenizer.encode_batch(list(EXAMPLES))
        if not model.why_too_long(1 + max(map(len, encoded))):
            return encoded
    if run is None:
        raise UserError(f"this model cannot read “{EXAMPLES[0]}”. Give a text that it can, with --text.")
    store = evaluation_data(run, MeasureOptions(), tokenizer).store
    document = store.document(int(np.diff(store.offsets).argmax()))
    ids = document[1 : min(EXAMPLE_TOKENS, model.settings.context)].tolist()
    return [ids, ids[len(ids) // 2 :] + ids[: len(ids) // 2]]


def _held_out(
    model: Transformer, tokenizer: Tokenizer, run: Run | None, asked: str | None
) -> list[list[int]]:
    """A passage long enough to show what happens past the training length."""
    s, is_small = model.settings, sum(p.numel() for p in model.parameters()) < LARGE
    if str(asked) == "0" or (asked is None and not (run and is_small)):
        return []
    [length] = plan_lengths([asked or ("1x" if model.why_too_long(2 * s.context) else "2x")], s.context)
    try:
        if reason := model.why_too_long(length):
            raise UserError(f"{reason}.")
        data = evaluation_data(run, MeasureOptions(), tokenizer)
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


def _free_page(folder: Path | None) -> Path | None:
    if folder:
        is_ours = (folder / PAGE).is_file() and MARK in (folder / PAGE).read_bytes()
        require_free(folder, "inspection", [] if is_ours else [PAGE])
    return folder and folder / PAGE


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
