"""What makes a run the run that it is, and so what its folder is called."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigpt.data.cache import digest, file_digest
from minigpt.data.sources import Selector, is_named_corpus, is_on_the_hub, select
from minigpt.data.tasks import find_task
from minigpt.runs.folder import Run
from minigpt.settings import EXECUTION, Settings, SourceSettings
from minigpt.support.errors import UserError, warn
from minigpt.training.defaults import Defaults

PATHS = ("data", "val_data", "tokenizer", "init_from")
# Fixed for good, like the rest of a name: a folder under another name is trained again.
WORDS = {"rope_scaling": "", "rope_theta": "theta", "layers": "layers", "context": "ctx", "steps": "steps"}


def local_files(given: dict[str, Any]) -> list[str]:
    """The settings that name files on this machine."""
    names = ["data", "val_data", "pairs", *([] if given.get("init_from") else ["tokenizer"])]
    return [name for name in names if Path((given.get(name) or "").removeprefix("hf:")).is_absolute()]


def local_contents(given: dict[str, Any], select: Selector = select) -> dict[str, str]:
    """A hash for each of those that can be read. They count by content, and not by place."""
    reading = SourceSettings(**{name: given[name] for name in SourceSettings.model_fields if name in given})
    contents: dict[str, str] = {}
    for name in local_files(given):
        path = Path(given[name].removeprefix("hf:"))
        try:
            if name in ("tokenizer", "pairs"):
                contents[name] = file_digest(path / "tokenizer.json" if path.is_dir() else path)
            else:
                contents[name] = digest(select(given[name], reading, given.get("split") != "position").key())
        except (UserError, OSError):
            continue  # the job that needs it fails, and says why
    return contents


def missing_source(given: dict[str, Any], contents: dict[str, str], sweep: Path) -> str | None:
    """A text or a tokenizer that these settings name, and that cannot be found."""
    for name in local_files(given):
        if name not in contents:
            return given[name]
    for source in filter(None, map(given.get, ("data", "val_data"))):
        if not (Path(source).is_absolute() or source.startswith(("hf:", "task:")) or is_named_corpus(source)):
            return source  # it would have an absolute path if it were there
        if is_on_the_hub(source) and source.startswith("hf:"):  # as a missing folder seems to be
            folder = json.dumps(f"hf:{Path(source[3:].partition(':')[0]).resolve()}").rstrip('"')
            if any(folder.encode() in path.read_bytes() for path in sweep.glob("runs/*/config.json")):
                return source
    tokenizer = given.get("tokenizer") or ""
    return tokenizer if tokenizer.endswith(".json") and "tokenizer" not in contents else None


def identity(settings: Settings, contents: dict[str, str], defaults: Defaults) -> dict[str, Any]:
    """Only what differs from the sweep's defaults, so that a later release's new setting changes nothing."""
    idle = set(EXECUTION)
    if settings.init_from:  # the parent stands for both
        idle |= {"init_from", "tokenizer"}
    if (is_named_corpus(settings.data) or find_task(settings.data)) and not settings.val_data:
        idle.add("split")
    values = settings.model_dump() | contents
    return {
        name: value for name, value in values.items() if name not in idle and value != defaults.settings[name]
    }


def run_name(settings: Settings, contents: dict[str, str], origin: dict[str, Any], defaults: Defaults) -> str:
    """From this run alone, so that the rest of the sweep may change. `origin` is its parent and its code."""
    differences = identity(settings, contents, defaults)
    words = [settings.pos, "tuned" if settings.init_from else ""]
    if "data" in differences and "data" not in contents:
        words.append(Path(settings.data.removeprefix("task:")).name[:20])
    for name, word in WORDS.items():
        if name in differences:
            words.append(word + str(differences[name]).partition(":")[0].removesuffix(".0"))
    readable = re.sub(r"[^a-z0-9]+", "-", "-".join([*words, f"seed{settings.seed}"]).lower()).strip("-")
    return f"{readable}-{digest(differences, origin)[:8]}"


def _is_taken(folder: Path) -> bool:
    """By a run, or by what is left of one. A run that is killed as it begins leaves its tokenizer at most."""
    return any(path.name != "tokenizer.json" for path in folder.glob("[!.]*"))


def find_folder(home: Path, name: str, is_ours: Callable[[Run], bool]) -> tuple[Path, Run | None]:
    """NAME, or NAME-2 and so on if that holds some other run, as it may once a default has changed."""
    taken = [folder for folder in [home / name, *sorted(home.glob(f"{name}-*"))] if _is_taken(folder)]
    for folder in taken:
        try:
            if is_ours(run := Run.open(folder)):
                return folder, run
        except UserError as error:
            warn(str(error))
    numbered = (home / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    free = next(folder for folder in numbered if folder not in taken)
    if taken:
        warn(f"{taken[0]} is from other settings, text or weights. It is kept, and {free.name} takes over.")
    return free, None
