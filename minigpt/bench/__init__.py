"""Benchmarks. Each is a function that returns its figures and their table, and its docstring is the title."""

from collections.abc import Iterator, Sequence
from typing import Any

from minigpt.support.errors import note


def run_benchmarks(names: Sequence[str], device_name: str, compiled: bool) -> Iterator[tuple[str, Any, str]]:
    import torch

    from minigpt.bench import resources, speed
    from minigpt.support.devices import pick_device, reuse_freed_memory

    reuse_freed_memory()  # for the peers as for us
    device, simd = pick_device(device_name), torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        simd += f", {torch.cuda.get_device_name()}"
    note(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {simd}")
    for name in names or ("step", "attention", "decode", "memory", "startup"):
        home = speed if hasattr(speed, name) else resources
        measure, describe = getattr(home, name), getattr(home, f"describe_{name}")
        given: dict[str, Any] = {"device": device} if home is speed else {}
        figures = measure(**given | ({"compiled": compiled} if name == "step" else {}))
        yield name, figures, f"{measure.__doc__}\n{describe(figures)}"
