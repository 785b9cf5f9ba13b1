"""The cache: names made from content, work that is done only once, and tokens that are mapped from disk.

A store is the tokens of some documents. Its fingerprint is a hash of its files, and also names its folder.
"""

import hashlib
import json
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from minigpt.support.errors import UserError, held_warnings, note, warn
from minigpt.support.files import cache_folder, read_json, write_atomically, write_json

# Raise this whenever the same input would give other tokens, so that older entries are passed over.
CACHE_VERSION = 4

Result = TypeVar("Result")
Facts = dict[str, Any]  # what a build records as JSON, such as the fingerprints of its stores


def digest(*values: object) -> str:
    """Make a short name for any values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def workspace(key: str) -> Iterator[Path]:
    """Lend a folder in the cache to one process at a time, and remove it afterwards."""
    from filelock import FileLock, Timeout

    folder = cache_folder() / "work" / key
    lock = FileLock(f"{folder}.lock")
    try:
        try:
            held = lock.acquire(timeout=2)
        except Timeout:
            note("Waiting for another run that is preparing the same data")
            held = lock.acquire()
        with held:
            folder.mkdir(exist_ok=True)  # a killed run may have left it
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Make room there, or set MINIGPT_CACHE to another folder."
        ) from error


def build_once(
    recipe: Callable[[], object],
    build: Callable[[Path, Path], Facts],
    load: Callable[[Path, Facts], Result],
) -> Result:
    """Load what a recipe gives, and build it first unless the cache has it undamaged.

    `recipe()` lists all that the result depends on. `build(folder, work)` stores the result, and returns the
    facts by which `load(folder, facts)` finds it again. `load` raises a UserError if it is damaged. Of two
    runs that start together, one builds and the other waits. Both show the warnings of the build.
    `folder` stays in the cache, and `work` is a scratch folder that is removed afterwards.
    """
    key = digest(CACHE_VERSION, recipe())
    folder = cache_folder() / "recipes" / key

    def load_cached() -> Result:
        facts = read_json(folder / "stores.json")
        result = load(folder, facts)
        for message in facts["warnings"]:
            warn(message)
        return result

    with suppress(UserError, KeyError):
        return load_cached()
    with workspace(key) as work:
        with suppress(UserError, KeyError):  # another run may have built it while this one waited
            return load_cached()
        folder.mkdir(parents=True, exist_ok=True)
        with held_warnings() as warnings:
            facts = build(folder, work)
        if digest(CACHE_VERSION, recipe()) != key:
            raise UserError("the data changed while it was being read. Try again once it is complete.")
        write_json(folder / "stores.json", facts | {"warnings": warnings})
    return load_cached()


def write_documents(pieces: Iterable[tuple[bytes, bool]], file: IO[bytes]) -> np.ndarray:
    """Write the pieces end to end, and return the byte at which each document starts, and then the size.

    A piece is some bytes, and whether they start a document.
    """
    offsets = array("q")
    size = 0
    for content, starts_document in pieces:
        if starts_document:
            offsets.append(size)
        size += file.write(content)
    offsets.append(size)
    return np.array(offsets, "<i8")


@dataclass(frozen=True, eq=False)
class TokenStore:
    """A store holds documents end to end. Each is the start token, and then the tokens of its text."""

    tokens: np.ndarray
    offsets: np.ndarray  # document i is tokens[offsets[i] : offsets[i + 1]]
    fingerprint: str

    @classmethod
    def of(cls, documents: list[list[int]]) -> "TokenStore":
        """Hold a few documents in memory."""
        return cls(np.concatenate(documents), np.cumsum([0, *map(len, documents)]), digest(documents))

    @property
    def documents(self) -> int:
        """The number of documents."""
        return len(self.offsets) - 1

    def document(self, index: int) -> np.ndarray:
        """The tokens of one document. A negative index counts from the end."""
        starts, ends = self.offsets[:-1], self.offsets[1:]
        return self.tokens[starts[index] : ends[index]]


def write_store(pieces: Iterable[tuple[bytes, bool]], dtype: np.dtype, work: Path) -> str:
    """Put a store in the cache, and return its fingerprint. The pieces' bytes are token ids of `dtype`."""
    tokens = work / f"tokens.{dtype.name}"
    with tokens.open("wb") as file:
        offsets = write_documents(pieces, file) // dtype.itemsize
    (work / "offsets").write_bytes(offsets.data)
    fingerprint = _fingerprint(tokens)
    if not find_store(fingerprint):
        # Each rename is atomic, and whoever else writes under this name writes the same bytes.
        folder = cache_folder() / "tokens" / fingerprint
        folder.mkdir(parents=True, exist_ok=True)
        for name in (tokens.name, "offsets"):
            (work / name).replace(folder / name)
    return fingerprint


def find_store(fingerprint: str, folder: Path | None = None) -> TokenStore | None:
    """Open the store with this fingerprint, if the folder, or else the cache, holds it undamaged."""
    folder = folder or cache_folder() / "tokens" / fingerprint
    with suppress(OSError, ValueError):
        [path] = folder.glob("tokens.*")
        if _fingerprint(path) == fingerprint:
            tokens = np.memmap(path, path.suffix[1:], mode="r")
            offsets = np.memmap(folder / "offsets", "<i8", mode="r")
            # These are plain arrays over the same maps, since slicing an np.memmap is several times slower.
            return TokenStore(np.asarray(tokens), np.asarray(offsets), fingerprint)
    return None


def copy_store(store: TokenStore, folder: Path) -> None:
    """Write a store into a folder of its own, from which `find_store` can open it."""
    folder.mkdir(exist_ok=True)
    for other in folder.glob("tokens.*"):
        other.unlink()
    write_atomically(folder / f"tokens.{store.tokens.dtype.name}", store.tokens.data)
    write_atomically(folder / "offsets", store.offsets.data)


def _fingerprint(tokens: Path) -> str:
    """Runs keep this hash of a store's two files, so the formula must never change."""
    return digest(tokens.suffix[1:], file_digest(tokens), file_digest(tokens.with_name("offsets")))
