"""`probe`: run the chosen probes on a model, and keep their tables, JSON and plots."""

import itertools
import json
from pathlib import Path
from typing import Any

import torch

from minigpt.config import require_few_tokens
from minigpt.data.cache import digest
from minigpt.devices import seeded
from minigpt.errors import UserError, note
from minigpt.evaluation.display import auto_notes, model_and_text
from minigpt.evaluation.lengths import NOT_FINITE
from minigpt.evaluation.measurement import Measurement
from minigpt.evaluation.plan import plan_lengths
from minigpt.figures import as_png
from minigpt.files import PathLike
from minigpt.options import DEFAULT_PROBES, ProbeOptions, takes
from minigpt.probes import attention, decoding, frequencies, order, pairs, passkey, position, recall
from minigpt.probes.context import Findings, NotApplicable, ProbeContext

SAMPLES, SAMPLES_IF_LARGE, LARGE = 32, 4, 10_000_000
MODULES = {
    **{"order": order, "pairs": pairs, "position": position, "bands": frequencies},
    **{"attention": attention, "recall": recall, "passkey": passkey, "decoding": decoding},
}


@takes(ProbeOptions)
def probe(model: PathLike, *, options: ProbeOptions) -> dict[str, Any]:
    """Probe a model, write the results and their plots to a folder, and return the results."""
    names = list(dict.fromkeys(options.probes or DEFAULT_PROBES))
    own = (
        None
        if options.pairs is None
        else pairs.read_pairs(Path(options.pairs).expanduser(), options.encoding)
    )
    m = Measurement("probe", model, options, [f"{name}.png" for name in names])
    distances = plan_distances(options.distances, m.model.settings.context)
    m.tokenizer.encode_batch(list(itertools.chain(*own or [])))  # refuses what it cannot represent
    is_large = sum(p.numel() for p in m.model.parameters()) >= LARGE
    samples = options.samples or (SAMPLES_IF_LARGE if is_large else SAMPLES)
    require_few_tokens(samples, m.lengths[-1], "--samples", "--lengths")
    context = ProbeContext(m.model, m.tokenizer, m.data, m.series, m.lengths, samples, distances, own)
    found = {
        "lengths": m.lengths,
        "samples": samples,
        "pairs": options.pairs,
        "pairs_hash": own and digest(own),
    }
    with m.computing():
        found["probes"] = {name: _measure(name, context) for name in names}
    return m.save(found, [names, samples, distances, own], _plots)


def _plots(results: dict[str, Any]) -> dict[str, bytes | str]:
    return {
        f"{n}.png": as_png(MODULES[n].draw(found))
        for n, found in results["probes"].items()
        if found["applies"]
    }


def summarize(results: dict[str, Any]) -> str:
    parts = [model_and_text(results)]
    for name, findings in results["probes"].items():
        lines = [f"{name}: {MODULES[name].__doc__}"]
        lines += [MODULES[name].describe(findings)] if findings["applies"] else []
        lines += [
            f"{'Note' if findings['applies'] else 'n/a'}: {text}."
            for text in [*findings["notes"], *auto_notes(findings["rows"])]
        ]
        parts.append("\n".join(lines))
    return "\n\n".join(parts + ([f"JSON and plots: {results['folder']}"] if results["folder"] else []))


def plan_distances(distances: tuple[str, ...], trained: int) -> list[int] | None:
    if not distances:
        return None
    planned, size = plan_lengths(distances, trained), recall.passage_size(trained)
    if any(far - near < size for near, far in itertools.pairwise([0, *planned])):
        raise UserError(
            f"a passage has {size} tokens, so --distances must be at least {size}, and that far apart."
        )
    return planned


@torch.inference_mode()
def _measure(name: str, context: ProbeContext) -> Findings:
    note(f"Probing {name}")
    try:
        with seeded(context.model.tokens.device):
            findings = MODULES[name].measure(context)
    except NotApplicable as reason:
        return {"applies": False, "rows": [], "notes": [str(reason)]}
    except torch.linalg.LinAlgError:
        findings = {"rows": [float("nan")]}
    try:
        json.dumps(findings, allow_nan=False)
    except ValueError:
        return {"applies": False, "rows": [], "notes": [NOT_FINITE]}
    return {"applies": True} | findings
