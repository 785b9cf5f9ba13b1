"""A run's results as one flat list under typed keys, from which claims and tables all pick in one way."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from minigpt.measure.plan import label
from minigpt.positions.registry import takes_scalings
from minigpt.probe_registry import PROBES
from minigpt.study.records import Record

# For each source: the key that tells its rows apart, and the metrics that are kept.
METRICS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "validation": (None, ("loss", "bpb", "accuracy")),
    "curve": ("tokens", ("loss",)),
    "evaluate": (None, ("loss", "bpb", "accuracy", "scored")),
    "far-targets": (None, ("far_loss", "rest_loss")),
    "by-position": ("position", ("loss",)),
    "controls": ("name", ("change",)),
    "copying": (None, ("best_gain_inside",)),
    **{name: (probe.item, probe.metrics) for name, probe in PROBES.items()},
}


class Basis(NamedTuple):
    """What a metric was measured on. Two may be compared only if this is the same."""

    text: str  # a hash
    tokenizer: str
    protocol: str | None = None
    task: str | None = None
    targets: str = ""  # how they were chosen

    def __str__(self) -> str:
        how = f"; task:{self.task}" if self.task else f"; protocol {self.protocol}" if self.protocol else ""
        return f"text {self.text[:8]}, tokenizer {self.tokenizer[:8]}{how}{self.targets}"


class Variant(NamedTuple):
    """A scaling other than the run's own."""

    scaling: str
    factor: float | None = None  # if it is fixed

    def __str__(self) -> str:
        return label(*self)


class Observation(NamedTuple):
    source: str
    basis: Basis
    variant: Variant | None
    length: int | None
    item: Any  # a distance, a span, a layer...
    metric: str
    value: float


Rows = Iterator[tuple[str, Basis, list[Record]]]


def observations(run: Record) -> Iterator[Observation]:
    own = run["settings"]["rope_scaling"]
    same = {own} if takes_scalings(run["settings"]["pos"]) else {own, "auto"}
    return _observed(_rows(run), own, same)


def measured(found: Record) -> Iterator[Observation]:
    """Of one measurement of a model that is not a run."""
    return _observed(_measurement(found, ""), "none", {"none"})


def sample_size(found: Record) -> float:
    return found.get("samples") or found["max_tokens"] or math.inf


def _observed(tables: Rows, own: str, same: set[str]) -> Iterator[Observation]:
    for source, basis, rows in tables:
        item, metrics = METRICS[source]
        for row in rows:
            scaling, factor = row.get("scaling", own), row.get("fixed_factor")
            variant = None if scaling in same and not factor else Variant(scaling, factor)
            keys = source, basis, variant, row.get("length"), row.get(item or "")
            yield from (Observation(*keys, name, row[name]) for name in metrics if row.get(name) is not None)


def _rows(run: Record) -> Rows:
    hashes = run["hashes"]
    basis = Basis(hashes["validation"], hashes["tokenizer"])
    yield "validation", basis, [{name.removeprefix("val_"): value for name, value in run["summary"].items()}]
    yield "curve", basis, [{"tokens": tokens, "loss": loss} for tokens, loss in run["curve"]]

    def preference(found: Record) -> tuple[bool, float]:
        """A claim takes the first that will do: the run's own text, and then the largest sample."""
        return found["data_hash"] != hashes["validation"], -sample_size(found)

    was_edited = len({found.get("code_hash") for found in run["measurements"]} - {None}) > 1
    for found in sorted(run["measurements"], key=preference):
        code = f", scheme file {found['code_hash'][:8]}" if was_edited and found.get("code_hash") else ""
        if (trained := found.get("training_length")) not in (None, run["settings"]["context"]):
            code += f", 1× taken as {trained:,}"  # the scalings extend from there
        yield from _measurement(found, code)


def _measurement(found: Record, how: str) -> Rows:
    how += ", in bf16" * (found.get("precision") == "bf16") + ", with start tokens" * bool(
        found.get("start_token")
    )
    basis = Basis(found["data_hash"], found["tokenizer_hash"], targets=how)
    return _probed(found, basis) if "probes" in found else _evaluated(found, basis)


def _evaluated(found: Record, basis: Basis) -> Rows:
    protocol, targets = found["protocol"], basis.targets
    for name, value in (("stride", found["stride"]), ("targets at most", found["max_tokens"])):
        targets += f", {name} {value:,}" if value else ""
    longest = max(row["length"] for row in found["rows"])
    if protocol == "same-targets":  # which tokens are its targets depends on this
        targets += f", longest length {longest:,}"
    task = found["data"].removeprefix("task:") if protocol == "task" else None
    basis = basis._replace(protocol=protocol, task=task, targets=targets)
    yield "evaluate", basis, [row | {"scored": float(row["loss"] is not None)} for row in found["rows"]]
    far = f", far from {found.get('training_length')} to {longest}"  # a fine-tune has other far targets
    yield "far-targets", basis._replace(targets=targets + far), found["rows"]
    for series in found["series"]:
        bins = series.get("loss_by_position", [])
        yield "by-position", basis, [series | b | {"position": (b["start"] + b["stop"]) / 2} for b in bins]


def _probed(found: Record, basis: Basis) -> Rows:
    basis = basis._replace(targets=f"{basis.targets}; {found['samples']} samples")
    for name, findings in found["probes"].items():
        if name not in PROBES:  # a later release may have more probes
            continue
        windows = f" of {found['training_length']:,} tokens"
        if PROBES[name].by_length:  # its windows end where the longest has room
            windows = f", longest length {max(found['lengths']):,}"
        if name == "pairs" and found["pairs"]:
            windows += f"; pairs {found['pairs_hash'][:8]} from {found['pairs']}"
        yield name, basis._replace(targets=basis.targets + windows), findings["rows"]
        yield "controls", basis, findings.get("controls", [])
        yield "copying", basis, [findings]
