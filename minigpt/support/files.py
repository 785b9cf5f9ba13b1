"""Where files live, and how to write them so that a crash or a full disk never leaves half of one."""

import json
import math
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from minigpt.support.errors import Damaged

PathLike = str | os.PathLike[str]
Content = bytes | memoryview | str
PARTIAL = ".*.[0-9]*.partial"  # a glob for the temporary files that a killed write leaves behind


def shipped(folder: str) -> Path:
    """Our folder `configs` or `data`. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    if (package / "_shipped").is_dir():
        return package / "_shipped" / folder
    return package.parent / folder


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("MINIGPT_CACHE") or user_cache_path("minigpt")).expanduser()


def write_atomically(path: Path, content: Content) -> None:
    """Readers see the old file or the whole new one, whenever the process or the machine stops."""
    write_together(path.parent, {path.name: content})


def write_together(folder: Path, files: Mapping[str, Content], replacing: Iterable[str] = ()) -> None:
    """Write several files, so that none in the folder changes until all the new ones are on the disk.

    The files named in `replacing` are then deleted, unless they were just written.
    """
    partials = {}
    try:
        for name, content in files.items():
            path = folder / name
            partials[path] = path.with_name(f".{path.name}.{os.getpid()}.partial")
            if isinstance(content, str):
                content = content.encode(errors="backslashreplace")
            with partials[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:  # the error of a full disk names no file, so the path is added
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
    for name in set(replacing) - files.keys():
        (folder / name).unlink(missing_ok=True)


def as_json(value: Any) -> str:
    return json.dumps(finite(value), indent=2) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, as_json(value))


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", error)
        raise Damaged(f"{path} is missing or damaged ({reason})") from error
    if not isinstance(record, dict):
        raise Damaged(f"{path} is missing or damaged (it is not a JSON object)")
    return record


def as_argument(path: PathLike) -> str:
    """A path for a command that the user can paste: quoted, and never taken for a flag."""
    text = os.fspath(path)
    if text.startswith("-"):
        text = f".{os.sep}{text}"
    return shlex.quote(text)


def finite(value: Any) -> Any:
    """The value with None in place of each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
