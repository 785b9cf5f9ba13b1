"""What makes a run the run that it is, and so which folder of the sweep is its own.

The way to make a name is fixed for good, since a run whose name changed would be trained again.
`contents` holds the hash of each local file that a run reads, as contents.py makes them.
"""

import re
from pathlib import Path

from minigpt.data.cache import digest
from minigpt.data.sources import is_named_corpus
from minigpt.data.tasks import find_task
from minigpt.runs.folder import Run
from minigpt.runs.records import Json
from minigpt.settings import EXECUTION, Settings
from minigpt.support.errors import UserError, warn
from minigpt.sweep.jobs import Model, read_receipt
from minigpt.training.defaults import Defaults

# The settings that a name shows, each with the word before its value.
WORDS = {"rope_scaling": "", "rope_theta": "theta", "layers": "layers", "context": "ctx", "steps": "steps"}


def identity(settings: Settings, contents: Json, defaults: Defaults) -> Json:
    """Return the settings that differ from the sweep's defaults, with local files' hashes for their paths.

    The others are left out, so that a later release's new setting changes no name.
    """
    idle = set(EXECUTION)
    if settings.init_from:  # A fine-tune's parent enters its name through `origin`, and fixes both.
        idle |= {"init_from", "tokenizer"}
    if (is_named_corpus(settings.data) or find_task(settings.data)) and not settings.val_data:
        idle.add("split")
    values = settings.model_dump(exclude=idle) | contents
    return {name: value for name, value in values.items() if value != defaults.settings[name]}


def run_name(settings: Settings, contents: Json, origin: Json, defaults: Defaults) -> str:
    """A name is some words and a hash. `origin` stands for the run's parent and for a user's own code."""
    differences = identity(settings, contents, defaults)
    words = [settings.pos]
    if settings.init_from:
        words.append("tuned")
    if "data" in differences and "data" not in contents:
        words.append(Path(settings.data.removeprefix("task:")).name[:20])
    for name, word in WORDS.items():
        if name in differences:
            words.append(word + str(differences[name]).partition(":")[0].removesuffix(".0"))
    words.append(f"seed{settings.seed}")
    return f"{slug('-'.join(words))}-{digest(differences, origin)[:8]}"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def find_folder(
    named: Path, settings: Settings, contents: Json, parent: Model | None, defaults: Defaults
) -> tuple[Path, str | None]:
    """Return the folder that holds this run, and its id. Or else the first free one of NAME, NAME-2, ..."""
    candidates = [named, *sorted(named.parent.glob(f"{named.name}-*"))]
    taken = list(filter(_is_taken, candidates))
    for folder in taken:
        try:  # A folder's name is no proof of what it holds.
            run = Run.open(folder)
            if (
                identity(run.settings, contents, defaults) == identity(settings, contents, defaults)
                and _has_parent(run, parent)
                and _has_text(run, settings, contents)
            ):
                return folder, run.record.id
        except UserError as error:
            warn(str(error))

    free, number = named, 1
    while free in taken:
        number += 1
        free = Path(f"{named}-{number}")
    if taken:
        warn(f"{taken[0]} is from other settings, text or weights. It is kept, and {free.name} takes over.")
    return free, None


def _is_taken(folder: Path) -> bool:
    """What is left of a run takes a folder too, unless it was killed when it had only its tokenizer."""
    return any(path.name != "tokenizer.json" for path in folder.glob("[!.]*"))


def _has_parent(run: Run, parent: Model | None) -> bool:
    """Say whether the run began from this very parent, or from none if there is none."""
    if parent:
        return parent.mark.items() <= dict(run.record.parent or {}).items()
    return not run.record.parent


def _has_text(run: Run, settings: Settings, contents: Json) -> bool:
    """Say whether the run was trained on these files. Unless its job's receipt says so, the text is read."""
    if not contents or read_receipt(run.folder).get("contents") == contents:
        return True
    corpus = run.read_text(settings)
    if corpus.train.fingerprint != run.record.hashes.train:
        return False
    # A fine-tune may have left out some of the validation text.
    return bool(settings.init_from) or corpus.val.fingerprint == run.record.hashes.validation
