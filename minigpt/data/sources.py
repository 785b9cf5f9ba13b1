"""What the value of --data stands for."""

import difflib
import os
import tempfile
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Protocol, cast

from minigpt.data.columns import Reading
from minigpt.data.folders import files_by_split, find_files, identity, some
from minigpt.data.gutenberg import bare_books
from minigpt.data.hub import HubSource
from minigpt.data.local import FileSource, SotuSource, sympy_files
from minigpt.data.splits import by_content, by_position, kept_apart
from minigpt.data.tasks import find_task
from minigpt.data.texts import Texts
from minigpt.settings import SourceSettings
from minigpt.support.errors import UserError, unknown, warn
from minigpt.support.files import shipped
from minigpt.support.tables import listing

SPLITS = ("train", "validation", "test")
BUILT_IN_TOKENIZERS = ("bpe", "byte", "char")


class Source(Protocol):
    def key(self) -> str:
        """Changes whenever the text does."""

    def splits(self) -> list[str]:
        """The splits that the source comes in. Just `train` if it is not divided."""

    def read(self, split: str, scratch: Path) -> Texts:
        """One of those splits. The source may keep it in the empty folder `scratch`."""


@dataclass(frozen=True)
class Selection:
    """A source, or the one split of it that a suffix such as `:validation` picks.

    The methods that give text write it to the folder `work`.
    """

    name: str
    source: Source
    split: str | None = None
    by_content: bool = False  # how it is split. A named corpus is split by position

    def key(self) -> list[str | None]:
        return [self.source.key(), self.split]

    @property
    def is_own_files(self) -> bool:
        return isinstance(self.source, FileSource) and not is_named_corpus(self.name)

    def without(self, validation: "Selection") -> "Selection":
        """Less the files that --val-data names, unless those are all that it has."""
        if not (self.is_own_files and validation.is_own_files) or validation.split:
            return self
        ours, theirs = cast(FileSource, self.source), cast(FileSource, validation.source)
        held_out = {identity(path) for files in theirs.files.values() for path in files}
        training = ours.files.get("train", [])
        kept = [path for path in training if identity(path) not in held_out]
        if len(kept) in (0, len(training)):
            return self
        warn(f"--val-data has {some(sorted(set(training) - set(kept)))}, so that is not trained on.")
        return replace(self, source=replace(ours, files=ours.files | {"train": kept}))

    def everything(self, work: Path) -> Texts:
        splits = self.source.splits()
        if self.split is None:
            parts = [self._read(split, work) for split in splits]
            pieces = (piece for part in parts for piece in part.pieces())
            return parts[0] if len(parts) == 1 else Texts.write(pieces, _new_folder(work))
        if self.split in ("train", "validation") and "train" in splits and "validation" not in splits:
            train, val = self.hold_out(self._read("train", work), work)
            return train if self.split == "train" else val
        if self.split not in splits:
            raise unknown(f"split of {self.name}", self.split, splits)
        return self._read(self.split, work)

    def train_and_validation(self, work: Path) -> tuple[Texts, Texts]:
        splits = self.source.splits()
        if self.split is not None or len(splits) == 1:
            return self.hold_out(self.everything(work), work)
        train = self._training_split(work)
        if "validation" not in splits:
            return self.hold_out(train, work)
        val = self._read("validation", work)
        return kept_apart(train, val, work) if self.by_content else (train, val)

    def train_alone(self, work: Path) -> Texts:
        """What to train on beside --val-data. A corpus keeps its other splits out: they may be that data."""
        if self.split is not None:
            return self.everything(work)
        if self.is_own_files:
            return self._training_split(work)
        return self.train_and_validation(work)[0]

    def training_bytes(self, work: Path) -> int:
        """Before any are held out."""
        if self.split is not None or len(self.source.splits()) == 1:
            return self.everything(work).size()
        return self._training_split(work).size()

    def hold_out(self, texts: Texts, work: Path) -> tuple[Texts, Texts]:
        return by_content(texts, work) if self.by_content else by_position(texts)

    def _training_split(self, work: Path) -> Texts:
        splits = self.source.splits()
        if "train" not in splits:
            raise UserError(
                f"{self.name} has no train split, only {', '.join(splits)}. Add :SPLIT to its name."
            )
        if self.is_own_files and (others := [split for split in splits if split != "train"]):
            warn(
                f"by their names, some files of {self.name} are for {listing(others)}, and not for training."
            )
        return self._read("train", work)

    def _read(self, split: str, work: Path) -> Texts:
        texts = self.source.read(split, _new_folder(work))
        if self.by_content:
            texts = bare_books(texts)
        if not texts.count():
            raise UserError(f"there is no text in {self.name}. Check --text-column and --max-data-mb.")
        return texts


Selector = Callable[[str, SourceSettings, bool], Selection]  # as `select` is


def _new_folder(work: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=work))


def is_on_the_hub(source: str) -> bool:
    if source.startswith("hf:"):
        return not Path(_parse_hub_name(source)[0]).is_dir()
    return "id" in named_corpora().get(source.partition(":")[0], {})


def is_named_corpus(source: str) -> bool:
    return source.partition(":")[0] in named_corpora()


@cache
def named_corpora() -> dict[str, dict[str, str]]:
    return tomllib.loads((shipped("data") / "corpora.toml").read_text(encoding="utf-8"))


def select(name: str, settings: SourceSettings, by_content: bool = True) -> Selection:
    _check(settings)
    how = Reading(settings.text_column, settings.encoding, settings.max_data_mb)
    if find_task(name):
        raise UserError(f"{name} is a task, and text is needed here. Give a corpus, a file or a folder.")
    corpus, colon, split = name.partition(":")
    if corpus in named_corpora():
        if colon and split not in SPLITS:
            raise unknown(f"split of {corpus}", split, SPLITS)
        entry = named_corpora()[corpus]
        if corpus == "sotu":
            return Selection(name, SotuSource(how), split or None)
        if corpus == "sympy-source":
            source = FileSource({"train": sympy_files()}, Reading(max_data_mb=how.max_data_mb))
            return Selection(name, source, split or None)
        how = replace(how, text_column=entry["column"])
        return Selection(name, HubSource(entry["id"], entry.get("config"), how), split or None)
    if name.startswith("hf:"):
        dataset, config, hub_split = _parse_hub_name(name)
        return Selection(name, HubSource(dataset, config or None, how), hub_split, by_content)
    path, own_split = _parse_path(name)
    if path and (files := find_files(path)):
        splits = files_by_split(files) if by_content else {"train": files}
        return Selection(name, FileSource(splits, how), own_split, by_content)
    close = difflib.get_close_matches(corpus, named_corpora(), n=1)
    raise UserError(
        f"no file, folder or corpus matches {name!r}.{f' Did you mean {close[0]!r}?' if close else ''} "
        f"Give a path, a glob, hf:ID for a data set on the hub, or one of: {', '.join(named_corpora())}."
    )


def absolute_source(source: str) -> str:
    """The same source or tokenizer, named so that it is found from any working folder."""
    if not source or source in BUILT_IN_TOKENIZERS or is_named_corpus(source):
        return source
    if source.startswith("hf:"):
        dataset, config, split = _parse_hub_name(source)
        if split and not config and split not in SPLITS:  # or it would be taken for the configuration
            return f"hf:{dataset}::{split}"
        return ":".join(filter(None, ["hf", dataset, config, split]))
    name, split = _parse_path(source)
    path = Path(name).expanduser()
    if not path.exists() and not any(wildcard in name for wildcard in "*?["):
        return source
    return ":".join(filter(None, [os.path.abspath(path), split]))  # noqa: PTH100 (resolve() would rename a link)


def _parse_path(source: str) -> tuple[str, str | None]:
    """PATH[:SPLIT]. A file may have such a name itself."""
    path, _, split = source.rpartition(":")
    if path and split in SPLITS and not Path(source).expanduser().exists():
        return path, split
    return source, None


def _parse_hub_name(name: str) -> tuple[str, str | None, str | None]:
    """hf:ID[:CONFIG][:SPLIT], where ID may be a folder."""
    drive, rest = os.path.splitdrive(name.removeprefix("hf:"))
    dataset, *options = rest.split(":")
    split = options.pop() if len(options) == 2 or (options and options[-1] in SPLITS) else None
    if not dataset or len(options) > 1:
        raise UserError(f"cannot make sense of {name!r}. Write hf:ID, hf:ID:CONFIG or hf:ID:CONFIG:SPLIT.")
    folder = Path(drive + dataset).expanduser()
    return str(folder.resolve()) if folder.is_dir() else dataset, options[0] if options else None, split


def _check(settings: SourceSettings) -> None:
    if settings.max_data_mb is not None and not 0 < settings.max_data_mb <= 1e12:
        raise UserError(f"--max-data-mb must be above 0 and at most 10¹², not {settings.max_data_mb}.")
    try:
        "text".encode(settings.encoding or "utf-8")
    except LookupError as error:
        raise UserError(
            f"unknown --encoding {settings.encoding!r}. Use a name such as cp1252, utf-16-le or shift_jis."
        ) from error
