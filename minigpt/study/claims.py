"""Verdicts. claims.toml words each claim, queries.py finds its values, and this file judges them."""

import math
import tomllib
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pandas import DataFrame
from pydantic import BaseModel

from minigpt.runs.records import Json
from minigpt.study import queries
from minigpt.study.evidence import Evidence
from minigpt.study.frame import Study
from minigpt.study.statistics import ENDS, as_ratios, as_rows, is_clear, one_basis, over_seeds, paired
from minigpt.support.tables import Row, shown

WORDING = ("id", "name", "claim", "group", "origin", "rule", "published", "source")


class Claim(BaseModel, extra="forbid"):
    """One entry of claims.toml."""

    id: int
    name: str
    group: str
    claim: str
    origin: str
    rule: str
    query: str
    arguments: dict[str, Any] = {}
    scale: Literal["plain", "share", "ratio", "identity"] = "plain"
    below: float | None = None
    above: float | None = None
    published: str | None = None
    source: str | None = None

    @property
    def threshold(self) -> float:
        return self.above if self.below is None else self.below  # type: ignore[return-value]

    @property
    def needs(self) -> str:
        if self.scale == "identity":
            return f"at most {self.threshold:g} in every run"
        side = "above" if self.below is None else "below"
        return f"{side} {self.threshold:{'.0%' if self.scale == 'share' else 'g'}}"


def read_claims() -> list[Claim]:
    tables = tomllib.loads(Path(__file__).with_name("claims.toml").read_text("utf-8"))
    return [Claim(**table) for table in tables["claim"]]


def judge_claims(evidence: Evidence, claims: list[Claim]) -> list[Json]:
    """Return what claims.json holds: the wording, the verdict and the parts of each claim."""
    judged = []
    for claim in claims:
        query = getattr(queries, claim.query)
        parts = [_judge(claim, part, evidence.study) for part in query(evidence, **claim.arguments)]
        wording = {key: getattr(claim, key) for key in WORDING}
        judged.append(wording | {"verdict": _overall(parts), "parts": parts})
    return judged


def _overall(parts: list[Json]) -> str:
    """A claim says that all of its parts hold, so one that fails is enough to contradict it."""
    verdicts = {part["verdict"] for part in parts} or {"not tested"}
    if "contradicted" in verdicts:
        return "contradicted"
    if len(verdicts) == 1:
        return verdicts.pop()
    return "inconclusive"


def _judge(claim: Claim, part: queries.Part, study: Study) -> Json:
    judged: Json = {
        "what": part.what,
        "needs": claim.needs,
        "verdict": "not tested",
        "figure": "not measured",
    }
    judged |= {"mean": None, "low": None, "high": None, "seeds": 0, "basis": None}
    rows = part.rows
    if part.minus is not None:
        rows = paired(rows, part.minus)
        if rows.empty and len(part.rows) and len(part.minus):
            judged["figure"] = (
                "the two sides differ in their tokenizer, text or targets, so they are not compared"
            )
    if rows.empty:
        return judged

    if claim.scale == "identity":  # which is no matter of chance, and so needs no interval
        worst, runs = float(rows["value"].max()), len(rows.drop_duplicates(["arm", "seed"]))
        verdict = "reproduced" if worst <= claim.threshold else "contradicted"
        return judged | {"verdict": verdict, "figure": f"at most {worst:.2g}", "mean": worst, "seeds": runs}

    rows = one_basis(rows)
    estimate = _estimate(claim, rows)
    verdict = _verdict(claim, estimate)
    figure = shown(estimate, "mean", ".1%" if claim.scale == "share" else ".3f")
    if estimate["mean_low"] is None:
        figure += " (one seed, no interval)"
    if part.doubt and verdict == "reproduced":
        verdict, figure = "inconclusive", f"{figure}, but {part.doubt}"
    for key, end in zip(("mean", "low", "high"), ENDS, strict=True):
        if estimate[end] is not None:
            judged[key] = float(f"{estimate[end]:.6g}")
    basis = str(study.bases[estimate["basis"]])
    return judged | {"verdict": verdict, "figure": figure, "seeds": estimate["seeds"] or 1, "basis": basis}


def _estimate(claim: Claim, rows: DataFrame) -> Row:
    if claim.scale != "ratio":
        return as_rows(over_seeds(rows, ["basis"]))[0]
    # A model may break by a tenth with one seed and tenfold with another. If it breaks with every seed,
    # the question is only by how much, so the rises in loss are averaged on a logarithmic scale themselves.
    if claim.threshold > 1 and (rows["value"] > math.log(claim.threshold)).all():
        logarithms = over_seeds(rows.assign(value=np.log(rows["value"])), ["basis"])
        return as_rows(as_ratios(as_ratios(logarithms)))[0]
    return as_rows(as_ratios(over_seeds(rows, ["basis"])))[0]


def _verdict(claim: Claim, estimate: Row) -> str:
    """The whole 95% interval must lie on one side of the threshold."""
    if not is_clear(estimate, claim.threshold):
        return "inconclusive"
    if (estimate["mean_high"] < claim.threshold) == (claim.below is not None):
        return "reproduced"
    return "contradicted"
