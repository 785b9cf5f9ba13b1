"""Each command: parse, call, print. They import torch only once their flags are parsed."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import tyro

import minigpt
from minigpt.cli.flags import parse_flags
from minigpt.options import (
    EvaluateOptions,
    InspectOptions,
    OwnCode,
    ProbeOptions,
    SamplingOptions,
    SweepOptions,
)
from minigpt.settings import Settings, part
from minigpt.support.errors import Incomplete, UserError, note
from minigpt.support.files import as_argument

Parsed = TypeVar("Parsed")
Benchmark = Literal["step", "attention", "decode", "memory", "startup", "prepare"]


@dataclass(frozen=True, kw_only=True)
class Flags(OwnCode):
    def __post_init__(self) -> None:
        """The function that gets them checks them, and train only once they are laid over the config."""


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Flags):
    model: tyro.conf.Positional[str]
    """A run folder, or hf: and a hub id or a folder."""


@dataclass(frozen=True, kw_only=True)
class MeasureFlags(ModelFlags):
    json: bool = False
    """Print JSON in place of the tables."""


@dataclass(frozen=True, kw_only=True)
class ScaledModelFlags(ModelFlags):
    scaling: str | None = None
    """A scaling, such as yarn or auto. By default, the model's own."""
    factor: float | None = None
    """The scaling's factor."""


def parse(flags: type[Parsed], command: str, argv: list[str]) -> Parsed:
    """A sweep runs its --scheme-file itself."""
    return parse_flags(flags, argv, launcher(command), runs_code=command != "sweep")[0]


def launcher(command: str) -> str:
    """How to run a command, in the way that this one was run."""
    program = Path(sys.argv[0])
    script = program.parent / f"{command}.py"
    if program.suffix == ".py" and script.is_file():
        return f"{_as_program(Path(sys.executable), 'python')} {as_argument(script)}"
    if program.name == "minigpt":
        return f"{_as_program(program, 'minigpt')} {command}"
    return f"minigpt {command}"


def _as_program(path: Path, name: str) -> str:
    """The bare name if that leads to this program, as it does in an activated environment."""
    found = shutil.which(name)
    if found and Path(found).parent == path.parent:
        return name
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    if len(path.parts) == 1:  # a shell does not look for programs in the current folder
        return shlex.quote(f"./{path}")
    return as_argument(path)


@dataclass(frozen=True)
class TrainFlags(Flags, Settings):
    """Train a model. Settings come from the defaults, then --config, then the flags."""

    config: str | None = None
    """A TOML file, or a preset: smoke, cpu, cpu-code, cpu-long, cpu-recall,
    gpu-small, gpt2-124m or shakespeare-sprint."""
    resume: bool = False
    """Continue the run in --out, exactly where it stopped."""


def train(argv: list[str]) -> None:
    argv = _with_out_after_resume(argv)
    # Only flags that were typed may override a config or a saved run, even if they repeat a default.
    flags, typed = parse_flags(TrainFlags, argv, launcher("train"))
    given = {name: value for name, value in part(flags, Settings).items() if name in typed}
    finished = minigpt.train(flags.config, resume=flags.resume, **given)
    if os.environ.get("RANK", "0") != "0":
        return

    metrics = finished.summary
    is_task = "val_accuracy" in metrics
    headline = f"perplexity {metrics['val_ppl']:.2f}, {metrics['val_bpb']:.3f} bits per byte"
    if is_task:
        headline = f"accuracy {metrics['val_accuracy']:.1%} on unseen examples"
    print(
        f"Validation: {headline}, loss {metrics['val_loss']:.4f}, over {metrics['val_tokens']:,} tokens\n"
        f"Training: {metrics['train_seconds']:.1f} s, {metrics['tokens_per_s']:,.0f} tokens per second"
    )
    if not is_task:  # a task's model learns its answers alone, so it has nothing to say
        length = min(100, finished.settings.context)
        print(f"\nSample:\n{''.join(minigpt.generate(*minigpt.load(finished), max_new_tokens=length))}\n")
    print(f"Loss plot: {finished.folder / 'loss.png'}")
    words = [launcher("evaluate"), as_argument(finished.folder)]
    if flags.scheme_file:
        words += ["--scheme-file", as_argument(flags.scheme_file)]
    print("Next:", *words)


def _with_out_after_resume(argv: list[str]) -> list[str]:
    """`--resume RUN` is short for `--resume --out RUN`."""
    after = argv.index("--resume") + 1 if "--resume" in argv else len(argv)
    if after < len(argv) and not argv[after].startswith("-"):
        if argv[after].lower() in ("true", "false") and not Path(argv[after]).exists():
            return argv
        return [*argv[:after], "--out", *argv[after:]]
    return argv


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(MeasureFlags, EvaluateOptions):
    """Measure perplexity and bits per byte at the training length and beyond."""

    more_models: tyro.conf.Positional[tuple[str, ...]] = ()
    """Others, for one table and one plot."""
    details: bool = False
    """Print a table of every metric."""


def evaluate(argv: list[str]) -> None:
    flags = parse(EvaluateFlags, "evaluate", argv)
    measure = partial(minigpt.evaluate, flags.model, *flags.more_models, **part(flags, EvaluateOptions))
    _print_results(measure, flags.json, details=flags.details)


def _print_results(measure: Callable[[], Any], as_json: bool, **how: bool) -> None:
    """Results that could not be saved are printed all the same, before the error."""

    def show(results: Any) -> None:
        print(json.dumps(results, indent=2) if as_json else results.summary(**how))

    try:
        show(measure())
    except Incomplete as error:
        show(error.result)
        raise


@dataclass(frozen=True, kw_only=True)
class ProbeFlags(MeasureFlags, ProbeOptions):
    """Measure what perplexity hides: word order, and the use of far context."""


def probe(argv: list[str]) -> None:
    flags = parse(ProbeFlags, "probe", argv)
    _print_results(partial(minigpt.probe, flags.model, **part(flags, ProbeOptions)), flags.json)


@dataclass(frozen=True, kw_only=True)
class InspectFlags(MeasureFlags, InspectOptions):
    """Write one page on what a model does with some texts: losses, attention, and its positions."""


def inspect(argv: list[str]) -> None:
    flags = parse(InspectFlags, "inspect", argv)
    _print_results(partial(minigpt.inspect, flags.model, **part(flags, InspectOptions)), flags.json)


@dataclass(frozen=True, kw_only=True)
class SweepFlags(Flags, SweepOptions):
    """Train and measure a grid of runs, and write the report. Run it again to do only what is left."""

    file_or_name: tyro.conf.Positional[str | None] = None
    """A TOML file, or smoke, compare, positions, pretrained, word-order, rope-base or context-extension.
    Without one, give --grid."""


def sweep(argv: list[str]) -> None:
    flags = parse(SweepFlags, "sweep", argv)
    try:
        outcome = minigpt.sweep(flags.file_or_name, **part(flags, SweepOptions))
    except Incomplete as error:
        outcome = error.result
    if flags.dry_run:
        print(outcome.summary())
        return
    for failure in outcome["failures"]:
        log = f"\n  Log: {Path(outcome['folder'], failure['log'])}" if failure["log"] else ""
        note(f"{failure['job']}: {failure['cause']}{log}")
    print(outcome.summary(), end="\n\n" if outcome["report"] else "")
    print(f"{sum(run['finished'] for run in outcome['runs'])} of {len(outcome['runs'])} runs are trained.")
    if outcome["report"]:
        print(f"Report: {outcome['report']}")
    if outcome["failures"]:
        print(f"Jobs failed or skipped: {len(outcome['failures'])}. The same command tries them again.")
        sys.exit(1)


@dataclass(frozen=True)
class ReportFlags:
    """Compare runs and judge the claims, in HTML, Markdown, CSV, LaTeX and SVG. No model is run."""

    folders: tyro.conf.Positional[tuple[str, ...]]
    """Runs, evaluations, sweeps, earlier reports, or folders that hold runs."""
    out: str | None = None
    """Where the files go. By default, a lone sweep's or report's own folder, or else runs/report."""
    baseline: tuple[str, ...] = ()
    """What the other runs are compared with, as KEY=VALUE. By default, the sweep's own."""


def report(argv: list[str]) -> None:
    flags = parse(ReportFlags, "report", argv)
    print(f"Report: {minigpt.report(flags.folders, out=flags.out, baseline=flags.baseline)}")


@dataclass(frozen=True, kw_only=True)
class GenerateFlags(ScaledModelFlags, SamplingOptions):
    """Continue a prompt, and stream the text."""

    prompt: str = ""
    """The text to continue. Without one, the model starts a document."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""


def generate(argv: list[str]) -> None:
    flags = parse(GenerateFlags, "generate", argv)
    model, tokenizer = minigpt.load(flags.model, flags.scaling, flags.factor, device=flags.device)
    pieces = minigpt.generate(model, tokenizer, flags.prompt, **part(flags, SamplingOptions))
    rope = model.settings.layout.rope
    if model.settings.rope_scaling == "auto":
        note(f"auto is {rope.scaling} if the prompt and the new tokens pass 1×, and otherwise no scaling.")
    elif flags.scaling == "auto":
        note(f"auto is {rope.scaling} here.")
    if rope.scaling.name in ("dynamic", "longrope") or rope.factor_follows_length:
        note(f"The {rope.scaling.name} scale is fixed throughout, for the prompt and all the new tokens.")
    print(flags.prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
        if not getattr(sys.stdout, "has_reader", True):
            break
    print()


@dataclass(frozen=True, kw_only=True)
class ExportFlags(ScaledModelFlags):
    """Write a RoPE model, with its tokenizer and scaling, as a folder that transformers loads."""

    out: str = ""
    """A new folder. Required."""


def export(argv: list[str]) -> None:
    flags = parse(ExportFlags, "export", argv)
    if not flags.out:
        raise UserError("export needs a new folder to write. Give it with --out.")
    folder = minigpt.export(flags.model, flags.out, scaling=flags.scaling, factor=flags.factor)
    print(f"Exported. Load it with transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})")


@dataclass(frozen=True)
class BenchFlags:
    """Measure speed and memory. Run nothing else meanwhile."""

    names: tyro.conf.Positional[tuple[Benchmark, ...]] = ("step", "attention", "decode", "memory", "startup")
    """Which benchmarks to run. prepare tokenises 1 GB of text, so it runs only when named."""
    compiled: bool = True
    """Include the compiled peers in step. They need a C++ compiler and a few minutes."""
    device: str = "cpu"
    """cpu, cuda, cuda:N or mps, for step, attention and decode. On a GPU, step has the shape of gpt2-124m."""
    json: bool = False
    """Print JSON in place of the tables."""


def bench(argv: list[str]) -> None:
    flags = parse(BenchFlags, "bench", argv)
    import torch

    from minigpt.bench import resources, speed
    from minigpt.support.devices import pick_device, reuse_freed_memory

    reuse_freed_memory()  # for the peers as for us
    device, simd = pick_device(flags.device), torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        simd += f", {torch.cuda.get_device_name()}"
    note(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {simd}")
    results = {}
    for name in flags.names:
        home = speed if hasattr(speed, name) else resources
        measure, describe = getattr(home, name), getattr(home, f"describe_{name}")
        given: dict[str, Any] = {"device": device} if home is speed else {}
        results[name] = measure(**given | ({"compiled": flags.compiled} if name == "step" else {}))
        if not flags.json:
            print(f"{measure.__doc__}\n{describe(results[name])}\n", flush=True)
    if flags.json:
        print(json.dumps(results, indent=2))
