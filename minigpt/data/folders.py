"""The files that a path or a glob stands for: each once, in the same order on every system."""

import glob
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from minigpt.data.formats import TABLE_READERS
from minigpt.data.textfile import format_suffix
from minigpt.support.errors import UserError, note, warn
from minigpt.support.files import cache_folder
from minigpt.support.lock import MARKS, own_names

TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".tex", ".raw", ".tokens")
CODE_SUFFIXES = (
    ".py .pyi .pyx .c .h .cc .cpp .cxx .hpp .cu .cs .rs .go .zig .java .kt .scala .swift .dart .js .mjs .jsx "
    ".ts .tsx .rb .php .pl .lua .r .jl .m .f90 .hs .ml .ex .erl .clj .lisp .el .scm .lean .v .sh .ps1 .sql"
)
# What data sets keep beside their data.
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")
NEARLY_ALL = 10  # times as much as the rest
SPLIT_WORDS = {  # those that `datasets` knows
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def find_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        return _data_files_in(path)
    if path.exists() and not path.is_file():
        raise UserError(f"{source} is a pipe or a device, which cannot be read twice. Save it to a file.")
    return [path] if path.exists() else _each_once(_not_ours(_matching_files(path)))


def visible_files(folder: Path) -> list[Path]:
    return _matching_files(Path(glob.escape(str(folder)), "**", "*"))


def files_by_split(files: list[Path]) -> dict[str, list[Path]]:
    """The splits that a folder's names show, as in train.txt, wiki.valid.raw or test/0.parquet."""
    unpacked = set(files)  # `zstd -d` and `gunzip -k` leave the packed file beside the plain one
    files = [p for p in files if format_suffix(p) == p.suffix.lower() or p.with_suffix("") not in unpacked]
    if len(files) == 1:
        return {"train": files}
    top = Path(os.path.commonpath([path.absolute() for path in files]))
    places = [path.absolute().relative_to(top) for path in files]
    if (top / "dataset_dict.json").is_file():  # save_to_disk makes a folder for each split, of any name
        splits = [SPLIT_WORDS.get(place.parts[0], place.parts[0]) for place in places]
    else:
        splits = _splits_named_in(places)
    found: dict[str, list[Path]] = {}
    for path, split in zip(files, splits, strict=True):
        found.setdefault(split, []).append(path)
    return found if len(found) > 1 else {"train": files}


def _splits_named_in(places: list[Path]) -> list[str]:
    """Among other stories, the-acid-test.txt is no split. Nor is test.py in code, or dev/ in a manual."""

    def words(name: object) -> list[str]:
        return re.findall(r"[^\W\d_]+", str(name).lower())

    def other_words(place: Path) -> tuple[str, ...]:
        return tuple(word for word in words(place) if word not in SPLIT_WORDS)

    data = [place for place in places if format_suffix(place) not in CODE_SUFFIXES.split()]
    named = {place: SPLIT_WORDS[word] for place in data for word in words(place)[::-1] if word in SPLIT_WORDS}
    training = {other_words(place) for place in data if named.get(place, "train") == "train"}
    is_layout = "train" in named.values() and len(named) >= len(data) / 2

    def is_meant(place: Path) -> bool:
        is_plain = words(place.parts[0].partition(".")[0]) in (["test"], ["val"], ["valid"], ["validation"])
        has_twin = other_words(place) in training and (
            len(other_words(place)) > 1 or "train" in named.values()
        )
        return is_layout or is_plain or has_twin

    return [named[place] if place in named and is_meant(place) else "train" for place in places]


def identity(path: Path) -> object:
    """The same under each of its names."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")


def _data_files_in(folder: Path) -> list[Path]:
    found = [path for path in _not_ours(visible_files(folder)) if path.suffix != ".pyc"]
    about = {path for path in found if path.stem.lower() in NOT_DATA or path.name == "state.json"}

    def ending_in(*suffixes: str) -> list[Path]:
        return [path for path in found if format_suffix(path) in suffixes and path not in about]

    text, code = ending_in(*TEXT_SUFFIXES, *TABLE_READERS), ending_in(*CODE_SUFFIXES.split())
    # As is prepare.py beside input.txt.
    is_stray = len(code) <= len(text) and NEARLY_ALL * _size(code) < _size(text)
    taken = {*text, *([] if is_stray else code)}
    files = _each_once([path for path in found if path in taken])
    left_out = [path for path in found if path not in taken]
    others = [path for path in left_out if path not in about and not _is_media(path)]
    commonest = Counter(path.suffix for path in others).most_common(1) or [(".txt", 0)]
    remedy = f"To choose the files yourself, give a glob such as '{folder / '**' / '*'}{commonest[0][0]}'."
    if not files:
        raise UserError(f"the folder {folder} holds no text files or tables. {remedy}")
    if len(others) > NEARLY_ALL * len(files):
        raise UserError(f"{folder} would give only {some(files)}, and leave out {some(others)}. {remedy}")
    kinds = Counter(format_suffix(path) or "with no suffix" for path in files).most_common()
    note(f"Files in {folder}: {', '.join(f'{count:,} {kind}' for kind, count in kinds)}")
    if worth_saying := [path for path in left_out if path not in about or path.suffix != ".json"]:
        warn(f"leaving out {some(worth_saying)}. {remedy}")
    return files


def _size(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _is_media(path: Path) -> bool:
    return (mimetypes.guess_type(path.name)[0] or "").startswith(("image", "audio", "video", "font"))


def _matching_files(pattern: Path) -> list[Path]:
    return sorted({path for path in _matches(pattern) if path.is_file()}, key=lambda path: path.parts)


def _glob(pattern: Path) -> Iterable[Path]:
    return map(Path, glob.glob(str(pattern)))  # noqa: PTH207 (Path.glob takes hidden files)


def _matches(pattern: Path) -> Iterator[Path]:
    """As glob does, except that `**` enters each folder once, however links lead back to it."""
    if "**" not in pattern.parts:
        yield from _glob(pattern)
        return
    at = pattern.parts.index("**")
    for top in _glob(Path(*pattern.parts[:at])):
        seen, waiting = set(map(identity, top.resolve().parents)), [top]
        for start in waiting:  # links wait their turn, so that a folder goes by its own name if it can
            for folder, inside, _ in os.walk(start, onerror=_refuse_folder) if start.is_dir() else ():
                if (this := identity(Path(folder))) in seen:
                    inside.clear()
                    continue
                seen.add(this)
                inside[:] = sorted(name for name in inside if not name.startswith("."))
                waiting += [link for name in inside if (link := Path(folder, name)).is_symlink()]
                yield from _matches(Path(glob.escape(folder), *pattern.parts[at + 1 :] or "*"))


def _refuse_folder(error: OSError) -> None:
    raise UserError(
        f"cannot read the folder {error.filename}: {error.strerror}. "
        "Change its permissions, or give a glob that leaves it out."
    ) from error


def _each_once(files: list[Path]) -> list[Path]:
    first: dict[object, Path] = {}
    for path in sorted(files, key=Path.is_symlink):  # under its own name, if that is among them
        first.setdefault(identity(path), path)
    return sorted(first.values(), key=lambda path: path.parts)


def _not_ours(files: list[Path]) -> list[Path]:
    """What minigpt writes is never data."""
    caches = [
        cache_folder().absolute() / name for name in ("tokens", "recipes", "downloads", "work", "kernels")
    ]
    written = cache(lambda folder: {name for kind in MARKS for name in own_names(folder, kind)})

    def is_ours(path: Path) -> bool:
        named = any(path.relative_to(above).as_posix() in written(above) for above in path.parents[:2])
        return named or path in caches or (path != path.parent and within(path.parent))

    within = cache(is_ours)
    return [path for path in files if not is_ours(path.absolute())]
