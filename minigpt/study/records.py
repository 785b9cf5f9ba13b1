"""All that a report needs, gathered from run and sweep folders into one small document: results.json."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from minigpt.data.corpus import HELD_OUT_PART
from minigpt.runs.folder import Run, home_of, read_metrics
from minigpt.runs.migrations import current_measurement, current_report, keep_autos_apart
from minigpt.runs.records import RESULTS, Report, SweepIndex, read_record, read_results
from minigpt.settings import EXECUTION
from minigpt.support.errors import UserError, warn
from minigpt.support.lock import FORMAT_VERSION, holds

AGAIN = "Delete its folder, and run its command or its sweep again."
# Left out of a measurement: paths of this machine, and detail that only its own plots use.
UNUSED = {"model", "run_id", "note", "notes", "meaning", "by_distance", "by_position", "ppl_inside"}
SUMMARY = ("val_loss", "val_bpb", "val_accuracy", "parameters", "train_tokens", "device", "precision")

Record = dict[str, Any]


def gather(folders: Sequence[Path]) -> Record:
    parts = [part for folder in folders for part in _parts(folder)]
    runs: dict[str, Record] = {}
    for run in (_plain(run) for part in parts for run in part["runs"]):
        merged = runs.setdefault(run["id"], run)  # a run, its copy and an earlier report may each have some
        merged["curve"] = merged["curve"] or run["curve"]
        merged["measurements"] = _distinct([*merged["measurements"], *run["measurements"]])
    models: dict[str, Record] = {}
    for model in (_plain(model) for part in parts for model in part.get("models", [])):
        merged = models.setdefault(model["name"], model)
        merged["measurements"] = _distinct([*merged["measurements"], *model["measurements"]])
    if not runs and not models:
        raise UserError(f"there is no finished run in {', '.join(map(str, folders))}. Finish one first.")
    keep_autos_apart([found for one in [*runs.values(), *models.values()] for found in one["measurements"]])
    sweeps, missing = (
        _distinct([x for part in parts for x in part.get(key, [])]) for key in ("sweeps", "missing")
    )
    return {
        "format_version": FORMAT_VERSION,
        "sweeps": sweeps,
        "missing": missing,
        **next(({"baseline": part["baseline"]} for part in parts if "baseline" in part), {}),
        **({"models": list(models.values())} if models else {}),
        "runs": list(runs.values()),
    }


def _distinct(items: list[Any]) -> list[Any]:
    return list({json.dumps(item, sort_keys=True): item for item in items}.values())


def as_json(record: Record) -> str:
    """One run a line."""
    head = json.dumps({key: value for key, value in record.items() if key != "runs"}, ensure_ascii=False)
    runs = ",\n".join(json.dumps(run, ensure_ascii=False, separators=(",", ":")) for run in record["runs"])
    return f'{head[:-1]}, "runs": [\n{runs}\n]}}\n'


def _parts(folder: Path) -> list[Record]:
    folder = home_of(str(folder), None) if str(folder).startswith("hf:") and not folder.exists() else folder
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folders of runs, sweeps or reports.")
    if Run.exists(folder):
        return [_run(folder, [(path, None) for path in _kept(folder)])]
    if (folder / "sweep.json").is_file():
        return _sweep(folder)
    if holds(folder, "report"):
        remedy = "Run report again on the runs that it came from."
        return [current_report(read_record(folder / RESULTS, Report, remedy)).as_stored()]
    if kept := [folder / RESULTS] if holds(folder, "evaluation") or holds(folder, "probe") else _kept(folder):
        return [part for path in kept for part in _measured(path)]
    inside = [
        c for c in sorted(folder.iterdir()) if Run.exists(c) or (c / "sweep.json").is_file() or _kept(c)
    ]
    if not inside:
        raise UserError(
            f"{folder} holds no run, sweep or report. Give a folder made by train, evaluate, sweep or report."
        )
    return [part for child in inside for part in _parts(child)]


def _kept(home: Path) -> list[Path]:
    return [path for kind in ("evaluations", "probes") for path in sorted(home.glob(f"{kind}/*/{RESULTS}"))]


def _measured(path: Path) -> Iterator[Record]:
    """Results count as their run's if that can be found, and otherwise stand by themselves."""
    whole = read_results(path, AGAIN)
    for found in whole.get("models", [whole]):
        homes = (home for home in (*path.resolve().parents[2:3], Path(found["model"])) if Run.exists(home))
        if home := next((h for h in homes if Run.open(h).record.id == found["run_id"]), None):
            yield _run(home, [(path, found)])
        else:
            measurements = [_shareable(current_measurement(found))]
            yield {
                "runs": [],
                "models": [{"name": _without_folder(found["model"]), "measurements": measurements}],
            }


def _shareable(found: Record) -> Record:
    kept = {key: value for key, value in found.items() if key != "folder"}
    return kept | {key: _without_folder(found.get(key)) for key in ("data", "pairs")}


def _sweep(folder: Path) -> list[Record]:
    index = read_record(
        folder / "sweep.json", SweepIndex, "Move it away, and run the sweep again."
    ).as_stored()
    about = {key: index[key] for key in ("title", "command")}
    about |= {"baseline": named_settings(index["baseline"])} if index.get("baseline") else {}
    measured = [folder / path for model in index.get("models", []) for path in model["results"]]
    missing = [f"{failure['job']}: {failure['cause']}" for failure in index["failures"]]
    failed = {failure["job"] for failure in index["failures"]}
    listed = [run for run in index["runs"] if Path(run["folder"]).name not in failed]
    places = [(folder / run["folder"], [(folder / path, None) for path in run["results"]]) for run in listed]
    parts = [*(_run(*place) for place in places), *(part for path in measured for part in _measured(path))]
    return [{"sweeps": [about], "missing": missing, "runs": []}, *parts]


def named_settings(settings: Record) -> Record:
    return {name: _without_folder(value) for name, value in settings.items() if name not in EXECUTION}


def _run(folder: Path, results: Sequence[tuple[Path, Record | None]]) -> Record:
    """Each of the results is a file, and the part of it that is this run's if it holds several models."""
    run = Run.open(folder) if Run.exists(folder) else None
    if not run or not run.finished:
        warn(f"{folder} is not finished, and is left out.")
        return {"missing": [f"{folder.name}: not finished"], "runs": []}
    settings = named_settings(run.settings.model_dump())
    parent = dict(run.record.parent or {})
    record: Record = {"name": folder.resolve().name, "id": run.record.id, "settings": settings}
    record |= {"parent": parent.get("id") or parent.get("crc32"), "hashes": run.record.hashes.as_stored()}
    summary = run.summary
    record["summary"] = {name: summary[name] for name in SUMMARY if summary.get(name) is not None}
    steps = read_metrics(folder)
    record["curve"] = [[row["tokens"], row["val_loss"]] for row in steps if "val_loss" in row]
    if len(steps) < run.settings.steps:
        warn(f"{folder / 'metrics.jsonl'} has lost some steps, so the run's learning curve is left out.")
        record["curve"] = []
    record |= {
        "vocab_size": run.record.vocab_size,
        "code_hash": run.record.code_hash,
        "versions": run.record.versions,
        "measurements": [],
    }
    for path, part in results:
        found = part or read_results(path, AGAIN)
        if (found["run_id"], found.get("step")) == (run.record.id, run.settings.steps):
            record["measurements"].append(_shareable(current_measurement(found, settings)))
        else:
            warn(f"{path} is not of this run's final weights, and is left out.")
    return {"runs": [record]}


def _without_folder(value: Any) -> Any:
    """A report is for sharing, and the hashes already tell texts apart."""
    if (
        isinstance(value, str)
        and Path(place := value.removeprefix(HELD_OUT_PART).removeprefix("hf:")).is_absolute()
    ):
        return value.removesuffix(place) + Path(place).name
    return value


def _plain(value: Any) -> Any:
    """Rounded here, so that a report rebuilt from results.json has the very same numbers."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if key not in UNUSED}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
