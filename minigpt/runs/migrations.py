"""From a record that an earlier release stored to today's form. No other module knows that there was a past.

A record is migrated in memory as it is opened, and its file stays as it is. Two releases wrote format version
1: the first, 042ba11, and 6c6115c, which added keys.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from minigpt.data.columns import Reading
from minigpt.data.folders import NOT_DATA, TEXT_SUFFIXES, find_files, visible_files
from minigpt.data.formats import TABLE_READERS
from minigpt.data.local import FileSource
from minigpt.data.sources import Selection, Selector, select
from minigpt.data.textfile import format_suffix, read_lines
from minigpt.data.tokenizer import Origin, Tokenizer
from minigpt.settings import ModelSettings, Settings, SourceSettings
from minigpt.support.errors import UserError, warn
from minigpt.support.lock import FORMAT_VERSION

Record = dict[str, Any]

# What a setting was before records named it. A new setting needs its line here, and no line may change.
FORMER_SETTINGS: Record = {
    "pos": "rope",
    "layers": 3,
    "heads": 4,
    "dim": 96,
    "context": 256,
    "kv_heads": None,
    "head_dim": None,
    "mlp_dim": None,
    "qk_norm": True,
    "qkv_bias": False,
    "tie_embeddings": False,
    "embedding_norm": True,
    "token_scale": 1.0,
    "pos_scale": 1.0,
    "norm_eps": 1e-6,
    "dropout": 0.0,
    "window": None,
    "global_every": None,
    "nope_every": None,
    "rope_theta": 10_000.0,
    "rope_pairing": "halves",
    "rope_fraction": 1.0,
    "rope_values": False,
    "rope_scaling": "none",
    "rope_factor": None,
    "rope_original_context": None,
    "text_column": None,
    "encoding": None,
    "max_data_mb": None,
    "drop_unknown": False,
    "data": "sotu",
    "val_data": None,
    "split": "position",
    "tuning": False,
    "tokenizer": "bpe",
    "vocab_size": 4096,
    "steps": 2200,
    "batch_size": 4,
    "optimizer": "muon",
    "lr": 0.012,
    "pos_lr": 1.0,
    "warmup": 0.02,
    "decay": 0.7,
    "weight_decay": 0.1,
    "clip": 1.0,
    "copy_drill": 0,
    "repeats": 0.0,
    "final_repeats": None,
    "near_repeats": False,
    "induction_steps": 0,
    "induction_weight": 0.3,
    "seed": 0,
    "init_from": None,
    "precision": "auto",
}
# What a sweep of version 1 began with, as training/defaults.py spells it.
_TASK = {"layers": 2, "dim": 64, "context": 64, "batch_size": 16, "steps": 1600}
FORMER_DEFAULTS: Record = {
    "settings": FORMER_SETTINGS,
    "adamw": {"lr": 0.003},
    "fine_tune": {"steps": 100, "batch_size": 4, "warmup": 0.1, "weight_decay": 0.0},
    "fine_tune_slowdown": 5,
    "pretrained": {"optimizer": "adamw", "lr": 2e-5},
    "small_text": None,
    "tasks": {
        "roles": _TASK | {"layers": 1, "context": 32, "batch_size": 32, "steps": 800},
        "copy": _TASK,
        "reverse": _TASK,
        "lookup": _TASK,
    },
    "presets": {
        "cpu-code": {
            "data": "sympy-source",
            "vocab_size": 2048,
            "heads": 2,
            "steps": 1500,
            "induction_steps": 500,
            "scheme": {"alibi": {"pos_scale": 3}, "fox": {"pos_scale": 3}},
        },
        "cpu-long": {"layers": 4, "dim": 128, "steps": 3000, "batch_size": 8, "lr": 0.008},
        "cpu-recall": {
            "layers": 4,
            "steps": 9000,
            "copy_drill": 1200,
            "repeats": 1.0,
            "final_repeats": 0.25,
            "near_repeats": True,
            "warmup": 0.005,
            "decay": 1.0,
            "save_every": 500,
            "eval_every": 500,
        },
        "cpu": {},
        "gpt2-124m": {
            "data": "fineweb-edu",
            "max_data_mb": 12000,
            "tokenizer": "openai-community/gpt2",
            "layers": 12,
            "dim": 768,
            "heads": 12,
            "context": 1024,
            "tie_embeddings": True,
            "steps": 4800,
            "batch_size": 512,
            "micro_batch_size": 16,
            "lr": 0.002,
        },
        "gpu-small": {
            "data": "wikitext-103",
            "vocab_size": 8192,
            "layers": 8,
            "dim": 384,
            "heads": 6,
            "context": 512,
            "steps": 7500,
            "batch_size": 64,
            "micro_batch_size": 32,
            "lr": 0.003,
            "save_every": 500,
            "eval_every": 500,
        },
        "shakespeare-sprint": {
            "tokenizer": "char",
            "context": 64,
            "layers": 1,
            "dim": 48,
            "heads": 3,
            "mlp_dim": 96,
            "rope_theta": 100,
            "token_scale": 0.4,
            "steps": 370,
            "batch_size": 32,
            "lr": 0.025,
            "decay": 0.6,
            "eval_every": 0,
            "save_every": 0,
        },
        "smoke": {
            "layers": 2,
            "heads": 2,
            "dim": 32,
            "context": 64,
            "vocab_size": 512,
            "steps": 40,
            "batch_size": 8,
            "save_every": 20,
            "eval_every": 20,
        },
    },
}


def current_run(record: Record) -> Record:
    """A run's config.json."""
    if record["format_version"] == 1:
        # `reader` numbers the rules by which a release read text. Later runs keep their tokens instead.
        record = {"reader": 1, "began_in": "fp32", "trained_on": [], "code_hash": None} | record
    return record | {"format_version": FORMAT_VERSION, "settings": FORMER_SETTINGS | record["settings"]}


def current_measurement(found: Record, settings: Record | None = None) -> Record:
    """The results of `evaluate` or `probe` for one model, whose `settings` are known if it is a run."""
    if "precision" not in found:  # from the first release
        found |= {"precision": "fp32", "start_token": False, "text_hash": None, "code_hash": None}
        _rename_former_scalings(found, settings or FORMER_SETTINGS)
    return found | {"format_version": FORMAT_VERSION}


def _rename_former_scalings(found: Record, settings: Record) -> None:
    """Where a name meant another method than it does now, the two must never be pooled."""
    is_own_dynamic = settings["rope_scaling"].startswith("dynamic") and settings["rope_factor"]
    for row in _scaled_rows(found):
        if "fixed_factor" not in row:  # a probe said so in its label alone
            row["fixed_factor"] = row["factor"] if ", factor " in row["label"] else None
    for row in _scaled_rows(found):
        if row["scaling"] == "auto" and row.get("resolved") == "tempered":
            _rename(found, "auto", "tempered")
        # With no factor given, `dynamic` took n/L, and so counted the length twice.
        is_dynamic = row["scaling"] in ("dynamic", "dynamic+logn")
        if is_dynamic and not (is_own_dynamic or row["fixed_factor"] or row["factor"] == 1):
            _rename(found, row["scaling"], f"{row['scaling']}, factor n/L")


def keep_autos_apart(measurements: list[Record]) -> None:
    """In version 1, `auto` was `peaks` within 1× too. Beside today's, such results go by that name."""

    def auto_within_1x(found: Record) -> set[str]:
        rows = (row for row in _scaled_rows(found) if row.get("length", 0) <= found["training_length"])
        return {
            row.get("resolved", "") for row in rows if row["scaling"] == "auto" and found["pos"] == "rope"
        }

    if any("none" in auto_within_1x(found) for found in measurements):
        for found in measurements:
            if "peaks" in auto_within_1x(found):
                _rename(found, "auto", "peaks")


def _scaled_rows(found: Record) -> list[Record]:
    tables = found["probes"].values() if "probes" in found else [found]
    return [row for table in tables for row in table["rows"] if "scaling" in row]


def _rename(found: Record, scaling: str, name: str) -> None:
    for item in [*_scaled_rows(found), *found.get("series", [])]:
        if item["scaling"] == scaling and not item["fixed_factor"]:
            item["scaling"] = name


def current_report(record: Record) -> Record:
    """A report's results.json."""
    for run in record["runs"]:
        run["settings"] = FORMER_SETTINGS | run["settings"]
        run.setdefault("vocab_size", max(257, run["settings"]["vocab_size"]))  # the size that was asked for
        run.setdefault("code_hash", None)
        run["measurements"] = [current_measurement(found, run["settings"]) for found in run["measurements"]]
    for model in record.get("models", []):
        model["measurements"] = [current_measurement(found) for found in model["measurements"]]
    return record | {"format_version": FORMAT_VERSION}


def current_defaults(stored: Record) -> Record:
    """A sweep's defaults.json."""
    return stored | {"settings": FORMER_SETTINGS | stored["settings"]}


def former_defaults(sweep: Path) -> Record | None:
    """What a sweep began with, if that was before sweeps had a defaults.json."""
    records = _readable([sweep / "sweep.json", *sweep.glob("runs/*/config.json")])
    return FORMER_DEFAULTS if any(record.get("format_version") == 1 for record in records) else None


def sweep_selectors(sweep: Path) -> list[Selector]:
    """The other rules by which a sweep may have chosen a folder's files, whose hashes name its runs."""
    runs = _readable(list(sweep.glob("runs/*/config.json")))
    readers = {run.get("reader", 1 if run.get("format_version") == 1 else None) for run in runs}
    return [selector for reader, selector in FORMER_SELECTORS.items() if reader in readers]


def _readable(paths: list[Path]) -> Iterator[Record]:
    for path in paths:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            yield dict(json.loads(path.read_bytes()))


def former_forms(
    given: Record, parent: ModelSettings | None, settled: Callable[[Record, ModelSettings | None], Settings]
) -> Iterator[Settings]:
    """The other settings that version 1 may have given a sweep's run. `settled` gives today's."""
    if given.get("rope_scaling") == "auto":  # it was a scaling even where there was nothing to extend
        yield from (settled(given | {"rope_scaling": name}, parent) for name in ("peaks", "tempered"))
    if parent is None:
        return
    if parent.qk_norm and parent.context == 32_768:  # Qwen3's 1× was the length that it states
        yield settled(given, replace(parent, context=40_960))
    s = settled(given, parent)
    if s.layout.rope.scaling.name == "dynamic" and "rope_factor" not in given:
        # The first release tuned it at the factor of the other scalings.
        factor = max(1.0, s.context / s.original_context)
        if parent.layout.rope.scaling.name == "dynamic":
            factor = (parent.rope_factor or 1.0) * max(1.0, s.context / parent.context)
        yield replace(s, rope_factor=factor)


def run_selectors(record: Record, settings: Settings) -> Iterator[Selector]:
    """The other ways in which a run's text may have been read. Its hashes tell which one was right."""
    if record.get("reader") in FORMER_SELECTORS:
        yield FORMER_SELECTORS[record["reader"]]
    if record.get("reader") == 1 and settings.text_column is None:  # it guessed, where today's reader asks
        yield from map(_select_column, _columns_of(settings))


def _columns_of(settings: Settings) -> list[str]:
    """The names that may be columns in the run's first table."""
    with suppress(UserError, OSError, ValueError):
        source = _select_as_at_first(settings.data, settings).source
        for path in source.files["train"] if isinstance(source, FileSource) else []:
            if format_suffix(path) in (".parquet", ".pq"):
                from pyarrow.parquet import read_schema

                return read_schema(path).names
            if format_suffix(path) in (".jsonl", ".ndjson", ".json"):
                start = "".join(islice(read_lines(path, settings.encoding), 100))[:100_000]
                return list(dict.fromkeys(re.findall(r'"([^"]+)"\s*:\s*"', start)))[:10]
    return []


def _select_column(column: str) -> Selector:
    def selector(name: str, settings: SourceSettings, by_content: bool = False) -> Selection:
        return _select_as_at_first(name, replace(settings, text_column=column))

    return selector


def _select_as_at_first(name: str, settings: SourceSettings, by_content: bool = False) -> Selection:
    """The first release took no source code from a folder."""
    if not _is_folder(name):
        return select(name, settings, by_content=False)
    files = [
        path
        for path in visible_files(Path(name))
        if format_suffix(path) in (*TEXT_SUFFIXES, *TABLE_READERS)
        and path.stem.lower() not in NOT_DATA
        and path.name != "state.json"
    ]
    return _of_files(name, settings, files)


def _select_as_in_version_1(name: str, settings: SourceSettings, by_content: bool = False) -> Selection:
    if not _is_folder(name):
        return select(name, settings, by_content=False)
    return _of_files(name, settings, find_files(name))


def _is_folder(source: str) -> bool:
    return Path(source).is_absolute() and Path(source).is_dir()  # a corpus's name is never a path


def _of_files(name: str, settings: SourceSettings, files: list[Path]) -> Selection:
    """Version 1 passed over the kinds of compressed file that it could not read."""
    readable = [path for path in files if path.suffix.lower() not in (".zst", ".lzma")]
    how = Reading(settings.text_column, settings.encoding, settings.max_data_mb)
    return Selection(name, FileSource({"train": readable}, how))


FORMER_SELECTORS: dict[int, Selector] = {1: _select_as_at_first, 2: _select_as_in_version_1}


def restore_origin(
    tokenizer: Tokenizer, settings: Settings, origin_of: Callable[[str], Origin | None]
) -> None:
    """A fine-tune of the first release did not keep its pretrained parent's special tokens."""
    if tokenizer.origin or not (settings.init_from and settings.tokenizer.startswith("hf:")):
        return
    with suppress(UserError):
        tokenizer.origin = origin_of(settings.tokenizer.removeprefix("hf:"))
    if not tokenizer.origin:
        warn(f"{settings.tokenizer} cannot be read, so the export lacks its end token and template.")
