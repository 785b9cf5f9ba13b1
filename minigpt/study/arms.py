"""Arms, which are runs that differ in their seed alone, and their names in a report."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from minigpt.data.tasks import find_task
from minigpt.measure.plan import label
from minigpt.positions.registry import BUILT_IN, ignored_settings, takes_scalings
from minigpt.presets import preset_names, read_config
from minigpt.settings import EXECUTION, Settings
from minigpt.study.observations import METRICS, Observation, Variant, observations
from minigpt.study.records import Record
from minigpt.study.statistics import BySeed
from minigpt.support.errors import warn
from minigpt.training.defaults import todays_defaults
from minigpt.training.resolve import new_settings

DEFAULTS = Settings().model_dump()
UNNAMED = {"seed", "pos", "init_from", "data"}
IMPLIED_IN_A_FINE_TUNE = {"rope_scaling", "context", "rope_factor", "rope_original_context"}


@dataclass(eq=False)
class Arm:
    settings: dict[str, Any]  # with hashes of the text in place of its names, and without the seed
    parent: "Arm | None"
    runs: dict[int, Record] = field(default_factory=dict)  # by seed
    observed: list[tuple[int, Observation]] = field(default_factory=list)
    label: str = ""
    named: dict[str, Any] = field(default_factory=dict)  # the settings, with the texts under distinct names

    def __getitem__(self, setting: str) -> Any:
        return self.settings[setting]

    @property
    def first(self) -> Record:
        return next(iter(self.runs.values()))

    @property
    def task(self) -> str | None:
        task = find_task(self.first["settings"]["data"])
        return task.name if task else None

    @property
    def text(self) -> str:
        """The one that it was validated on."""
        return (self.named["val_data"] or self.named["data"]) + " (tuning slice)" * self.named["tuning"]

    @property
    def label_on_its_text(self) -> str:
        return (
            self.label.replace(f", on {self.named['data']}", "") if not self.named["val_data"] else self.label
        )

    @property
    def is_tuned(self) -> bool:
        return self.first["parent"] is not None

    def get(self, source: str, metric: str, variant: Variant | None = None, **where: Any) -> BySeed:
        """One metric, by seed. `where` may fix its length, item or basis."""
        if metric not in METRICS[source][1]:  # a slip must not pass for "not measured"
            raise LookupError(f"{source} has no metric {metric}")
        found = self._matching(source=source, metric=metric, variant=variant, **where)
        return BySeed({(o.basis, seed): o.value for seed, o in found})

    def seen(self, source: str, key: str, **where: Any) -> list[Any]:
        """The values that one key of the observations takes, in the order in which they come."""
        return list(dict.fromkeys(getattr(o, key) for _, o in self._matching(source=source, **where)))

    def seeds_in(self, **wanted: Any) -> int:
        return len({seed for seed, _ in self._matching(**wanted)})

    def _matching(self, **wanted: Any) -> list[tuple[int, Observation]]:
        return [(seed, o) for seed, o in self.observed if all(getattr(o, k) == v for k, v in wanted.items())]

    def label_under(self, variant: Variant | None) -> str:
        return f"{self.label} + {variant}" if variant else self.label

    def differs_only_in(self, other: "Arm", *names: str) -> bool:
        free = {*names, *ignored_settings(self["pos"]), *ignored_settings(other["pos"])}
        return self.parent is other.parent and all(
            v == other[k] for k, v in self.settings.items() if k not in free
        )


def arms_of(runs: list[Record]) -> list[Arm]:
    arms: dict[str, Arm] = {}
    by_id: dict[str, Arm] = {}
    seeds: dict[str, int] = {}
    for run in _parents_first(runs):
        parent = by_id.get(run["parent"])
        hashes, settings = run["hashes"], DEFAULTS | run["settings"]
        settings |= {
            "data": hashes["train"],
            "val_data": hashes["validation"],
            "tokenizer": hashes["tokenizer"],
        }
        settings |= {"seed": None, "init_from": None if parent else run["parent"]}
        settings |= {"split": DEFAULTS["split"]} | _named_by_code(run, runs)  # the hashes tell splits apart
        # A fine-tune is paired with its parent, whatever seed its own batches had.
        seed = seeds[run["id"]] = seeds.get(run["parent"], run["settings"]["seed"])
        plain = settings | {name: DEFAULTS[name] for name in ignored_settings(settings["pos"])}
        for kept in (plain, settings):  # a setting that the scheme ignores counts only to tell twins apart
            arm = by_id[run["id"]] = arms.setdefault(json.dumps([kept, id(parent)]), Arm(kept, parent))
            if seed not in arm.runs:
                break
        if twin := arm.runs.get(seed):
            warn(f"{run['name']} has the settings and the seed of {twin['name']}, so it is left out.")
            continue
        arm.runs[seed] = run
        arm.observed += [(seed, observation) for observation in observations(run)]
    ordered = sorted(arms.values(), key=lambda arm: (arm.task or "", arm.is_tuned, _rank(arm["pos"])))
    _name_texts(ordered)
    for arm in ordered:
        kin = [other for other in ordered if (other.task, other.is_tuned) == (arm.task, arm.is_tuned)]
        arm.label = _name_among(arm, kin)
    for arm in ordered:  # some differences, such as an edited text, do not show in the settings
        alike = [other for other in ordered if (other.label, other.task) == (arm.label, arm.task)]
        for other in alike if len(alike) > 1 else []:
            other.label += f" ({other.first['name']})"
    return ordered


def _named_by_code(run: Record, runs: list[Record]) -> dict[str, str]:
    """If a user's scheme or scaling was edited between runs, each version is named with its hash."""
    if not run.get("code_hash"):
        return {}
    setting = "rope_scaling" if run["settings"]["pos"] in BUILT_IN else "pos"
    name = run["settings"][setting]
    versions = {other.get("code_hash") for other in runs if other["settings"][setting] == name} - {None}
    return {setting: f"{name} ({run['code_hash'][:6]})"} if len(versions) > 1 else {}


def _name_texts(arms: list[Arm]) -> None:
    """One text has one name, though it was moved. Two files of one name get their hashes too."""
    names: dict[str, str] = {}
    for arm in arms:
        given = DEFAULTS | arm.first["settings"]
        own = {"data": names.setdefault(arm["data"], given["data"]), "val_data": given["val_data"]}
        arm.named = (
            arm.settings
            | own
            | {"tokenizer": given["tokenizer"], "init_from": None if arm.parent else given["init_from"]}
        )
    keys = {arm: (arm.parent, *arm.named.values()) for arm in arms}
    counts = Counter(keys.values())
    for arm in arms:
        if counts[keys[arm]] > 1:
            alike = [other for other in arms if keys[other] == keys[arm]]
            for name in ("data", "val_data", "tokenizer"):
                if arm.named[name] and len({other[name] for other in alike}) > 1:
                    arm.named[name] += f" ({arm[name][:6]})"
                    break


def _parents_first(runs: list[Record]) -> list[Record]:
    by_id = {run["id"]: run for run in runs}

    def depth(run: Record) -> int:
        return 1 + depth(by_id[run["parent"]]) if run["parent"] in by_id else 0

    return sorted(runs, key=depth)


def _rank(pos: str) -> int:
    return BUILT_IN.index(pos) if pos in BUILT_IN else len(BUILT_IN)


def _name_among(arm: Arm, kin: list[Arm]) -> str:
    """Its scheme, and whatever else sets it apart.

    A default, or the value in its text's preset, goes unsaid if most runs or all of its scheme have it.
    """
    own, on_its_text = arm.named, [other for other in kin if other.named["data"] == arm.named["data"]]
    presets = (preset for preset in map(read_config, preset_names()) if preset.get("data") == own["data"])
    usual = new_settings(
        {"data": f"task:{arm.task}"} if arm.task else next(presets, {}), todays_defaults()
    ).model_dump()

    def tells(name: str) -> bool:
        readers = [other for other in on_its_text if name not in ignored_settings(other["pos"])]
        alike = sum(other.named[name] == own[name] for other in readers)
        if own[name] != usual.get(name):
            return arm not in readers or alike < len(readers)
        has_twin = any(other["pos"] == arm["pos"] and other.named[name] != own[name] for other in readers)
        return has_twin and 2 * alike <= len(readers)

    telling = {name: value for name, value in own.items() if name not in UNNAMED and tells(name)}
    text = [f"on {own['data']}"] if len({other.named["data"] for other in kin}) > 1 else []
    if not arm.is_tuned:
        return ", ".join([own["pos"], *_as_preset_and_rest(telling, own["pos"]), *text])
    scaling = [label(own["rope_scaling"], None)] if takes_scalings(own["pos"]) else []
    rest = [_words(item) for item in telling.items() if item[0] not in IMPLIED_IN_A_FINE_TUNE]
    return ", ".join([f"{own['pos']} tuned at {own['context']}", *scaling, *rest, *text])


def _as_preset_and_rest(settings: dict[str, Any], pos: str) -> list[str]:
    for preset in preset_names():
        named = {
            name: value for name, value in read_config(preset, pos).items() if name not in EXECUTION | UNNAMED
        }
        if named and named.items() <= settings.items():
            return [preset, *(_words(item) for item in settings.items() if item[0] not in named)]
    return list(map(_words, settings.items()))


def _words(setting: tuple[str, Any]) -> str:
    name, value = setting
    words = "v rotated" if name == "rope_values" else name.removeprefix("rope_").replace("_", " ")
    if isinstance(value, bool):
        return words if value else f"no {words}"
    return f"no {words}" if value is None else f"{words} {value_words(value)}"


def value_words(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return {True: "on", False: "off", None: "unset"}[value]
    return f"{value:.12g}" if isinstance(value, float) else str(value)
