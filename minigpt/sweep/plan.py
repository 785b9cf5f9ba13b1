"""From a sweep file to its jobs. Every mistake in the file is found here, before any work."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from minigpt.data import absolute_source
from minigpt.data.cache import digest, file_digest
from minigpt.data.corpus import text_bytes
from minigpt.data.sources import Selector, named_corpora, select
from minigpt.loading import load, run_of
from minigpt.measure.plan import PROBED_LENGTHS, plan_lengths, plan_request
from minigpt.measure.probes.recall import plan_distances
from minigpt.options import EvaluateOptions, MeasureOptions, ProbeOptions
from minigpt.positions.registry import BUILT_IN, find_scheme, ignored_settings
from minigpt.positions.scalings import AUTO, Scaling
from minigpt.presets import read_config
from minigpt.runs import migrations
from minigpt.runs.checkpoints import checksum
from minigpt.runs.folder import Run, hashes
from minigpt.runs.records import RunRecord, read_record
from minigpt.settings import ModelSettings, Settings, SourceSettings
from minigpt.support.errors import UserError, errors_in
from minigpt.sweep.identity import PATHS, find_folder, identity, local_contents, run_name
from minigpt.sweep.jobs import Job, read_receipt
from minigpt.sweep.spec import Group, Request, Stage, Sweep
from minigpt.training.defaults import Defaults, fitted_to_text, todays_defaults
from minigpt.training.resolve import run_settings, spelt_out

Item = TypeVar("Item")
MOST_RUNS = 10_000
LONG_CONTEXT = 8192  # from here on, few texts reach 4×, so `evaluate` fits the lengths to the text
DEFAULTS = "defaults.json"


@dataclass(frozen=True)
class PlannedRun:
    job: Job
    settings: Settings
    saved: Run | None  # what its folder holds already
    asked: Settings | None = None  # which may differ in what its scheme ignores


@dataclass(frozen=True)
class Parent:
    """What a fine-tune starts from: a run of this sweep, or a model from elsewhere."""

    settings: ModelSettings
    run: Run | None
    mark: dict[str, Any]  # what a fine-tune's config.json says of this parent and of no other
    job: str | None = None
    vocab_size: int = 0


class Plan:
    """Reads the sweep's folder, and never writes to it."""

    def __init__(
        self,
        spec: Sweep,
        folder: Path,
        scheme_file: Path | None,
        tracking: dict[str, Any],
        evaluates: bool = False,
    ) -> None:
        """With `evaluates`, every run and model is evaluated as it was trained."""
        self.folder, self.scheme_file, self.tracking = folder, scheme_file, tracking
        self.defaults = _defaults_of(folder)
        self.runs: dict[str, PlannedRun] = {}
        self.jobs: dict[str, Job] = {}  # each comes after the one that it needs
        self._contents: dict[str, dict[str, str]] = {}
        self._text_bytes = cache(text_bytes)  # a text is measured once, however many runs share it
        self._former_selectors = migrations.sweep_selectors(folder)
        self._outsiders: dict[str, Parent] = {}
        self.asked: list[dict[str, Any]] = []  # each run's settings, those that its scheme ignores included
        self.models = [self._existing(source) for source in dict.fromkeys(spec.models)]
        if spec.has_runs_of_its_own:
            self._add_group(spec, spec)
        else:
            self._follow_up(spec, self.models)
        _for_each("group", spec.group, lambda group: self._add_group(group, spec))
        for run in [*self.runs.values(), *self.models] if evaluates else []:
            options = EvaluateOptions(scalings=(run.settings.rope_scaling,))
            if run in self.models and not run.saved:
                options = options.replace(data=self._shared_text())
                if run.settings.context < LONG_CONTEXT:  # 16× would take hours
                    options = options.replace(lengths=PROBED_LENGTHS)
            self._add_measurements("evaluate", Request({}, options), [run])

    def _shared_text(self) -> str | None:
        """The first run's validation text, if it has a name by which a pretrained model can be given it."""
        s = next((run.settings for run in self.runs.values()), Settings())
        return s.val_data or (f"{s.data}:validation" if s.data in named_corpora() else None)

    def settings_of(self, job: Job) -> Settings:
        return self._settings[job.run]

    @cached_property
    def _settings(self) -> dict[str, Settings]:
        return {run.job.run: run.settings for run in [*self.runs.values(), *self.models]}

    def _existing(self, source: str) -> PlannedRun:
        """A model that is only measured. Its job stands for its folder here, and is never run."""
        source = spelt_out({"init_from": source})["init_from"]
        found = self._outsider(source)
        words = re.sub(r"[^a-z0-9]+", "-", Path(source).name.lower()).strip("-")[:40]
        key = digest(
            found.mark,
            identity(
                Settings(**self.defaults.settings | found.settings.part(ModelSettings)), {}, self.defaults
            ),
            found.run and found.run.record.id,
        )
        name = f"{words or 'model'}-{key[:8]}"
        job = Job(name, "model", str(self.folder), f"models/{name}", f"models/{name}", {}, model=source)
        s = (
            found.run.settings
            if found.run
            else Settings(**found.settings.model_dump(), vocab_size=found.vocab_size)
        )
        return PlannedRun(job, s, found.run)

    def _add_group(self, group: Group, top: Sweep) -> None:
        @cache
        def preset(pos: str | None) -> dict[str, Any]:
            named = read_config(group.preset or top.preset, pos, self.defaults.presets)
            return {name: value for name, value in named.items() if name not in ("out", "device")}

        seeds = group.seeds or top.seeds or [preset(None).get("seed", 0)]
        self._require_room(group, len(seeds))
        cells = [preset(cell.get("pos")) | cell | {"seed": seed} for seed in seeds for cell in _cells(group)]
        revives = any("pos" in tune.settings | tune.grid for tune in group.fine_tune)  # what was ignored
        runs = [self._add_run(cell, None, merges=not revives) for cell in cells]
        self._follow_up(group, runs + (self.models if group is top else []))

    def _require_room(self, stage: Stage, repeats: int) -> None:
        if (runs := len(self.runs) + repeats * math.prod(map(len, stage.grid.values()))) > MOST_RUNS:
            raise UserError(
                f"this makes {runs:,} runs, and a sweep has at most {MOST_RUNS:,}. Shrink the grid."
            )

    def _follow_up(self, stage: Stage, runs: list[PlannedRun]) -> None:
        _for_each("evaluate", stage.evaluate, lambda asked: self._add_measurements("evaluate", asked, runs))
        _for_each("probe", stage.probe, lambda asked: self._add_measurements("probe", asked, runs))
        ours = [run for run in runs if not run.job.model]
        _for_each(
            "fine_tune", stage.fine_tune, lambda tune: self._add_tunes(tune, _matching(tune.where, ours))
        )

    def _add_tunes(self, stage: Stage, parents: list[PlannedRun]) -> None:
        self._require_room(stage, len(parents))
        runs = []
        for planned, cell in itertools.product(parents, _cells(stage)):
            job, s = planned.job, planned.settings
            mark = {"id": planned.saved.record.id if planned.saved else "not yet trained"}
            parent = Parent(
                s, Run(job.folder, RunRecord.model_construct(settings=s.model_dump())), mark, job.name
            )
            runs.append(self._add_run(cell | {"init_from": str(job.folder), "seed": s.seed}, parent))
        self._follow_up(stage, runs)

    def _add_run(self, given: dict[str, Any], parent: Parent | None, merges: bool = False) -> PlannedRun:
        given = spelt_out({"wandb_group": self.folder.name} | given | self.tracking, keeps_auto=True)
        if not parent and given.get("init_from"):
            parent = self._outsider(given["init_from"])

        def settled(given: dict[str, Any], shape: ModelSettings | None) -> Settings:
            return run_settings(given, shape, self.defaults)

        shape = parent.settings if parent else None
        s = settled(given, shape)
        with suppress(UserError):  # the job that needs the text fails, and says why
            s = fitted_to_text(s, given, self.defaults, self._text_bytes)
        origin: dict[str, Any] = {"parent": parent.job or parent.mark} if parent else {}
        find_scheme(s.pos)
        origin |= self._own_code(s.pos, [s.layout.rope.scaling])

        merged = s
        if merges and not parent:
            merged = s.replace(**{name: self.defaults.settings[name] for name in ignored_settings(s.pos)})
        forms = [s, merged]
        if self._former_selectors:
            forms += migrations.former_forms(given, shape, settled)
        self.asked.append((asked := s).model_dump())
        s, contents = self._as_stored(forms, origin) or (merged, self._local_contents(s.model_dump()))
        name = run_name(s, contents, origin, self.defaults)
        if name not in self.runs:
            folder, saved = find_folder(
                self.folder / "runs", name, lambda run: _is(run, s, contents, parent, self.defaults)
            )
            place = f"runs/{folder.name}"
            implied = ("out", "device", *(("tokenizer", "vocab_size") if parent else ()))
            arguments = {key: value for key, value in s.model_dump().items() if key not in implied}
            job = self._add_job(folder.name, "train", place, place, arguments, parent.job if parent else None)
            self.runs[name] = PlannedRun(job, s, saved)
        return replace(self.runs[name], asked=asked)

    def _as_stored(
        self, forms: list[Settings], origin: dict[str, Any]
    ) -> tuple[Settings, dict[str, str]] | None:
        """Of several forms of one run, the one that the sweep has already, with the hashes of its files."""
        for s, selector in itertools.product(forms, [select, *self._former_selectors]):
            contents = self._local_contents(s.model_dump(), selector)
            if Run.exists(self.folder / "runs" / run_name(s, contents, origin, self.defaults)):
                return s, contents
        return None

    def _add_measurements(self, kind: str, asked: Request, runs: list[PlannedRun]) -> None:
        for run in _matching(asked.where, runs):
            s, options = run.settings, asked.options
            is_pretrained = run.job.model and not run.saved
            arguments, own = _arguments(options, s), s.layout.rope.scaling
            meaning = arguments | self._local_contents(arguments)
            if AUTO in options.scalings and s.resolved(AUTO) != own:
                meaning[AUTO] = str(s.resolved(AUTO))  # to be measured again if a release changes it
            if arguments.get("data") == s.data and not s.data.startswith("task:") and not is_pretrained:
                meaning["scored"] = "the held-out part"  # so that a score on all of it is not taken for this
            meaning |= self._own_code("none", [s.resolved(name) for name in options.scalings])
            key, after = digest(meaning)[:8], None if run.job.model else run.job.name
            out = f"{run.job.run}/{'evaluations' if kind == 'evaluate' else 'probes'}/{key}"
            self._add_job(
                f"{run.job.name}.{kind}-{key}", kind, run.job.run, out, arguments, after, run.job.model
            )

    def _add_job(
        self,
        name: str,
        kind: str,
        run: str,
        out: str,
        arguments: dict[str, Any],
        after: str | None,
        model: str | None = None,
    ) -> Job:
        contents, code = self._local_contents(arguments), str(self.scheme_file) if self.scheme_file else None
        job = Job(name, kind, str(self.folder), run, out, arguments, contents, after, code, model)
        return self.jobs.setdefault(name, job)

    def _local_contents(self, given: dict[str, Any], selector: Selector = select) -> dict[str, str]:
        """Each text is read once, however many runs share it."""
        names = (*PATHS, "pairs", "split", *SourceSettings().model_dump())
        key = json.dumps([id(selector), *(given.get(name) for name in names)])
        if key not in self._contents:
            self._contents[key] = local_contents(given, selector)
        return self._contents[key]

    def _outsider(self, source: str) -> Parent:
        if source not in self._outsiders:
            model, _ = load(source)
            mark = {"crc32": checksum(model.state_dict())}
            self._outsiders[source] = Parent(
                model.settings, run_of(source), mark, vocab_size=len(model.tokens)
            )
        return self._outsiders[source]

    def _own_code(self, pos: str, scalings: list[Scaling]) -> dict[str, str]:
        """Once a scheme's or a scaling's code is edited, its runs and measurements are others."""
        own = [pos] if pos not in BUILT_IN else []
        own += [scaling.name for scaling in scalings if not scaling.method.is_built_in]
        if own and not self.scheme_file:
            raise UserError(f"jobs have their own processes, which lack {own[0]!r}. Give its --scheme-file.")
        return {"scheme": file_digest(self.scheme_file)} if own and self.scheme_file else {}


def _defaults_of(folder: Path) -> Defaults:
    """Those that the sweep in this folder began with, or today's for a new one."""
    if (folder / DEFAULTS).exists():
        remedy = "Restore it from a copy. Or move it away, and the sweep takes today's defaults."
        stored = read_record(folder / DEFAULTS, Defaults, remedy)
        return stored.model_copy(update={"settings": migrations.current_settings(stored.settings)})
    return Defaults(**migrations.sweep_defaults(folder, todays_defaults().model_dump()))


def _arguments(options: MeasureOptions, run: Settings) -> dict[str, Any]:
    """What differs from the defaults, in one spelling, so that `4x` and `1024` are one job."""
    scalings = [run.resolved(name) for name in options.scalings]
    if not run.takes_scalings and (options.factor or any(scaling.needs_rope for scaling in scalings)):
        raise UserError(
            f'a scaling or factor needs RoPE, and a run has "{run.pos}". Add where = {{ pos = "rope" }}.'
        )
    plan_request(run, options)
    names = (name if name == AUTO else str(s) for name, s in zip(options.scalings, scalings, strict=True))
    spelt: dict[str, Any] = {
        "lengths": plan_lengths(options.lengths, options.train_length or run.context),
        "scalings": list(dict.fromkeys(names)),
    }
    spelt["data"] = options.data and absolute_source(options.data)
    if isinstance(options, ProbeOptions):
        spelt["pairs"] = options.pairs and str(Path(options.pairs).expanduser().absolute())
        spelt["distances"] = plan_distances(options.distances, options.train_length or run.context)
    given = options.model_dump(exclude_defaults=True)
    return {name: spelt.get(name, value) for name, value in given.items()}


def _for_each(key: str, tables: Sequence[Item], add: Callable[[Item], None]) -> None:
    for number, table in enumerate(tables, start=1):
        with errors_in(f"{key} {number}"):
            add(table)


def _cells(stage: Stage) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*stage.grid.values()):
        yield stage.settings | dict(zip(stage.grid, values, strict=True))


def _matching(where: dict[str, list[Any]], runs: list[PlannedRun]) -> list[PlannedRun]:
    for name, values in where.items():
        wanted = [spelt_out({name: value})[name] for value in values]
        present = dict.fromkeys(getattr(run.asked or run.settings, name) for run in runs)
        runs = [run for run in runs if getattr(run.asked or run.settings, name) in wanted]
        if not runs:
            raise UserError(
                f"`where` matches no run: it asks for {name} = {', '.join(map(repr, values))}, "
                f"and the runs have {', '.join(map(repr, present))}."
            )
    return runs


def _is(
    run: Run, settings: Settings, contents: dict[str, str], parent: Parent | None, defaults: Defaults
) -> bool:
    """Whether a saved run is the one that is asked for. Its folder's name is no proof."""
    if identity(run.settings, contents, defaults) != identity(settings, contents, defaults):
        return False
    lineage = dict(run.record.parent or {})
    if not (parent.mark.items() <= lineage.items() if parent else not lineage):
        return False
    if not contents or read_receipt(run.folder).get("contents") == contents:
        return True
    now, then = dict(hashes(run.read_text(settings))), dict(run.record.hashes)
    splits = ["train"] if parent else ["train", "validation"]  # a fine-tune may leave out validation text
    return all(now[split] == then[split] for split in splits)
