"""The settings of a run: a new one, a fine-tune, or one that is resumed."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from minigpt.data import absolute_source
from minigpt.data.tasks import find_task
from minigpt.kernels.products import has_bf16_units
from minigpt.positions.registry import find_scheme
from minigpt.positions.scalings import AUTO, Scaling
from minigpt.runs.folder import Run
from minigpt.settings import SESSION, DataSettings, ModelSettings, Settings
from minigpt.support.errors import UserError, warn
from minigpt.support.validation import flag
from minigpt.training.defaults import Defaults

BF16_DIM, BF16_TOKENS = 96, 1024  # the smallest width and batch at which a CPU was seen to gain from bf16
FREE_IN_A_FINE_TUNE = (
    *("pos", "context", "dropout", "rope_theta", "rope_fraction", "window", "global_every", "nope_every"),
    *("rope_scaling", "rope_factor", "rope_original_context"),
)


def spelt_out(given: dict[str, Any], keeps_auto: bool = False) -> dict[str, Any]:
    """With one spelling for each value, and paths that hold from any working folder."""
    given = dict(given)
    for name in ("data", "val_data", "tokenizer"):
        if given.get(name) is not None:
            given[name] = absolute_source(given[name])
    if parent := given.get("init_from"):
        prefix = "hf:" if parent.startswith("hf:") else ""
        path = Path(parent.removeprefix(prefix)).expanduser()
        given["init_from"] = prefix + str(path.resolve()) if path.exists() else parent
    if given.get("out"):
        given["out"] = str(Path(given["out"]).expanduser())
    if keeps_auto and given.get("rope_scaling", "").lower() == AUTO:  # until the run's lengths are known
        given["rope_scaling"] = AUTO
    elif "rope_scaling" in given:
        given["rope_scaling"] = str(ModelSettings().resolved(given["rope_scaling"]))
    return given


def _without_auto(given: dict[str, Any], model: ModelSettings) -> dict[str, Any]:
    """A run saves what `auto` is at its own length, since a later release may point it elsewhere."""
    if given.get("rope_scaling") != AUTO:
        return given
    if model.is_unscaled and given.get("rope_original_context"):
        original = given["rope_original_context"]
        model = model.replace(context=original, rope_original_context=None)
    return given | {"rope_scaling": str(model.resolved(AUTO, given.get("context", model.context)))}


def new_settings(given: dict[str, Any], defaults: Defaults) -> Settings:
    usual = dict(defaults.settings)
    if task := find_task(given.get("data")):
        usual |= defaults.tasks.get(task.name, task.defaults)
    if given.get("optimizer") == "adamw":
        usual |= defaults.adamw
    settings = Settings(**usual | given)
    given = _without_auto(given | {"context": settings.context}, settings)
    return Settings(**usual | given)


def fine_tune_settings(
    given: dict[str, Any], parent: ModelSettings, run: Run | None, defaults: Defaults
) -> Settings:
    """The parent's shape, tokenizer and text, with a short and gentle recipe."""
    given, inherited = _without_auto(given, parent), parent.part(ModelSettings)
    fixed = {k: v for k, v in inherited.items() if k not in FREE_IN_A_FINE_TUNE}
    for name in ("tokenizer", "vocab_size"):
        fixed[name] = getattr(run.settings, name) if run else "the parent's own"
    if changes := _differences(fixed, given):
        raise UserError(f"a fine-tune keeps its parent's shape and tokenizer. Leave out: {changes}.")

    if run:
        inherited |= run.settings.part(DataSettings) | {"optimizer": run.settings.optimizer}
        if "data" in given:  # how the parent's text was read says nothing about another
            reading = run.settings.part(DataSettings).keys() - fixed.keys()
            inherited |= {name: defaults.settings[name] for name in reading}
        inherited["lr"] = run.settings.lr / (1 if run.settings.init_from else defaults.fine_tune_slowdown)
    else:
        inherited |= {"tokenizer": given["init_from"]} | defaults.pretrained

    return Settings(**defaults.settings | inherited | defaults.fine_tune | _extension(given, parent) | given)


def _extension(given: dict[str, Any], parent: ModelSettings) -> dict[str, Any]:
    """A fine-tune's scaling: the length that it extends from, and a factor that covers the new context."""
    rope, context = parent.layout.rope, given.get("context", parent.context)
    scaling = parent.resolved(given.get("rope_scaling", parent.rope_scaling))
    original = given.get("rope_original_context") or rope.train_length
    takes_it = find_scheme(given.get("pos", parent.pos)).takes_scalings or not scaling.needs_rope
    if not takes_it or scaling == Scaling():
        longer = original if original > context else None  # tuning on short windows does not undo it
        return {"rope_scaling": "none", "rope_factor": None, "rope_original_context": longer}
    if scaling.name == rope.scaling.name and "rope_original_context" not in given:  # it goes on from there
        rope = replace(rope, fixed_factor=rope.parameters(parent.context).factor)
    else:
        rope = replace(rope, scaling=Scaling(), fixed_factor=None, train_length=original, context=original)
    factor = rope.factor_for(scaling, context)
    if scaling.name == "dynamic" and factor == 1:  # unsaved, so that no other scaling inherits it
        factor = None
    elif given.get("rope_factor", factor) == 1 and scaling.name != "dynamic":
        warn(
            f"the factor of {scaling} is 1. To extend the model, give a longer --context or a --rope-factor."
        )
    return {"rope_factor": factor, "rope_original_context": original}


def resumed_settings(given: dict[str, Any], run: Run) -> Settings:
    if given.get("rope_scaling") == AUTO:  # which leaves a model as it was trained
        given = given | {"rope_scaling": run.settings.rope_scaling}
    movable = {"data", "val_data"}  # compared by content, once they are read
    saved = {
        name: value for name, value in run.settings.model_dump().items() if name not in SESSION | movable
    }
    if changes := _differences(saved, given):
        raise UserError(
            f"{run.folder} was started with other settings: {changes}. Leave them out to resume it. "
            f"Or start a new run, with --init-from {run.folder} if it should keep these weights."
        )
    return run.settings.replace(**given)


def settled_precision(s: Settings, device: torch.device) -> Literal["fp32", "bf16"]:
    if s.precision != "auto":
        return s.precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    pays = s.dim >= BF16_DIM and s.batch_size * s.context >= BF16_TOKENS
    return "bf16" if device.type == "cpu" and pays and has_bf16_units() else "fp32"


def _differences(saved: dict[str, Any], given: dict[str, Any]) -> str:
    changed = [name for name in given if name in saved and given[name] != saved[name]]
    return ", ".join(f"{flag(name)} {given[name]} (it was {saved[name]})" for name in changed)
