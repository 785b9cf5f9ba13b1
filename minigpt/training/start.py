"""All that is settled before the first step: the settings, the text, the model and the folder."""

import platform
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from minigpt.data import Corpus, Tokenizer, prepare
from minigpt.data.cache import digest
from minigpt.data.corpus import TrainedOn
from minigpt.data.overlap import distinct_sketches
from minigpt.data.tasks import why_too_short
from minigpt.loading import load, require_ours, run_of
from minigpt.model.language_model import LanguageModel
from minigpt.model.transformer import Transformer
from minigpt.positions.own_code import code_hash
from minigpt.positions.registry import find_scheme, ignored_settings
from minigpt.positions.scheme import overrides
from minigpt.runs.checkpoints import Checkpoint, checksum, is_whole, latest_checkpoint, new_model
from minigpt.runs.folder import Run, fresh_folder, hashes
from minigpt.settings import Settings
from minigpt.support.errors import UserError, note, warn
from minigpt.support.files import PARTIAL
from minigpt.support.lock import holds, require_free, sole_writer
from minigpt.support.validation import flag
from minigpt.training.defaults import fitted_to_text, todays_defaults
from minigpt.training.distributed import ProcessGroup
from minigpt.training.memory import refuse_if_too_big
from minigpt.training.resolve import fine_tune_settings, new_settings, resumed_settings, settled_precision

LIBRARIES = ("torch", "numpy", "tokenizers", "safetensors")


@dataclass(frozen=True)
class Start:
    settings: Settings  # the run's, with the precision settled
    corpus: Corpus
    model: Transformer
    run: Run
    checkpoint: Checkpoint | None = None
    whole: bool = False  # nothing is left to do


def new_run(given: dict[str, Any], group: ProcessGroup, held: ExitStack) -> Start:
    """The folder is made last, so that a refused run leaves nothing behind. `held` keeps its lock."""
    if given.get("out"):
        _refuse_if_taken(Path(given["out"]))
    parent, parent_run, tokenizer, lineage, defaults = None, None, None, None, todays_defaults()
    if source := given.get("init_from"):
        (parent, tokenizer), parent_run = load(source), run_of(source)
        parent = require_ours(parent, f"fine-tune {source}")
        s = fine_tune_settings(given, parent.settings, parent_run, defaults)
        lineage = {
            "model": source,
            "id": parent_run and parent_run.record.id,
            "crc32": checksum(parent.state_dict()),
        }
    else:
        s = new_settings(given, defaults)
    known_vocab = len(parent.tokens) if parent else s.vocab_size if s.tokenizer == "bpe" else 0
    _refuse_early(s, known_vocab, group)

    s = fitted_to_text(s, given, defaults)
    inherited = parent_run.trained_on(s.data) if parent_run else TrainedOn()
    corpus = prepare(s, tokenizer, inherited)
    _refuse_short_text(corpus, s.context)
    vocab_size = len(parent.tokens) if parent else corpus.tokenizer.vocab_size
    refuse_if_too_big(s, vocab_size, group.device, group.size)
    _show_validation(corpus)
    model = new_model(s, vocab_size)
    if parent:
        _inherit(model, parent)
    _warn_of_idle_pattern(model)

    folder = Path(s.out) if s.out else fresh_folder(s.pos)
    _lock(folder, held)
    _refuse_if_taken(folder)  # again, now that no other process can be writing
    s = s.replace(out=str(folder))
    facts = {"id": uuid.uuid4().hex[:12], "vocab_size": vocab_size, "parent": lineage}
    precision = settled_precision(s, group.device)
    facts |= {"hashes": hashes(corpus), "versions": _versions(), "began_in": precision}
    sketches = distinct_sketches([corpus.sketch, *inherited.sketches])
    facts |= {"code_hash": _code_hash(s), "trained_on": [sketch.fingerprint for sketch in sketches]}
    run = Run.create(folder, s, corpus.tokenizer, facts).keep_text(corpus, sketches)
    return Start(s.replace(precision=precision), corpus, model, run)


def resumed_run(given: dict[str, Any], run: Run, group: ProcessGroup, held: ExitStack) -> Start:
    s = resumed_settings(given, run)
    _refuse_early(s, run.record.vocab_size, group)
    _lock(run.folder, held)

    tokenizer = run.tokenizer()
    try:
        corpus = run.read_text(s, tokenizer)
    except UserError as error:
        raise UserError(f"{error} If the run's text has moved, point --data at it.") from error
    if s.init_from:  # what its parent was trained on may have been left out
        corpus = replace(corpus, val=run.kept_validation() or corpus.val)
    for split, now in hashes(corpus):
        if split != "tokenizer" and now != (before := getattr(run.record.hashes, split)):
            source = s.val_data if split == "validation" and s.val_data else s.data
            raise UserError(
                f"the data has changed: the {split} split of {source} had the hash {before[:12]} and now has "
                f"{now[:12]}. Point --data at the original, or start a new run with --init-from {run.folder}"
            )
    model = new_model(s, run.record.vocab_size)
    if is_whole(run):
        note(f"{run.folder} is already finished.")
        return Start(
            s,
            corpus,
            model,
            run.with_settings(run.settings.replace(data=s.data, val_data=s.val_data)),
            whole=True,
        )
    checkpoint = latest_checkpoint(run.folder)
    if checkpoint is None and s.init_from:
        parent, _ = load(s.init_from)
        if run.record.parent and checksum(parent.state_dict()) != run.record.parent.crc32:
            raise UserError(f"{s.init_from} has changed since {run.folder} began. Start a new run from it.")
        _inherit(model, parent)
    note(f"Resuming {run.folder} at step {checkpoint.step if checkpoint else 0} of {s.steps}.")
    run = _with_edited_code(run.with_settings(s))
    run = run.keep_text(corpus, distinct_sketches([corpus.sketch, *run.trained_on().sketches]))
    precision = settled_precision(s, group.device)
    if s.precision == "auto" and group.device.type == "cpu" and run.record.began_in != "bf16":
        precision = "fp32"  # so that it resumes exactly
    return Start(s.replace(precision=precision), corpus, model, run, checkpoint)


def broadcast_start(start: Start | None, group: ProcessGroup) -> Start:
    """Give the other processes the main process's settings and tokenizer. Each reads the text for itself."""
    if start and group.size == 1:
        return start
    settings, record, tokenizer, whole = group.broadcast(
        start
        and (start.settings.model_dump(), start.run.record, start.corpus.tokenizer.to_json(), start.whole)
    )
    if start:
        return start
    s = Settings(**settings)
    run = Run(Path(s.out or ""), record)
    corpus = run.read_text(s, run.with_origin(Tokenizer.from_json(tokenizer, record.start_token)))
    if corpus.train.fingerprint != record.hashes.train:
        raise UserError(f"{s.data} differs between {platform.node()} and the first machine. Copy it again.")
    return Start(s, corpus, new_model(s, record.vocab_size), run, whole=whole)


def _code_hash(s: Settings) -> str | None:
    return code_hash(s.pos, [s.layout.rope.scaling])


def _with_edited_code(run: Run) -> Run:
    """A run that was trained under two versions of a user's code is a model of neither."""
    then, now = run.record.code_hash, _code_hash(run.settings)
    if then is None or now is None or then.endswith(now):
        return run
    warn(
        f"your code has changed since {run.folder} began. A report will count this run as a model of its own."
    )
    return run.with_record(code_hash=f"{digest(then, now)[:8]}+{now}")


def _inherit(model: Transformer, parent: LanguageModel) -> None:
    """The parent's weights. A position table that has grown keeps its fresh rows at the end."""
    same_scheme = model.settings.pos == parent.settings.pos
    inherited = parent.state_dict()
    for name, weight in model.state_dict().items():
        if same_scheme or not name.startswith("scheme."):
            shared = tuple(
                slice(min(sizes)) for sizes in zip(weight.shape, inherited[name].shape, strict=True)
            )
            weight[shared] = inherited[name][shared]


def _lock(folder: Path, held: ExitStack) -> None:
    held.enter_context(sole_writer(folder, "run"))
    for partial in [*folder.glob(PARTIAL), *folder.glob(f"checkpoints/{PARTIAL}")]:
        if partial.is_file():
            partial.unlink()


def _refuse_if_taken(folder: Path) -> None:
    if not holds(folder, "run"):
        require_free(folder, "run")
    elif not Run.open(folder).is_untouched:
        raise UserError(f"{folder} already holds a run. Continue it with --resume, or choose another --out.")


def _show_validation(corpus: Corpus) -> None:
    """So that the user sees what is scored, which at the end of a book may be its index."""
    if corpus.task:
        return
    val = corpus.val
    start = corpus.tokenizer.decode(val.document(0)[:200]).strip()[:160]
    note(f"Validation text: {len(val.tokens) - val.documents:,} tokens, starting {start!r}")


def _warn_of_idle_pattern(model: Transformer) -> None:
    s = model.settings
    for name in ("global_every", "nope_every"):
        if (getattr(s, name) or 0) > s.layers:
            warn(f"{flag(name)} {getattr(s, name)} changes nothing in a model of {s.layers} layers.")
    idle = [name for name in sorted(ignored_settings(s.pos)) if getattr(s, name) != getattr(Settings(), name)]
    for name in idle:
        warn(f"{flag(name)} changes nothing, since {s.pos} positions do not use it.")
    if (
        s.nope_every
        and "nope_every" not in idle
        and not any(overrides(model.scheme, hook) for hook in ("rotation", "bands", "layer_bands"))
    ):
        warn(f"--nope-every changes nothing, since {s.pos} positions do not rotate.")


def _refuse_early(s: Settings, vocab_size: int, group: ProcessGroup) -> None:
    find_scheme(s.pos)
    s.check_positions()
    if s.batch_size < group.size:
        raise UserError(
            f"--batch-size {s.batch_size} counts all {group.size} processes' sequences. Raise it."
        )
    refuse_if_too_big(s, vocab_size, group.device, group.size)


def _refuse_short_text(corpus: Corpus, context: int) -> None:
    if corpus.task:
        if reason := why_too_short(context):
            raise UserError(f"{reason}. Raise --context.")
        return
    for split, store in (("training", corpus.train), ("validation", corpus.val)):
        if (tokens := len(store.tokens) - store.documents) <= context:
            raise UserError(
                f"the {split} split has {tokens:,} tokens, and --context {context} needs at least "
                f"{context + 1}. Lower --context, or give more text with --data or --val-data."
            )


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("minigpt", *LIBRARIES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a checkout that is not installed
            found[name] = "unknown"
    return found
