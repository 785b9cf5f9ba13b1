"""The files that a path or a glob stands for, each once and in a fixed order, and their splits."""

import glob
import mimetypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from minigpt.data.cache import digest, file_digest
from minigpt.data.formats import TABLE_READERS
from minigpt.data.textfile import DECOMPRESSORS, format_suffix, reading
from minigpt.support.errors import UserError, note, warn
from minigpt.support.files import cache_folder
from minigpt.support.lock import MARKS, own_names

TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".tex", ".raw", ".tokens", *TABLE_READERS)
CODE_SUFFIXES = (  # noqa: SIM905 (a list would take a line for each)
    ".py .pyi .pyx .c .h .cc .cpp .cxx .hpp .cu .cs .rs .go .zig .java .kt .scala .swift .dart .js .mjs .jsx "
    ".ts .tsx .rb .php .pl .lua .r .jl .m .f90 .hs .ml .ex .erl .clj .lisp .el .scm .lean .v .sh .ps1 .sql"
).split()
METADATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")
CACHE_FOLDERS = ("tokens", "recipes", "downloads", "work", "kernels")
NEARLY_ALL = 10  # some files are nearly all of a folder if they are over this many times the rest
SPLIT_WORDS = {  # the words for a split that the `datasets` library knows, and the split of each
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def find_files(source: str) -> list[Path]:
    """List the files that a file's name, a folder or a glob stands for."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _data_files_in(path)
    if path.exists():
        raise UserError(f"{source} is a pipe or a device, which cannot be read twice. Save it to a file.")
    return _each_once(_not_ours(_matching_files(path)))


def visible_files(folder: Path) -> list[Path]:
    """List all files at any depth, except the hidden ones."""
    return _matching_files(Path(glob.escape(str(folder)), "**"))


def is_metadata(path: Path) -> bool:
    """Say whether this is a file that data sets keep beside their data, such as a README."""
    return path.stem.lower() in METADATA or path.name == "state.json"


def inode(path: Path) -> object:
    """Identify a file or a folder by a value that is the same under each of its names and links."""
    status = path.stat()
    if status.st_ino:
        return status.st_dev, status.st_ino
    return path.resolve()


def content_key(files: list[Path]) -> str:
    """Hash every byte of these files, since a size and a date can stay the same when a file changes."""
    digests = []
    for path in files:
        with reading(path):
            digests.append(file_digest(path))
    return digest(digests)


def name_some(paths: list[Path]) -> str:
    """Name the first few paths for a message."""
    names = ", ".join(map(str, paths[:3]))
    if len(paths) > 3:
        return f"{names} and {len(paths) - 3} more"
    return names


def _data_files_in(folder: Path) -> list[Path]:
    """Choose a folder's texts, tables and source code by their endings, and say what was chosen."""
    files = [path for path in _not_ours(visible_files(folder)) if path.suffix != ".pyc"]
    candidates = [path for path in files if not is_metadata(path)]
    text = {path for path in candidates if format_suffix(path) in TEXT_SUFFIXES}
    code = {path for path in candidates if format_suffix(path) in CODE_SUFFIXES}
    if len(code) <= len(text) and NEARLY_ALL * _size(code) < _size(text):  # as prepare.py beside input.txt
        code.clear()
    chosen = _each_once(sorted(text | code))
    left_out = sorted(set(files) - text - code)
    unknown = [path for path in left_out if not is_metadata(path) and not _is_media(path)]

    [(commonest, _)] = Counter(path.suffix for path in unknown).most_common(1) or [(".txt", 0)]
    remedy = f"To choose the files yourself, give a glob such as '{folder / '**' / '*'}{commonest}'."
    if not chosen:
        raise UserError(f"the folder {folder} holds no text files or tables. {remedy}")
    if len(unknown) > NEARLY_ALL * len(chosen):
        raise UserError(
            f"{folder} would give only {name_some(chosen)}, and leave out {name_some(unknown)}. {remedy}"
        )
    kinds = Counter(format_suffix(path) or "with no suffix" for path in chosen).most_common()
    note(f"Files in {folder}: {', '.join(f'{count:,} {kind}' for kind, count in kinds)}")
    if worth_saying := [path for path in left_out if not is_metadata(path) or path.suffix != ".json"]:
        warn(f"leaving out {name_some(worth_saying)}. {remedy}")
    return chosen


def _size(files: set[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _is_media(path: Path) -> bool:
    kind, _ = mimetypes.guess_type(path.name)
    return str(kind).startswith(("image", "audio", "video", "font"))


def _matching_files(pattern: Path) -> list[Path]:
    return sorted(filter(Path.is_file, set(_glob(pattern))), key=lambda path: path.parts)


def _glob(pattern: Path) -> Iterator[Path]:
    """Match as a shell does, except that `**` enters each folder once, however links lead back to it."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))  # noqa: PTH207 (Path.glob takes hidden files)
        return
    at = pattern.parts.index("**")
    below = pattern.parts[at + 1 :] or ("*",)
    for top in _glob(Path(*pattern.parts[:at])):
        for folder in _folders_under(top):
            yield from _glob(Path(glob.escape(folder), *below))


def _folders_under(top: Path) -> Iterator[str]:
    """Give `top` and each visible folder under it, once.

    Links wait until the real folders are done, so that a folder goes by its own name if it can.
    """
    seen = set(map(inode, top.resolve().parents))
    waiting = [top]  # links are added to it while it is being walked
    for start in filter(Path.is_dir, waiting):
        for folder, inside, _ in os.walk(start, onerror=_refuse_folder):
            if inode(Path(folder)) in seen:
                inside.clear()
                continue
            seen.add(inode(Path(folder)))
            inside[:] = sorted(name for name in inside if not name.startswith("."))
            waiting += filter(Path.is_symlink, (Path(folder, name) for name in inside))
            yield folder


def _refuse_folder(error: OSError) -> None:
    raise UserError(
        f"cannot read the folder {error.filename}: {error.strerror}. "
        "Change its permissions, or give a glob that leaves it out."
    ) from error


def _each_once(files: list[Path]) -> list[Path]:
    """Keep one name of each file: its own, and not a link's, if that is among them."""
    names: dict[object, Path] = {}
    for path in sorted(files, key=Path.is_symlink):
        names.setdefault(inode(path), path)
    return sorted(names.values(), key=lambda path: path.parts)


def _not_ours(files: list[Path]) -> list[Path]:
    """Leave out what minigpt itself wrote: its cache, and the files of runs, reports and the like."""
    ours = {cache_folder().absolute() / name for name in CACHE_FOLDERS}
    for folder in {folder for path in files for folder in path.absolute().parents}:
        ours.update(folder / name for kind in MARKS for name in own_names(folder, kind))
    return [path for path in files if ours.isdisjoint([path.absolute(), *path.absolute().parents])]


def files_by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Group files by the splits that their names show, as in train.txt, wiki.valid.raw or test/0.parquet."""
    # `zstd -d` and `gunzip -k` leave the packed file beside the plain one. Only the plain one is kept.
    names = set(files)
    files = [p for p in files if p.suffix.lower() not in DECOMPRESSORS or p.with_suffix("") not in names]
    if len(files) == 1:
        return {"train": files}
    top = Path(os.path.commonpath([path.absolute() for path in files]))
    places = [path.absolute().relative_to(top) for path in files]
    if (top / "dataset_dict.json").is_file():  # save_to_disk makes a folder for each split, of any name
        splits = {place: SPLIT_WORDS.get(place.parts[0], place.parts[0]) for place in places}
    else:
        splits = _splits_in_names(places)
    groups = defaultdict(list)
    for path, place in zip(files, places, strict=True):
        groups[splits.get(place, "train")].append(path)
    if len(groups) == 1:
        return {"train": files}
    return dict(groups)


def _splits_in_names(places: list[Path]) -> dict[Path, str]:
    """Find the split of each file whose name has a word for one, and means it.

    Among other stories, the-acid-test.txt is no split. Nor is test.py in code, or dev/ in a manual.
    """
    data = [place for place in places if format_suffix(place) not in CODE_SUFFIXES]
    splits: dict[Path, str] = {}
    other_words = {}  # the words of each path, without those for a split
    for place in data:
        words = _words(str(place))
        other_words[place] = tuple(word for word in words if word not in SPLIT_WORDS)
        for word in words:
            if word in SPLIT_WORDS:
                splits.setdefault(place, SPLIT_WORDS[word])
    has_train = "train" in splits.values()
    if has_train and len(splits) >= len(data) / 2:
        return splits
    training_names = {other_words[place] for place in data if splits.get(place, "train") == "train"}

    def is_meant(place: Path) -> bool:
        """Either the word is the whole name, as in test.txt, or there is a twin: a_test.txt beside a.txt."""
        name = " ".join(_words(place.parts[0].partition(".")[0]))
        has_twin = other_words[place] in training_names and (has_train or len(other_words[place]) > 1)
        return has_twin or name in ("test", "val", "valid", "validation")

    return {place: split for place, split in splits.items() if is_meant(place)}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())
