"""A compact transformer for studying positional schemes and long context.

The names in `__all__` are the public interface (docs/reference.md). Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from minigpt.errors import UserError

if TYPE_CHECKING:
    from minigpt.evaluation.lengths import evaluate
    from minigpt.generation import generate
    from minigpt.inspection.texts import inspect
    from minigpt.loading import export, load
    from minigpt.model.cache import Cache
    from minigpt.positions.rope import Rotation
    from minigpt.positions.scalings import RopeParameters, register_scaling
    from minigpt.positions.scheme import Band, Layout, Scheme, Scores, register_scheme
    from minigpt.probes.probing import probe
    from minigpt.study.report.writing import report
    from minigpt.study.sweep.session import sweep
    from minigpt.training.session import train

__version__ = "0.1.0"
__all__ = [
    "Band",
    "Cache",
    "Layout",
    "RopeParameters",
    "Rotation",
    "Scheme",
    "Scores",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "inspect",
    "load",
    "probe",
    "register_scaling",
    "register_scheme",
    "report",
    "sweep",
    "train",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Band": "positions.scheme",
    "Cache": "model.cache",
    "Layout": "positions.scheme",
    "RopeParameters": "positions.scalings",
    "Rotation": "positions.rope",
    "Scheme": "positions.scheme",
    "Scores": "positions.scheme",
    "evaluate": "evaluation.lengths",
    "export": "loading",
    "generate": "generation",
    "inspect": "inspection.texts",
    "load": "loading",
    "probe": "probes.probing",
    "register_scaling": "positions.scalings",
    "register_scheme": "positions.scheme",
    "report": "study.report.writing",
    "sweep": "study.sweep.session",
    "train": "training.session",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minigpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"minigpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
