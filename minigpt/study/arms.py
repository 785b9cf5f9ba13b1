"""Arms and their labels. An arm is a set of runs that differ in their seed alone, and counts as one model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from minigpt.data.tasks import TASKS, find_task
from minigpt.positions.registry import BUILT_IN, ignored_settings, takes_scalings
from minigpt.presets import preset_names, read_config
from minigpt.runs.records import Json, ReportedRun
from minigpt.settings import default_settings
from minigpt.study.observations import Observation, Variant, observations
from minigpt.study.statistics import BySeed
from minigpt.support.errors import warn

DEFAULTS = default_settings()
LABELLED = [name for name in DEFAULTS if name not in ("seed", "pos", "init_from", "data")]
IMPLIED_IN_A_FINE_TUNE = {"rope_scaling", "context", "rope_factor", "rope_original_context"}


@dataclass(eq=False)
class Arm:
    """Runs that differ in their seed alone. `arm[name]` is one of their settings."""

    settings: Json  # without the seed, and with hashes in place of the names of the texts and the tokenizer
    parent: "Arm | None"
    runs: dict[int, ReportedRun] = field(default_factory=dict)  # by seed
    observed: list[tuple[int, Observation]] = field(default_factory=list)  # each with its seed
    named: Json = field(default_factory=dict)  # the settings, with a name for each of those hashes
    label: str = ""

    def __getitem__(self, setting: str) -> Any:
        return self.settings[setting]

    @property
    def first(self) -> ReportedRun:
        return next(iter(self.runs.values()))

    @property
    def task(self) -> str | None:
        task = find_task(self.first.settings["data"])
        return task.name if task else None

    @property
    def is_tuned(self) -> bool:
        return self.first.parent is not None

    @property
    def text(self) -> str:
        """The name of the text that the arm was validated on."""
        name = self.named["val_data"] or self.named["data"]
        if self["tuning"]:
            return f"{name} (tuning slice)"
        return name

    @property
    def label_on_its_text(self) -> str:
        """The label for a table that names the text already."""
        if self.named["val_data"]:
            return self.label
        return self.label.replace(f", on {self.named['data']}", "")

    def label_under(self, variant: Variant | None) -> str:
        if variant:
            return f"{self.label} + {variant}"
        return self.label

    def get(self, source: str, metric: str, variant: Variant | None = None, **where: Any) -> BySeed:
        """Return one metric for each seed. `where` may fix its length, item or basis."""
        matching = self._matching(source=source, metric=metric, variant=variant, **where)
        return BySeed({(observation.basis, seed): observation.value for seed, observation in matching})

    def seen(self, source: str, key: str, **where: Any) -> list[Any]:
        """Return the values that one key of the observations takes, in the order in which they come."""
        matching = self._matching(source=source, **where)
        return list(dict.fromkeys(getattr(observation, key) for _, observation in matching))

    def seeds_in(self, **where: Any) -> int:
        """Count the seeds that have such an observation."""
        return len({seed for seed, _ in self._matching(**where)})

    def _matching(self, **where: Any) -> list[tuple[int, Observation]]:
        keys_of = attrgetter(*where)
        wanted = keys_of(SimpleNamespace(**where))
        return [(seed, observation) for seed, observation in self.observed if keys_of(observation) == wanted]

    def differs_only_in(self, other: "Arm", *names: str) -> bool:
        """Whether the two are alike but for these settings, and those that either scheme ignores."""
        compared = self.settings.keys() - {
            *names,
            *ignored_settings(self["pos"]),
            *ignored_settings(other["pos"]),
        }
        return self.parent is other.parent and all(self[name] == other[name] for name in compared)


def arms_of(runs: list[ReportedRun]) -> list[Arm]:
    """Group runs into labelled arms, in the order of a report: by task, fine-tunes last, and by scheme."""
    ranks = {pos: rank for rank, pos in enumerate(BUILT_IN)}
    arms = sorted(
        _grouped_runs(runs), key=lambda arm: (arm.task or "", arm.is_tuned, ranks.get(arm["pos"], len(ranks)))
    )
    _name_texts(arms)
    for kin in _groups(arms, lambda arm: (arm.task, arm.is_tuned)):
        by_text = _groups(kin, lambda arm: arm.named["data"])
        for peers in by_text:
            for arm, settings in _telling_settings(peers).items():
                arm.label = _label(arm, settings)
                if len(by_text) > 1:
                    arm.label += f", on {arm.named['data']}"
    for namesakes in _groups(arms, lambda arm: (arm.label, arm.task)):
        if len(namesakes) > 1:  # some differences, such as an edited text, do not show in the settings
            for arm in namesakes:
                arm.label += f" ({arm.first.name})"
    return arms


def _groups(arms: list[Arm], key: Callable[[Arm], Hashable]) -> list[list[Arm]]:
    groups = defaultdict(list)
    for arm in arms:
        groups[key(arm)].append(arm)
    return list(groups.values())


def _grouped_runs(runs: list[ReportedRun]) -> Iterable[Arm]:
    """Put each run in its arm. A second run with the same settings and seed is left out."""
    arms: dict[Hashable, Arm] = {}
    places: dict[Any, tuple[Arm, int]] = {}  # by a run's id, its arm and its seed there
    versions = _versions_of_own_code(runs)
    for run in _parents_first(runs):
        # A fine-tune is paired with its parent, whatever seed its own batches had.
        parent, seed = places.get(run.parent, (None, run.settings["seed"]))
        settings = DEFAULTS | run.settings | versions.get(run.id, {})
        settings.update(data=run.hashes.train, val_data=run.hashes.validation, tokenizer=run.hashes.tokenizer)
        settings.update(split=DEFAULTS["split"], seed=None, init_from=None)  # the hashes tell splits apart
        if not parent:
            settings["init_from"] = run.parent
        # A setting that the scheme ignores counts only if it is needed to tell two runs apart.
        ignored = {name: DEFAULTS[name] for name in ignored_settings(settings["pos"])}
        for shared in (settings | ignored, settings):
            arm = arms.setdefault((parent, *shared.items()), Arm(shared, parent))
            if seed not in arm.runs:
                arm.runs[seed] = run
                arm.observed += [(seed, observation) for observation in observations(run)]
                break
        else:
            warn(f"{run.name} has the settings and the seed of {arm.runs[seed].name}, so it is left out.")
        places[run.id] = arm, seed
    return arms.values()


def _parents_first(runs: list[ReportedRun]) -> list[ReportedRun]:
    by_id: dict[Any, ReportedRun] = {run.id: run for run in runs}

    def ancestors(run: ReportedRun) -> int:
        if run.parent in by_id:
            return 1 + ancestors(by_id[run.parent])
        return 0

    return sorted(runs, key=ancestors)


def _versions_of_own_code(runs: list[ReportedRun]) -> dict[str, Json]:
    """If a user's scheme or scaling was edited between runs, give each run, by id, a name for its version."""
    users = defaultdict(list)
    for run in runs:
        if run.code_hash:
            setting = "rope_scaling" if run.settings["pos"] in BUILT_IN else "pos"
            users[setting, run.settings[setting]].append(run)
    versions: dict[str, Json] = {}
    for (setting, name), group in users.items():
        if len({run.code_hash for run in group}) > 1:
            versions |= {run.id: {setting: f"{name} ({run.code_hash:.6})"} for run in group}
    return versions


def _name_texts(arms: list[Arm]) -> None:
    """Fill in `named`. One text has one name, though it was moved. Two of one name get their hashes too."""
    names: dict[str, str] = {}
    for arm in arms:
        given = arm.first.settings
        arm.named = arm.settings | {"val_data": given["val_data"], "tokenizer": given["tokenizer"]}
        arm.named["data"] = names.setdefault(arm["data"], given["data"])
        if not arm.parent:
            arm.named["init_from"] = given["init_from"]
    for namesakes in _groups(arms, lambda arm: (arm.parent, *arm.named.values())):
        for name in ("data", "val_data", "tokenizer"):
            if namesakes[0].named[name] and len({arm[name] for arm in namesakes}) > 1:
                for arm in namesakes:
                    arm.named[name] += f" ({arm[name]:.6})"
                break


def _telling_settings(peers: list[Arm]) -> dict[Arm, Json]:
    """For each of some arms on one text, return the settings that set it apart from the others.

    An unusual value is told unless all have it. The usual value is told only if at most half have it, and
    another arm of the same scheme does not.
    """
    usual = DEFAULTS | _usual_on_its_text(peers[0])
    telling: dict[Arm, Json] = {arm: {} for arm in peers}
    for name in LABELLED:
        readers = {arm for arm in peers if name not in ignored_settings(arm["pos"])}
        counts = Counter(arm.named[name] for arm in readers)
        unusual_schemes = {arm["pos"] for arm in readers if arm.named[name] != usual[name]}
        for arm in peers:
            value = arm.named[name]
            if value == usual[name]:
                tells = arm["pos"] in unusual_schemes and 2 * counts[value] <= len(readers)
            else:
                tells = arm not in readers or len(counts) > 1
            if tells:
                telling[arm][name] = value
    return telling


def _usual_on_its_text(arm: Arm) -> Json:
    """Return the defaults of the arm's task, or else the preset that was made for its text."""
    if arm.task:
        return TASKS[arm.task].defaults
    for preset in _presets(None).values():
        if preset.get("data") == arm.named["data"]:
            return preset
    return {}


@cache
def _presets(pos: str | None) -> dict[str, Json]:
    return {name: read_config(name, pos) for name in preset_names()}


def _label(arm: Arm, settings: Json) -> str:
    """Name an arm by its scheme and these settings. A preset's name stands for all of its own."""
    pos = arm["pos"]
    if arm.is_tuned:
        head = f"{pos} tuned at {arm['context']}"
        if takes_scalings(pos):
            head += f", {Variant(arm['rope_scaling'])}"
        return head + _listed(settings, IMPLIED_IN_A_FINE_TUNE)
    for preset, values in _presets(pos).items():
        implied = {name: values[name] for name in LABELLED if name in values}
        if implied and implied.items() <= settings.items():
            return f"{pos}, {preset}" + _listed(settings, implied)
    return pos + _listed(settings, ())


def _listed(settings: Json, implied: Container[str]) -> str:
    return "".join(
        f", {_setting_words(name, value)}" for name, value in settings.items() if name not in implied
    )


def _setting_words(name: str, value: Any) -> str:
    words = name.removeprefix("rope_").replace("_", " ")
    if name == "rope_values":
        words = "v rotated"
    if value is True:
        return words
    if value is False or value is None:
        return f"no {words}"
    return f"{words} {value_words(value)}"


def value_words(value: Any) -> str:
    """Spell a setting's value for a reader."""
    match value:
        case True:
            return "on"
        case False:
            return "off"
        case None:
            return "unset"
        case float():
            return f"{value:.12g}"
    return str(value)
