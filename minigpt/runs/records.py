"""What each stored JSON file must hold, in any format version. A file that does not is damaged."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from minigpt.support.errors import Damaged, UserError
from minigpt.support.files import read_json
from minigpt.support.lock import require_known_version

Number = float | None


class Schema(BaseModel, strict=True):
    """A file may have other keys too."""


class Stored(Schema):
    format_version: int


class Hashes(Schema):
    tokenizer: str
    train: str
    validation: str


class RunConfig(Stored):
    id: str
    settings: dict[str, Any]
    vocab_size: int
    start_token: str
    hashes: Hashes
    parent: dict[str, Any] | None = None
    trained_on: list[str] = []


class Summary(Schema):
    val_loss: float
    val_ppl: float
    val_bpb: float
    val_tokens: int
    parameters: int
    train_tokens: int
    train_seconds: float
    tokens_per_s: float


class Measurement(Schema):
    pos: str
    training_length: int
    data: str
    data_hash: str
    tokenizer_hash: str


class Row(Schema):
    length: int
    scaling: str
    factor: Number
    fixed_factor: Number
    loss: Number
    ppl: Number
    bpb: Number
    ratio: Number = None
    accuracy: Number = None


class Bin(Schema):
    start: int
    stop: int
    loss: Number


class Series(Schema):
    scaling: str
    fixed_factor: Number
    loss_by_position: list[Bin] = []


class Evaluation(Measurement):
    protocol: str
    stride: int | None
    max_tokens: int | None
    rows: list[Row] = Field(min_length=1)
    series: list[Series]


class Findings(Schema):
    applies: bool
    rows: list[dict[str, Any]]


class Probing(Measurement):
    lengths: list[int]
    samples: int
    pairs: str | None
    probes: dict[str, Findings]


class OfAModel(Stored):
    """What a results.json adds to a measurement, and a report leaves out."""

    model: str
    run_id: str | None
    step: int | None


class EvaluationFile(Evaluation, OfAModel):
    pass


class ProbeFile(Probing, OfAModel):
    pass


class ComparisonFile(Stored):
    models: list[EvaluationFile]


class SweepRun(Schema):
    folder: str
    finished: bool
    results: list[str]


class SweepModel(Schema):
    model: str
    results: list[str]


class Failure(Schema):
    job: str
    cause: str


class About(Schema):
    title: str
    command: str
    baseline: dict[str, Any] = {}


class SweepIndex(About, Stored):
    runs: list[SweepRun]
    models: list[SweepModel] = []
    failures: list[Failure]


class ReportedRun(Schema):
    name: str
    id: str
    parent: str | int | None
    settings: dict[str, str | float | bool | None]
    hashes: Hashes
    summary: dict[str, str | float]
    curve: list[list[Number]]
    measurements: list[Evaluation | Probing]


class ReportedModel(Schema):
    name: str
    measurements: list[Evaluation | Probing]


class Report(Stored):
    sweeps: list[About]
    missing: list[str]
    baseline: dict[str, Any] = {}
    models: list[ReportedModel] = []
    runs: list[ReportedRun]


def read_record(path: Path, schema: type[BaseModel], remedy: str) -> dict[str, Any]:
    """A stored file as a dict, once it is known to fit its schema."""
    try:
        return checked(read_json(path), schema, path)
    except Damaged as error:
        raise Damaged(f"{error}. {remedy}") from error


def read_results(path: Path, remedy: str) -> dict[str, Any]:
    """The results.json of `evaluate` or `probe`."""
    found = read_record(path, Stored, remedy)
    if "models" in found:
        return read_record(path, ComparisonFile, remedy)
    return read_record(path, ProbeFile if "probes" in found else EvaluationFile, remedy)


def checked(record: dict[str, Any], schema: type[BaseModel], path: Path) -> dict[str, Any]:
    if "model_type" in record and schema is RunConfig:
        raise UserError(f"{path}: it describes a Hugging Face model. Write hf:{path.parent}")
    require_known_version(record, path)
    try:
        schema.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Damaged(f"{path} is missing or damaged ({place}: {first['msg'].lower()})") from error
    return record
