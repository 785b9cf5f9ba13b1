"""Weights and checkpoints: safetensors files that are written atomically and carry a checksum."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from minigpt.support.errors import Damaged, UserError, warn
from minigpt.support.files import write_atomically

KEPT = 2  # the newest, and one to fall back on


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # One key, since the library writes several in no fixed order, and equal weights should be equal files.
    header = {"minigpt": json.dumps(facts | _checksums(tensors, facts))}
    write_atomically(path, save(tensors, header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        # Read once, since training may replace the file. Not mapped, since Windows could then not delete it.
        content = path.read_bytes()
        tensors, facts = load(content), _facts_in(content)
    except (SafetensorError, ValueError, KeyError) as error:
        raise Damaged(f"{path} is cut short or damaged") from error
    saved = {key: facts.pop(key) for key in ("crc32", "header_crc32") if key in facts}
    if not saved.items() <= _checksums(tensors, facts).items():
        raise Damaged(f"{path} is damaged: its checksum is wrong")
    return tensors, facts


def _facts_in(content: bytes) -> dict[str, Any]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads((header.get("__metadata__") or {}).get("minigpt", "{}"))


def _checksums(tensors: dict[str, Tensor], facts: dict[str, Any]) -> dict[str, int]:
    header = [facts, {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}]
    return {
        "crc32": checksum(tensors),
        "header_crc32": zlib.crc32(json.dumps(header, sort_keys=True).encode()),
    }


def checksum(tensors: dict[str, Tensor]) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].cpu().flatten().view(torch.uint8).numpy().data, crc)
    return crc


@dataclass(frozen=True)
class Checkpoint:
    """All that resuming needs. It is little, since batches and dropout follow from the seed and step."""

    step: int
    seconds: float  # spent in the optimiser steps so far
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"weights/{name}": tensor for name, tensor in checkpoint.weights.items()}
    tensors |= {f"optimizer/{name}": tensor for name, tensor in checkpoint.optimizer.items()}
    path = folder / "checkpoints" / f"step-{checkpoint.step:09d}.safetensors"
    path.parent.mkdir(exist_ok=True)
    write_tensors(path, tensors, {"step": checkpoint.step, "seconds": checkpoint.seconds})
    save_weights(folder, checkpoint)
    # A later one can only be a damaged one that this run passed over. It must not push out a sound one.
    for older in [other for other in _newest_first(folder) if other <= path][KEPT:]:
        older.unlink()


def save_weights(folder: Path, checkpoint: Checkpoint) -> None:
    write_tensors(folder / "model.safetensors", checkpoint.weights, {"step": checkpoint.step})


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    paths = _newest_first(folder)
    for path in paths:
        try:
            tensors, facts = read_tensors(path)
            if not {"step", "seconds"} <= facts.keys():
                raise Damaged(f"{path} is damaged: it does not say its step")
        except Damaged as error:
            warn(f"{error}. Trying the checkpoint before it.")
            continue
        weights, optimizer = (
            {name.removeprefix(group): tensor for name, tensor in tensors.items() if name.startswith(group)}
            for group in ("weights/", "optimizer/")
        )
        return Checkpoint(facts["step"], facts["seconds"], weights, optimizer)
    if len(paths) > 1:
        raise UserError(
            f"every checkpoint in {paths[0].parent} is damaged. Delete them to start from step 0."
        )
    return None


def _newest_first(folder: Path) -> list[Path]:
    return sorted((folder / "checkpoints").glob("step-*.safetensors"), reverse=True)
