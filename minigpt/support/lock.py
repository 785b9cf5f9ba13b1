"""Who may write where. A command replaces only what the same command wrote, and one process at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from minigpt.support.errors import UserError

Kind = Literal["run", "evaluation", "probe", "sweep", "report", "export", "inspection"]
FORMAT_VERSION = 2  # runs/migrations.py opens the earlier ones
LOCK = ".lock"
# The files that show a folder to be of a kind, each with keys that no other JSON file has together.
MARKS: dict[Kind, dict[str, set[str]]] = {
    "run": {"config.json": {"format_version", "settings", "hashes"}},
    "evaluation": {"results.json": {"format_version", "run_id", "protocol"}},
    "probe": {"results.json": {"format_version", "run_id", "probes"}},
    "sweep": {"sweep.json": {"format_version", "runs", "failures"}},
    "report": {
        "results.json": {"format_version", "runs", "sweeps"},
        "claims.json": {"id", "rule", "verdict", "parts"},
    },
    "export": {"config.json": {"model_type", "architectures"}},
    "inspection": {},  # its one page says itself what wrote it
}
# What each kind writes in its folder, beside the plots that a probe's results or a report name.
WRITES: dict[Kind, str] = {
    "run": "config.json tokenizer.json summary.json metrics.jsonl model.safetensors loss.png "
    "receipt.json validation trained-on checkpoints evaluations probes wandb",
    "evaluation": "results.json results.csv perplexity.png accuracy.png loss-by-position.png factor-grid.png",
    "probe": "results.json",
    "sweep": "sweep.json defaults.json logs slurm",
    "report": "results.json claims.json results.csv table.tex report.md report.html",
    "export": "config.json generation_config.json tokenizer.json tokenizer_config.json "
    "special_tokens_map.json model.safetensors",
}


def require_known_version(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version}, and this minigpt reads up to {FORMAT_VERSION}. "
            "Upgrade minigpt, or move it away."
        )


def own_names(folder: Path, kind: Kind) -> set[str]:
    """What a command of this kind wrote here. Nothing, unless the folder holds its mark."""
    for name, keys in MARKS[kind].items():
        found = {}
        with suppress(OSError, ValueError, LookupError, RecursionError):
            found = json.loads((folder / name).read_bytes())
            found = found[0] if isinstance(found, list) else found
        if isinstance(found, dict) and keys <= found.keys():
            require_known_version(found, folder / name)
            plots = [f"{probe}.png" for probe in found["probes"]] if kind == "probe" else []
            if kind == "report" and (page := folder / "report.md").is_file():
                plots = re.findall(r"\]\((figures/[\w-]+\.svg)\)", page.read_text("utf-8", "replace"))
            return {*WRITES[kind].split(), *plots}
    return set()


def holds(folder: Path, kind: Kind) -> bool:
    return bool(own_names(folder, kind))


def require_free(folder: Path, kind: Kind, names: Iterable[str] | None = None) -> None:
    """Refuse to write these names over files of another's. Without `names`, the folder must be empty."""
    places = [folder, *{(folder / name).parent for name in names or ()}, *folder.parents]
    if file := next((path for path in places if path.is_file()), None):
        raise UserError(f"{file} is a file. Give --out a folder.")
    if names is None:
        taken = sorted(path.name for path in folder.glob("[!.]*"))
        if taken and (
            taken != ["tokenizer.json"] or not (folder / LOCK).exists()
        ):  # a run killed as it began
            raise UserError(f"{folder} is not empty (it holds {taken[0]}). Give --out a new folder.")
    elif taken := [name for name in sorted(set(names) - own_names(folder, kind)) if (folder / name).exists()]:
        raise UserError(
            f"{folder} holds files that are not known to be from an earlier {kind}, and would be replaced: "
            f"{', '.join(taken)}. Move them away, or choose another --out."
        )


@contextmanager
def sole_writer(folder: Path, kind: Kind) -> Iterator[None]:
    """The system drops this lock when its process dies, so a killed command never blocks its resumption."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        busy = "process is training" if kind == "run" else f"{kind} is running"
        raise UserError(f"another {busy} in {folder}. Wait for it, or choose another --out.") from None
    with held:
        yield
