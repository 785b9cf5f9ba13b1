"""Which models are compared with which. No value is ever averaged over a setting.

Each model is first taken at its best value of the tuned settings, such as the rate. A *family* is the models
that were validated on one text. Its *subject* is the setting that is being compared, such as the scheme.
A *condition* is another setting that was crossed with the subject, as in a grid. The models that share their
conditions are one `Comparison`, in which each is measured against the one that is nearest to the baseline.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pandas import DataFrame

from minigpt.positions.registry import SCHEME_SETTINGS
from minigpt.runs.records import Json
from minigpt.study.arms import DEFAULTS, Arm, groups_of
from minigpt.study.frame import Study
from minigpt.study.labels import defaults_of_its_scheme, defaults_on_its_text
from minigpt.study.statistics import as_ratios, as_rows, over_seeds, paired
from minigpt.support.tables import Row

# How long a model trained and how large it is. These are conditions rather than the subject, if they can be.
BUDGETS = ("steps", "dim", "layers", "batch_size", "context")


class Score(NamedTuple):
    """What the models of a family are compared in."""

    name: str
    form: str  # the format of its numbers
    rows: DataFrame  # of the frame. The values of a ratio are logarithms
    is_ratio: bool = True  # Gaps are ratios, and lower is better. Otherwise they are differences.

    def estimates(self, rows: DataFrame) -> dict[int, Row]:
        """Return the mean over seeds of each arm in these rows, by the arm's number."""
        found = over_seeds(rows, ["arm"])
        if self.is_ratio:
            found = as_ratios(found)
        return {row["arm"]: row for row in as_rows(found)}


class Comparison(NamedTuple):
    """Models that share their conditions."""

    conditions: Json
    arms: list[Arm]
    reference: Arm


class Family:
    """Models that can be compared: those validated on one text, and either all fine-tunes or none."""

    def __init__(self, study: Study, arms: list[Arm], baseline: Json, tune: Sequence[str]) -> None:
        self.text, self.is_tuned, self.task = arms[0].text, arms[0].is_tuned, arms[0].task
        self.score = _score(study, arms)
        self.values = self.score.estimates(self.score.rows)
        self._by_seed = self.score.rows.set_index(["arm", "seed"])["value"].to_dict()

        # For each model at its best, all the arms that it was tried as.
        self.trials = {
            self.best_of(trials): trials for trials in groups_of(arms, lambda arm: _apart_from(arm, tune))
        }
        self.tuned = [name for name in tune if any(_varies(name, trials) for trials in self.trials.values())]
        self.arms = list(self.trials)
        self.hidden = tune  # the settings that are no part of a model's name
        if len(self.arms) == 1:  # The tuned setting is all that varies, so its values are what is compared.
            self.arms, self.hidden = arms, ()
        self.baseline = nearest(self.arms, baseline)

        axes = [name for name in DEFAULTS if name not in self.hidden and _varies(name, self.arms)]
        axes.sort(
            key=lambda name: (name != "pos", name not in baseline, name != "rope_scaling", name in BUDGETS)
        )
        self._axes = axes
        self.subject = axes[0] if axes else "pos"
        self.comparisons = self.along(self.subject)

    def along(self, subject: str) -> list[Comparison]:
        """Split the models by the settings that were crossed with this one. The baseline's come first."""
        conditions: dict[str, dict[Arm, Any]] = {}
        groups = [self.arms]
        for name in self._axes:
            if _are_crossed(name, subject, self.arms):
                values = _as_a_condition(name, self.arms)
                split = [part for group in groups for part in groups_of(group, values.__getitem__)]
                if len(split) > len(groups):  # or else it merely follows an earlier condition
                    conditions[name], groups = values, split
        groups.sort(key=lambda group: self.baseline not in group)

        comparisons = []
        for group in groups:
            alike = [arm for arm in group if arm.named[subject] == self.baseline.named[subject]]
            reference = nearest(alike or group, self.baseline.named)
            shared = {name: values[reference] for name, values in conditions.items()}
            comparisons.append(Comparison(shared, group, reference))
        return comparisons

    def gaps(self, comparisons: list[Comparison]) -> dict[int, Row]:
        """Return each model's gap to its reference, paired by seed, by the number of its arm."""
        references = {arm.number: found.reference.number for found in comparisons for arm in found.arms}
        rows = self.score.rows.assign(reference=self.score.rows["arm"].map(references))
        is_reference = rows["arm"] == rows["reference"]
        return self.score.estimates(paired(rows[~is_reference], rows[is_reference], on=("reference",)))

    def is_on_an_edge(self, best: Arm) -> bool:
        """Whether a model's best value of a tuned setting is the lowest or the highest that it tried."""
        for name in self.tuned:
            values = {arm.named[name] for arm in self.trials[best]}
            if len(values) > 1 and are_numbers(values) and best.named[name] in (min(values), max(values)):
                return True
        return False

    def best_of(self, trials: list[Arm]) -> Arm:
        """Pick by the seeds that all the trials have, since seeds may differ by more than trials do."""
        shared = set.intersection(*(set(arm.runs) for arm in trials))
        return min(trials, key=lambda arm: self.badness(arm, shared or arm.runs))

    def badness(self, arm: Arm, seeds: Iterable[int]) -> float:
        """Return the arm's mean score over these seeds, with a sign that makes lower better."""
        mean = np.mean([self._by_seed.get((arm.number, seed), np.nan) for seed in seeds])
        return np.nan_to_num(mean if self.score.is_ratio else -mean, nan=np.inf)


def families_of(study: Study, baseline: Json, tune: Sequence[str]) -> list[Family]:
    """Return all the families. The first is the main one: it has something to compare, if any has."""
    groups = groups_of(study.arms, lambda arm: (arm.text, arm.is_tuned))
    groups.sort(key=lambda arms: len(arms) == 1)
    return [Family(study, arms, baseline, tune) for arms in groups]


def nearest(arms: list[Arm], wanted: Json) -> Arm:
    """Pick the arm nearest to these settings, and then RoPE, the most seeds, and the defaults.

    Its result plays no part.
    """

    def matches(arm: Arm, settings: Json) -> int:
        return sum(arm.named.get(name) == value for name, value in settings.items())

    def nearness(arm: Arm) -> tuple[int, ...]:
        return matches(arm, wanted), arm["pos"] == DEFAULTS["pos"], len(arm.runs), matches(arm, DEFAULTS)

    return max(arms, key=nearness)


def are_numbers(values: Any) -> bool:
    return all(type(value) in (int, float) for value in values)


def _score(study: Study, arms: list[Arm]) -> Score:
    if arms[0].task:
        return Score("accuracy", ".1%", study.select("validation", "accuracy", arms), is_ratio=False)
    has_other_tokenizers = len({arm["tokenizer"] for arm in arms}) > 1
    if has_other_tokenizers and any(_varies(name, arms) for name in ("tokenizer", "vocab_size", "data")):
        rows = study.select("validation", "bpb", arms)
        # Bytes are the same under every tokenizer, so these rows get one basis.
        return Score("bits per byte", ".3f", rows.assign(value=np.log(rows["value"]), basis=0))
    return Score("perplexity", ",.2f", study.select("validation", "loss", arms))


def _apart_from(arm: Arm, names: Sequence[str]) -> Hashable:
    """Return what an arm shares with those that differ from it, or whose parents do, in these alone."""
    settings = tuple(value for name, value in arm.named.items() if name not in names)
    texts = () if {"tokenizer", "vocab_size"} & set(names) else (arm["data"], arm["val_data"])
    return settings, texts, arm.parent and _apart_from(arm.parent, names)


def _varies(name: str, arms: list[Arm]) -> bool:
    return len({arm.named[name] for arm in arms if name not in arm.ignored}) > 1


def _as_a_condition(name: str, arms: list[Arm]) -> dict[Arm, Any]:
    """Return each arm's value. A default that its scheme alone has counts as the shared one."""
    schemes_with = Counter(value for _, value in {(arm["pos"], arm.named[name]) for arm in arms})
    values = {arm: arm.named[name] for arm in arms}
    for arm, value in values.items():
        if schemes_with[value] == 1 and value == defaults_of_its_scheme(arm)[name]:
            values[arm] = defaults_on_its_text(arm)[name]
    return values


def _are_crossed(name: str, subject: str, arms: list[Arm]) -> bool:
    """Whether several values of the subject were each trained with several values of this setting.

    Any other difference, such as a setting that one scheme alone has, is a part of its model's name.
    """
    if subject == "pos" and name in SCHEME_SETTINGS:  # which mean something else to each scheme
        return False
    values = defaultdict(set)
    for arm in arms:
        values[arm.named[subject]].add(arm.named[name])
    return sum(len(tried) > 1 for tried in values.values()) > 1
