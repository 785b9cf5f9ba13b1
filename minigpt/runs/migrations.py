"""From a record that an earlier release stored to today's form. No other module knows that there was a past.

A record is migrated in memory as it is opened, and its file stays as it is. Two releases wrote format version
1: the first, 042ba11, and 6c6115c, which added keys.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from minigpt.data import Corpus, absolute_source
from minigpt.data.folders import TEXT_SUFFIXES, find_files, is_metadata, visible_files
from minigpt.data.overlap import Sketch
from minigpt.data.sources import Files, Selector, Source, is_on_the_hub, select
from minigpt.data.textfile import format_suffix, read_lines
from minigpt.data.tokenizer import Origin, Tokenizer
from minigpt.runs.records import Json, Report, RunRecord
from minigpt.settings import ModelSettings, Settings, SourceSettings, default_settings
from minigpt.support.errors import UserError, held_warnings, warn
from minigpt.support.lock import FORMAT_VERSION

# The defaults that have changed since version 1, with the values that they had then. All others are as they
# are today, and tests/test_released_formats.py fails if one of those changes.
# A record that lacks a setting is older than the setting. So a new setting needs a line here only if its
# default is not what minigpt did before.
FORMER_SETTINGS: Json = {"split": "position"}
FORMER_DEFAULTS: Json = {"small_text": None}  # the other keys of a sweep's defaults.json


def current_settings(stored: Json) -> Json:
    """Add the settings that a record is too old to name."""
    return default_settings() | FORMER_SETTINGS | stored


def current_run(record: RunRecord) -> RunRecord:
    """Bring a run's config.json up to date."""
    changes = {"format_version": FORMAT_VERSION, "settings": current_settings(record.settings)}
    if record.format_version == 1:
        changes["reader"] = _reader(record.as_stored())  # so that a rewritten file still tells it
    record = record.model_copy(update=changes)
    # A run of the built-in fox has no code of a user's, and the first release had no such scheme.
    if record.settings["pos"] == "fox" and (record.code_hash or _reader(record.as_stored()) == 1):
        warn(
            "this run has a scheme of your own named fox, as a built-in one now is. Register yours as my-fox."
        )
        record.settings["pos"] = "my-fox"
    return record


def update_report(report: Report) -> None:
    """Bring a report's results.json up to date."""
    for run in report.runs:
        run.settings = current_settings(run.settings)
        run.vocab_size = run.vocab_size or max(257, run.settings["vocab_size"])  # the size that was asked for
        for measurement in run.measurements:
            update_measurement(measurement, run.settings)
    for model in report.models:
        for measurement in model.measurements:
            update_measurement(measurement, {})


def update_measurement(measurement: Json, settings: Json) -> None:
    """Bring one model's results of `evaluate` or `probe` up to date. It has `settings` if it is a run."""
    measurement["format_version"] = FORMAT_VERSION
    if "precision" in measurement:
        return
    # The rest is for the first release. Where it meant another method by a name, the two are never pooled.
    measurement.update(precision="fp32", start_token=False, text_hash=None, code_hash=None)
    for row in _scaled_rows(measurement):
        if "fixed_factor" not in row:  # a probe said so in its label alone
            row["fixed_factor"] = row["factor"] if ", factor " in row["label"] else None
    is_own_dynamic = settings.get("rope_factor") and settings["rope_scaling"].startswith("dynamic")
    for row in _scaled_rows(measurement):
        scaling = row["scaling"]
        if scaling == "auto" and row.get("resolved") == "tempered":
            _rename(measurement, "auto", "tempered")
        # With no factor given, `dynamic` took n/L, and so counted the length twice.
        if scaling in ("dynamic", "dynamic+logn") and not (
            is_own_dynamic or row["fixed_factor"] or row["factor"] == 1
        ):
            _rename(measurement, scaling, f"{scaling}, factor n/L")


def keep_autos_apart(report: Report) -> None:
    """In version 1, `auto` was `peaks` within 1× too. Beside today's, such results go by that name."""
    by_meaning = defaultdict(list)
    for model in report.runs + report.models:
        for found in model.measurements:
            for row in _scaled_rows(found):
                is_within_1x = row.get("length", 0) <= found["training_length"]
                if found["pos"] == "rope" and row["scaling"] == "auto" and is_within_1x:
                    by_meaning[row.get("resolved")].append(found)
    if "none" in by_meaning:
        for found in by_meaning["peaks"]:
            _rename(found, "auto", "peaks")


def _scaled_rows(measurement: Json) -> Iterator[Json]:
    for table in [measurement, *measurement.get("probes", {}).values()]:
        yield from (row for row in table.get("rows", []) if "scaling" in row)


def _rename(measurement: Json, scaling: str, name: str) -> None:
    for row in [*_scaled_rows(measurement), *measurement.get("series", [])]:
        if row["scaling"] == scaling and not row["fixed_factor"]:
            row["scaling"] = name


def sweep_defaults(sweep: Path, todays: Json) -> Json:
    """Return the defaults of a sweep that has no defaults.json: those of version 1 if it began then."""
    records = _readable([sweep / "sweep.json", *sweep.glob("runs/*/config.json")])
    if any(record.get("format_version") == 1 for record in records):
        return todays | FORMER_DEFAULTS | {"settings": current_settings({})}
    return todays


def sweep_selectors(sweep: Path) -> list[Selector]:
    """The other rules by which a sweep may have chosen a folder's files, whose hashes name its runs."""
    readers = set(map(_reader, _readable(list(sweep.glob("runs/*/config.json")))))
    return [selector for reader, selector in FORMER_SELECTORS.items() if reader in readers]


def _reader(run: Json) -> int | None:
    """Number the rules by which a run of version 1 read its text. Later runs keep their tokens instead."""
    if run.get("format_version") == 1:
        return run.get("reader", 1)
    return run.get("reader")


def _readable(paths: list[Path]) -> Iterator[Json]:
    for path in paths:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            yield dict(json.loads(path.read_bytes()))


def former_forms(
    given: Json, parent: ModelSettings | None, settled: Callable[[Json, ModelSettings | None], Settings]
) -> Iterator[Settings]:
    """The other settings that version 1 may have given a sweep's run. `settled` gives today's."""
    if given.get("rope_scaling") == "auto":  # it was a scaling even where there was nothing to extend
        yield from (settled(given | {"rope_scaling": name}, parent) for name in ("peaks", "tempered"))
    if parent is None:
        return
    if parent.qk_norm and parent.context == 32_768:  # Qwen3's 1× was the length that it states
        yield settled(given, parent.replace(context=40_960))
    s = settled(given, parent)
    if s.layout.rope.scaling.name == "dynamic" and "rope_factor" not in given:
        # The first release tuned it at the factor of the other scalings.
        factor = max(1.0, s.context / s.original_context)
        if parent.layout.rope.scaling.name == "dynamic":
            factor = (parent.rope_factor or 1.0) * max(1.0, s.context / parent.context)
        yield s.replace(rope_factor=factor)


def text_as_it_was_read(
    record: RunRecord, settings: Settings, read: Callable[[Selector], Corpus]
) -> Corpus | None:
    """Try each way in which a run of version 1 may have read its text. Its hash tells which is right."""
    reader = _reader(record.as_stored())
    if reader not in FORMER_SELECTORS:
        return None
    selectors = [FORMER_SELECTORS[reader]]
    if reader == 1 and settings.text_column is None:  # it guessed, where today's reader asks
        selectors += [
            _former_selector(_files_as_at_first, text_column=name) for name in _columns_of(settings)
        ]
    for selector in selectors:
        with suppress(UserError), held_warnings():
            corpus = read(selector)
            if corpus.train.fingerprint == record.hashes.train:
                return corpus
    return None


def sketch_again(
    record: RunRecord, settings: Settings, scored: str | None, read_text: Callable[[Settings], Corpus]
) -> list[Sketch]:
    """Sketch the training text of a run that keeps no sketch of it, as none did in version 1.

    The text is read from the run's source. If that has moved, the `scored` source may be where it went.
    """
    source = settings.data
    is_scored = scored is not None and scored.partition(":")[0] == source.partition(":")[0]
    if is_on_the_hub(source) and not is_scored:
        return []  # other text is not worth a download
    corpus = None
    with suppress(UserError), held_warnings():
        corpus = read_text(settings)
    if scored and not (corpus and corpus.train.fingerprint == record.hashes.train):
        with suppress(UserError), held_warnings():
            moved = read_text(settings.replace(data=absolute_source(scored)))
            if moved.train.fingerprint == record.hashes.train:
                corpus = moved
    if corpus and corpus.sketch:
        return [corpus.sketch]
    warn(f"{source} cannot be read, so this text is not checked against the run's training text.")
    return []


def _columns_of(settings: Settings) -> list[str]:
    """The names that may be columns in the run's first table."""
    with suppress(UserError, OSError, ValueError):
        files = FORMER_SELECTORS[1](settings.data, settings, False).own_files
        for path in files.paths["train"] if files else []:
            if format_suffix(path) in (".parquet", ".pq"):
                from pyarrow.parquet import read_schema

                return read_schema(path).names
            if format_suffix(path) in (".jsonl", ".ndjson", ".json"):
                start = "".join(islice(read_lines(path, settings.encoding), 100))[:100_000]
                return list(dict.fromkeys(re.findall(r'"([^"]+)"\s*:\s*"', start)))[:10]
    return []


def _former_selector(files_in: Callable[[str], list[Path]], **changes: str) -> Selector:
    """Version 1 pooled a folder's files, and passed over the compressed ones that it could not read."""

    def selector(name: str, settings: SourceSettings, by_content: bool) -> Source:
        settings = settings.replace(**changes)
        if not (Path(name).is_absolute() and Path(name).is_dir()):  # a corpus's name is never a path
            return select(name, settings, by_content=False)
        files = [path for path in files_in(name) if path.suffix.lower() not in (".zst", ".lzma")]
        return Source(name, Files({"train": files}, settings))

    return selector


def _files_as_at_first(folder: str) -> list[Path]:
    """The first release took no source code from a folder."""
    files = visible_files(Path(folder))
    return [path for path in files if format_suffix(path) in TEXT_SUFFIXES and not is_metadata(path)]


FORMER_SELECTORS = {1: _former_selector(_files_as_at_first), 2: _former_selector(find_files)}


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
