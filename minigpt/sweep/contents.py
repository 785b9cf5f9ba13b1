"""The local files that a job reads. They count by their content, so moving them changes nothing."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from minigpt.data.cache import digest, file_digest
from minigpt.data.sources import Selector, is_named_corpus, select
from minigpt.runs.records import Json
from minigpt.settings import SourceSettings
from minigpt.support.errors import UserError

FILES = ("data", "val_data", "pairs", "tokenizer")  # the arguments of a job that may name a local file
Hasher = Callable[..., str | None]  # `hash_file`, perhaps with a cache or another selector


def hash_file(
    name: str, source: str, reading: SourceSettings, by_content: bool, selector: Selector = select
) -> str | None:
    """Hash what the argument `name` points at. Return None if that is no local file, or cannot be read."""
    path = Path(source.removeprefix("hf:"))
    if not path.is_absolute():  # Planning gives an absolute path to every file that it finds.
        return None
    with suppress(UserError, OSError):  # The job that needs it fails, and says why.
        if name in ("data", "val_data"):
            return digest(selector(source, reading, by_content).key())
        if path.is_dir():
            path /= "tokenizer.json"
        return file_digest(path)
    return None


def local_contents(arguments: Json, hasher: Hasher = hash_file) -> dict[str, str]:
    """Return the hash of each local file among a job's arguments."""
    reading = SourceSettings(
        **{name: arguments[name] for name in arguments.keys() & SourceSettings.model_fields}
    )
    by_content = arguments.get("split") != "position"
    hashes = {name: hasher(name, arguments.get(name) or "", reading, by_content) for name in FILES}
    return {name: value for name, value in hashes.items() if value}


def missing_source(arguments: Json, contents: dict[str, str], sweep: Path) -> str | None:
    """Return a path among the arguments that has no hash in `contents`, since it could not be read."""
    for name in FILES:
        source = arguments.get(name)
        if source and name not in contents and _is_path(name, source, sweep):
            return source
    return None


def _is_path(name: str, source: str, sweep: Path) -> bool:
    """Tell a path from the name of a corpus, a task or something on the hub, even if its file is gone."""
    place = source.removeprefix("hf:")
    if Path(place).is_absolute() or place.endswith(".json"):
        return True
    if source.startswith("hf:"):  # A missing folder looks like a hub id, but a run has recorded its path.
        recorded = json.dumps(f"hf:{Path(place.partition(':')[0]).resolve()}").rstrip('"').encode()
        return any(recorded in config.read_bytes() for config in sweep.glob("runs/*/config.json"))
    return not (name == "tokenizer" or is_named_corpus(source) or source.startswith("task:"))
