"""Data sets on the Hugging Face hub, or in a folder laid out like one, streamed through `datasets`."""

import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from minigpt.data.cache import digest, workspace
from minigpt.data.columns import Reading, as_documents, record_texts
from minigpt.data.folders import visible_files
from minigpt.data.local import content_key
from minigpt.data.texts import Piece, Texts, limited
from minigpt.support.errors import Damaged, UserError, note, warn
from minigpt.support.files import cache_folder, read_json, write_json

DEFAULT_MEGABYTES = 1000.0
PART_CHARACTERS, PART_SECONDS = 4_000_000, 10
SPLIT_NAMES = {"valid": "validation", "val": "validation", "dev": "validation"}
WIKITEXT_TITLE = re.compile(r" ?= [^=].* =\s*")  # a section has two or more equals signs


@dataclass(frozen=True)
class HubSource:
    dataset: str
    config: str | None
    how: Reading

    @property
    def megabytes(self) -> float:
        return float(self.how.max_data_mb or DEFAULT_MEGABYTES)

    def key(self) -> str:
        folder = Path(self.dataset)
        content = content_key(visible_files(folder)) if folder.is_dir() else None
        return digest(self.dataset, self.config, self.how.text_column, self.megabytes, content)

    def splits(self) -> list[str]:
        with suppress(Damaged, KeyError):
            return read_json(self._downloads / "splits.json")["splits"]
        with self._explaining_failure():
            splits = list(self._streams())
        self._downloads.mkdir(parents=True, exist_ok=True)
        write_json(self._downloads / "splits.json", {"splits": splits})
        return splits

    def read(self, split: str, scratch: Path) -> Texts:
        """The text is kept in the cache, so that another tokenizer needs no second download."""
        kept, parts = self._downloads / split, self._downloads / f"{split}.parts"
        with workspace(digest(kept.parent.name, split)) as work:
            if not _is_whole(kept):
                note(f"Reading the {split} split of {self.dataset}")
                parts.mkdir(parents=True, exist_ok=True)
                Texts.write(limited(self._pieces(split, parts), self.megabytes), work / split)
                (work / split / "hash").write_text(_hash(work / split))
                shutil.rmtree(kept, ignore_errors=True)
                (work / split).rename(kept)
            shutil.rmtree(parts, ignore_errors=True)
        texts = Texts.open(kept)
        if texts.size() > self.megabytes * 1e6 - 4:  # within one character of the limit
            warn(
                f"using the first {self.megabytes:g} MB of {self.dataset} ({split}). --max-data-mb sets this."
            )
        return texts

    @cached_property
    def _downloads(self) -> Path:
        return cache_folder() / "downloads" / self.key()

    def _pieces(self, split: str, parts: Path) -> Iterator[Piece]:
        with self._explaining_failure():
            texts = self._texts(split, parts)
            if (self.config or "").startswith("wikitext-"):
                yield from wikitext_articles(text for _, text in texts)
            else:
                yield from as_documents(texts)

    def _texts(self, split: str, parts: Path) -> Iterator[tuple[str, Any]]:
        """Saved in parts, each with the stream's place, so that a download that is cut off resumes."""
        stream, done = self._streams()[split], 0
        stream = stream.decode(False) if stream.features else stream  # sound and images stay as they are
        with suppress(Damaged, KeyError):
            while True:
                part = read_json(parts / f"{done}.json")
                stream.load_state_dict(part["place"])
                yield from (("", text) for text in part["texts"])
                done += len(part["texts"])
        rows = ((f"{self.dataset}, {split} row {i}", row) for i, row in enumerate(stream, done + 1))
        unsaved, size, since = [], 0, time.monotonic()
        for where, text in record_texts(rows, self.how):
            yield where, text
            unsaved.append(text)
            size += len(text or "")
            if size > PART_CHARACTERS or time.monotonic() > since + PART_SECONDS:
                write_json(parts / f"{done}.json", {"texts": unsaved, "place": stream.state_dict()})
                unsaved, size, since, done = [], 0, time.monotonic(), done + len(unsaved)

    def _streams(self) -> dict[str, Any]:
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even a local folder is reported to the hub
        streams = datasets.load_dataset(self.dataset, self.config, streaming=True)
        names = {name: SPLIT_NAMES.get(name, name) for name in streams}
        return {name if usual in streams else usual: streams[name] for name, usual in names.items()}

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # `datasets` passes on the errors of a dozen libraries
            reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
            remedy = (
                "Check its files, or name the folder without hf: to have minigpt read them."
                if Path(self.dataset).is_dir()
                else "Check the name (hf:ID or hf:ID:CONFIG), the network and HF_HUB_OFFLINE. "
                "The default corpus, --data sotu, needs no network."
            )
            raise UserError(f"cannot read the data set {self.dataset}: {reason}. {remedy}") from error


def _hash(folder: Path) -> str:
    return content_key([folder / "text", folder / "offsets"])


def _is_whole(folder: Path) -> bool:
    with suppress(UserError, OSError):
        return (folder / "hash").read_bytes() == _hash(folder).encode()
    return False


def wikitext_articles(rows: Iterable[str]) -> Iterator[Piece]:
    """WikiText has one row a line. An article starts at a title between two blank lines."""
    # The hub stores the blank lines of the original files, " \n", as empty rows.
    lines = (row.removesuffix("\n") + "\n" if row and row.strip() else " \n" for row in rows)
    previous, started = " \n", False
    for line, following in pairwise(chain(lines, [" \n"])):
        # The blank lines tell a title from a table's legend, such as " = Won ; L = ".
        is_title = previous.isspace() and following.isspace() and bool(WIKITEXT_TITLE.fullmatch(line))
        if started or not line.isspace():
            yield Piece(line, starts_document=is_title or not started)
            started = True
        previous = line
