"""A run's weights and checkpoints: safetensors files that are written atomically and carry checksums.

The `facts` of a file are the values in its header that are not tensors, such as the step.
"""

import json
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from minigpt.model.transformer import Transformer
from minigpt.runs.folder import Run, resume_flags
from minigpt.runs.records import Json
from minigpt.settings import Settings
from minigpt.support.devices import seeded
from minigpt.support.errors import Damaged, UserError, warn
from minigpt.support.files import write_atomically

WEIGHTS = "model.safetensors"
KEPT = 2  # how many checkpoints are kept: the newest, and one to fall back on

Tensors = dict[str, torch.Tensor]


def new_model(settings: Settings, vocab_size: int) -> Transformer:
    """Build a model from the run's seed.

    Loading starts here too, since a position scheme may draw random values that it does not save.
    """
    with seeded(torch.device("cpu"), settings.seed):
        return Transformer(settings, vocab_size, settings.seed)


def load_model(run: Run) -> Transformer:
    """Return the run's model with the weights of its last save, ready for inference."""
    path = run.folder / WEIGHTS
    resume = f"train {resume_flags(run)}"
    if not path.exists():
        raise UserError(f"{run} has no weights yet. Continue it with {resume}")
    model = new_model(run.settings, run.record.vocab_size)
    try:
        weights, facts = read_tensors(path)
        model.load_state_dict(weights)
    except Damaged as error:
        raise UserError(f"{error}. {resume} writes it again from the last checkpoint.") from error
    except RuntimeError as error:
        raise UserError(f"{path} does not fit config.json: {' '.join(str(error).split())}") from error
    model.step = facts.get("step")
    if model.step is not None and model.step < run.settings.steps:
        warn(f"{run} is unfinished: these weights are from step {model.step}.")
    return model.eval()


def is_whole(run: Run) -> bool:
    """Whether the run is finished, with its summary and its final weights in good order."""
    with suppress(UserError, FileNotFoundError):
        _, facts = read_tensors(run.folder / WEIGHTS)
        return bool(run.summary) and facts.get("step") == run.settings.steps
    return False


@dataclass(frozen=True)
class Checkpoint:
    """All that resuming needs. It is little, since batches and dropout follow from the seed and step."""

    step: int
    seconds: float  # spent in the optimiser steps so far
    weights: Tensors
    optimizer: Tensors


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint and the run's weights, and delete the checkpoints that are no longer needed."""
    tensors = {f"weights/{name}": tensor for name, tensor in checkpoint.weights.items()}
    tensors |= {f"optimizer/{name}": tensor for name, tensor in checkpoint.optimizer.items()}
    path = folder / f"checkpoints/step-{checkpoint.step:09d}.safetensors"
    path.parent.mkdir(exist_ok=True)
    write_tensors(path, tensors, {"step": checkpoint.step, "seconds": checkpoint.seconds})
    save_weights(folder, checkpoint)
    # Count from this checkpoint. One of a later step can only be a damaged one that resuming passed over,
    # and it must not push out a sound one.
    saved = _newest_first(folder)
    for older in saved[saved.index(path) + KEPT :]:
        older.unlink()


def save_weights(folder: Path, checkpoint: Checkpoint) -> None:
    write_tensors(folder / WEIGHTS, checkpoint.weights, {"step": checkpoint.step})


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the newest checkpoint that is sound, or None if training must start from step 0."""
    paths = _newest_first(folder)
    for path in paths:
        try:
            tensors, facts = read_tensors(path)
            weights = _group(tensors, "weights/")
            return Checkpoint(facts["step"], facts["seconds"], weights, _group(tensors, "optimizer/"))
        except Damaged as error:
            warn(f"{error}. Trying the checkpoint before it.")
        except KeyError:
            warn(f"{path} is damaged: it does not say its step. Trying the checkpoint before it.")
    if len(paths) > 1:
        raise UserError(f"every checkpoint in {path.parent} is damaged. Delete them to start from step 0.")
    return None


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoints/step-*.safetensors"), reverse=True)


def _group(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def write_tensors(path: Path, tensors: Tensors, facts: Json) -> None:
    """Write a safetensors file whose header holds these facts and the checksums."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # One key, since the library writes several in no fixed order, and equal weights should be equal files.
    header = {"minigpt": json.dumps(facts | _checksums(tensors, facts))}
    write_atomically(path, save(tensors, header))


def read_tensors(path: Path) -> tuple[Tensors, Json]:
    """Return the tensors and the facts of a file, once the checksums that it holds are seen to be right."""
    # The file is read only once, since training may replace it meanwhile. It is not memory-mapped, since
    # Windows could then not delete it.
    content = path.read_bytes()
    try:
        tensors = load(content)
        # The library has no call for the metadata of bytes. The first 8 give the length of the header.
        header_size = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + header_size])
        facts = json.loads((header.get("__metadata__") or {}).get("minigpt", "{}"))
    except (SafetensorError, ValueError, KeyError) as error:
        raise Damaged(f"{path} is cut short or damaged") from error
    saved = {key: facts.pop(key) for key in ("crc32", "header_crc32") if key in facts}
    if not saved.items() <= _checksums(tensors, facts).items():  # each one that the file has must match
        raise Damaged(f"{path} is damaged: its checksum is wrong")
    return tensors, facts


def _checksums(tensors: Tensors, facts: Json) -> Json:
    shapes = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    header = json.dumps([facts, shapes], sort_keys=True)
    return {"crc32": checksum(tensors), "header_crc32": zlib.crc32(header.encode())}


def checksum(tensors: Tensors) -> int:
    """Return the CRC-32 of the tensors' bytes, in the order of their names."""
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].cpu().flatten().view(torch.uint8).numpy().data, crc)
    return crc
