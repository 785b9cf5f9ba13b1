"""Names for arms, such as "rope, theta 100". A name holds only what sets its arm apart from the others."""

from collections import Counter
from collections.abc import Collection
from functools import cache
from typing import Any

from minigpt.data.tasks import TASKS
from minigpt.measure.plan import label
from minigpt.positions.registry import takes_scalings
from minigpt.presets import preset_names, read_config
from minigpt.runs.records import Json
from minigpt.settings import SCHEME_DEFAULTS
from minigpt.study.arms import DEFAULTS, Arm, groups_of

LABELLED = [name for name in DEFAULTS if name not in ("seed", "pos", "init_from", "data")]
IMPLIED_IN_A_FINE_TUNE = {"rope_scaling", "context", "rope_factor", "rope_original_context"}


def labels(arms: list[Arm], hidden: Collection[str] = ()) -> dict[Arm, str]:
    """Name each of these arms. The `hidden` settings are left out of the names."""
    names = {}
    for kin in groups_of(arms, lambda arm: (arm.task, arm.is_tuned)):
        by_text = groups_of(kin, lambda arm: arm.named["data"])
        for peers in by_text:
            for arm, settings in _telling_settings(peers, hidden).items():
                names[arm] = _label(arm, settings)
                if len(by_text) > 1:
                    names[arm] += f", on {arm.named['data']}"
    for namesakes in groups_of(arms, lambda arm: (names[arm], arm.task)):
        if len(namesakes) > 1:  # some differences, such as an edited text, do not show in the settings
            for arm in namesakes:
                names[arm] += f" ({arm.first.name})"
    return names


def _telling_settings(peers: list[Arm], hidden: Collection[str]) -> dict[Arm, Json]:
    """For each of some arms on one text, return the settings that set it apart from the others.

    A value that is not a default is named, unless all have it. A default is named only where it is one of the
    values that were compared, as 10000 is among three values of theta: another arm of its scheme differs, and
    at most half have it. A default that leaves something off is never named.
    """
    usual, own = defaults_on_its_text(peers[0]), {arm: defaults_of_its_scheme(arm) for arm in peers}
    telling: dict[Arm, Json] = {arm: {} for arm in peers}
    for name in LABELLED:
        if name in hidden:
            continue
        readers = [arm for arm in peers if name not in arm.ignored]  # those whose scheme uses the setting
        counts = Counter(arm.named[name] for arm in readers)
        values_by_scheme = Counter(pos for pos, _ in {(arm["pos"], arm.named[name]) for arm in readers})
        for arm in peers:
            value = arm.named[name]
            if value in (usual[name], own[arm][name]):
                is_off = value is None or value is False
                tells = not is_off and values_by_scheme[arm["pos"]] > 1 and 2 * counts[value] <= len(readers)
            else:
                tells = name in arm.ignored or len(counts) > 1
            if tells:
                telling[arm][name] = value
    return telling


def defaults_on_its_text(arm: Arm) -> Json:
    """Return the defaults that all schemes share on the arm's task, or in the preset for its text."""
    if arm.task:
        return DEFAULTS | TASKS[arm.task].defaults
    return DEFAULTS | _preset_for(arm, None)


def defaults_of_its_scheme(arm: Arm) -> Json:
    """Return the same with those defaults that the arm's scheme has of its own."""
    if arm.task:
        return defaults_on_its_text(arm)
    return DEFAULTS | SCHEME_DEFAULTS.get(arm["pos"], {}) | _preset_for(arm, arm["pos"])


def _preset_for(arm: Arm, pos: str | None) -> Json:
    return next((preset for preset in _presets(pos).values() if preset.get("data") == arm.named["data"]), {})


@cache
def _presets(pos: str | None) -> dict[str, Json]:
    return {name: read_config(name, pos) for name in preset_names()}


def _label(arm: Arm, settings: Json) -> str:
    """Name an arm by its scheme and these settings. A preset's name stands for all of its own."""
    pos = arm["pos"]
    words = [pos]
    implied: Collection[str] = ()
    if arm.is_tuned:
        words, implied = [f"{pos} tuned at {arm['context']}"], IMPLIED_IN_A_FINE_TUNE
        if takes_scalings(pos):
            words.append(label(arm["rope_scaling"], None))
    else:
        for preset, values in _presets(pos).items():
            own = {name: values[name] for name in LABELLED if name in values}
            if own.items() <= arm.named.items() and len(own.keys() & settings.keys()) > 1:
                words, implied = [pos, preset], own
    words += [setting_words(name, value) for name, value in settings.items() if name not in implied]
    return ", ".join(words)


def setting_words(name: str, value: Any) -> str:
    """Spell a setting and its value for a reader, as in "theta 100"."""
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
