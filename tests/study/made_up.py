"""Made-up results, in the form that a report gathers them."""

import math
import uuid

from minigpt.settings import Settings
from minigpt.study.arms import arms_of
from minigpt.study.claims import judge_claims

SEEDS = (0, 1, 2)
HEAD = {"data": "text", "data_hash": "v" * 8, "tokenizer_hash": "t" * 8}


def run(seed=0, *measurements, loss=4.0, accuracy=None, parent=None, tokenizer="t" * 8, **settings):
    s = Settings().model_dump() | settings | {"seed": seed}
    summary = {"val_loss": loss, "val_bpb": loss / 3, "parameters": 1000}
    summary |= {} if accuracy is None else {"val_accuracy": accuracy}
    return {
        **{"name": f"run-{seed}", "id": uuid.uuid4().hex, "parent": parent and parent["id"], "settings": s},
        "hashes": {"tokenizer": tokenizer, "train": s["data"], "validation": "v" * 8},
        "summary": summary | {"train_tokens": s["steps"] * 1024},
        **{
            "curve": [[1024, loss + 1], [2048, loss]],
            "versions": {},
            "vocab_size": s["vocab_size"],
            "code_hash": None,
        },
        "measurements": [
            {"training_length": s["context"]} | found | {"pos": s["pos"]} for found in measurements
        ],
    }


def evaluation(protocol="same-targets", lengths=(256, 512, 1024), **ppl_by_scaling):
    rows = [
        {"length": length, "scaling": scaling, "fixed_factor": None, "loss": ppl and math.log(ppl)}
        | {"factor": None, "ppl": ppl, "bpb": None}
        for scaling, ppls in ppl_by_scaling.items()
        for length, ppl in zip(lengths, ppls, strict=True)
    ]
    series = [{"scaling": scaling, "fixed_factor": None} for scaling in ppl_by_scaling]
    return HEAD | {"protocol": protocol, "stride": 128, "max_tokens": 4096, "rows": rows, "series": series}


def probe(name, *rows, **findings):
    return HEAD | {
        "samples": 32,
        "pairs": None,
        "lengths": [1024],
        "training_length": 256,
        "probes": {name: {"applies": True, "rows": list(rows)} | findings},
    }


def claim(number, runs, *models):
    return next(found for found in judge_claims(arms_of(runs), models) if found["id"] == number)
