"""The cache: keys made from content, a safe place to build in, and memory-mapped tokens."""

import hashlib
import json
import os
import shutil
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from minigpt.support.errors import UserError, note
from minigpt.support.files import cache_folder, write_atomically

# Raise this whenever the same input would give other tokens, so that older entries are passed over.
CACHE_VERSION = 3
OFFSET = struct.Struct("<q")


def digest(*values: object) -> str:
    """A short name for any values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(*files: IO[bytes]) -> None:
    """Put files on the disk before they get their final names, or a power cut could leave them hollow."""
    for file in files:
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def workspace(key: str) -> Iterator[Path]:
    """An empty folder in the cache, held by one process at a time and removed afterwards."""
    from filelock import FileLock, Timeout

    folder = cache_folder() / "work" / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=2)
        except Timeout:
            note("Waiting for another run that is preparing the same data")
            lock.acquire()
        try:
            shutil.rmtree(folder, ignore_errors=True)  # what a killed run left behind
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise UserError(
            f"cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Make room there, or set MINIGPT_CACHE to another folder."
        ) from error


@dataclass(frozen=True, eq=False)
class TokenStore:
    """Documents end to end. Each is the start token, then its text."""

    tokens: np.ndarray
    offsets: np.ndarray
    """Document i is tokens[offsets[i] : offsets[i + 1]]."""
    fingerprint: str

    @property
    def documents(self) -> int:
        return len(self.offsets) - 1

    def document(self, index: int) -> np.ndarray:
        index = range(self.documents)[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


def find_store(fingerprint: str, folder: Path | None = None) -> TokenStore | None:
    """The store with this fingerprint, if the folder holds it undamaged. By default, that is the cache."""
    folder = folder or _folder(fingerprint)
    with suppress(OSError, ValueError):
        [tokens_file] = folder.glob("tokens.*")
        if _fingerprint(tokens_file, folder / "offsets") == fingerprint:
            return _mapped(tokens_file, fingerprint)
    return None


def copy_store(store: TokenStore, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for other in folder.glob("tokens.*"):
        other.unlink()
    write_atomically(folder / f"tokens.{store.tokens.dtype.name}", store.tokens.data)
    write_atomically(folder / "offsets", store.offsets.data)


def write_store(pieces: Iterable[tuple[bytes, bool]], typecode: str, scratch: Path) -> TokenStore:
    """Store (packed ids, whether they start a document). `scratch` is a folder in the cache's workspace."""
    dtype = np.dtype(typecode)
    tokens_file, offsets_file = scratch / f"tokens.{dtype.name}", scratch / "offsets"
    with tokens_file.open("wb") as tokens, offsets_file.open("wb") as offsets:
        count = 0
        for ids, starts_document in pieces:
            if starts_document:
                offsets.write(OFFSET.pack(count))
            count += tokens.write(ids) // dtype.itemsize
        offsets.write(OFFSET.pack(count))
        sync(tokens, offsets)
    fingerprint = _fingerprint(tokens_file, offsets_file)
    if store := find_store(fingerprint):
        return store
    # Each rename is atomic, and whoever else writes under this name writes the same bytes.
    _folder(fingerprint).mkdir(parents=True, exist_ok=True)
    for file in (tokens_file, offsets_file):
        file.replace(_folder(fingerprint) / file.name)
    return _mapped(_folder(fingerprint) / tokens_file.name, fingerprint)


def _fingerprint(tokens_file: Path, offsets_file: Path) -> str:
    return digest(tokens_file.suffix[1:], file_digest(tokens_file), file_digest(offsets_file))


def _mapped(tokens_file: Path, fingerprint: str) -> TokenStore:
    tokens = np.memmap(tokens_file, dtype=tokens_file.suffix[1:], mode="r")
    offsets = np.memmap(tokens_file.with_name("offsets"), dtype=OFFSET.format, mode="r")
    # Plain arrays over the same maps: slicing an np.memmap is several times slower.
    return TokenStore(np.asarray(tokens), np.asarray(offsets), fingerprint)


def _folder(fingerprint: str) -> Path:
    return cache_folder() / "tokens" / fingerprint
