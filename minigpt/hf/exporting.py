"""One of our models as a folder that transformers loads with no custom code."""

import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minigpt.data.tokenizer import Origin, Tokenizer
from minigpt.hf.architecture import HEAD, TOKENS, named_views, write_config
from minigpt.hf.repository import WEIGHTS
from minigpt.hf.rope import CARD_LENGTHS, EXACT_LENGTH
from minigpt.hf.tokenizer import token_files, token_ids
from minigpt.model.transformer import Transformer
from minigpt.settings import ModelSettings
from minigpt.support.errors import UserError, warn
from minigpt.support.files import write_atomically
from minigpt.support.lock import require_empty

ROTATED = ("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight", "q_proj.bias", "k_proj.bias")


def export(model: Transformer, tokenizer: Tokenizer, out: Path) -> None:
    """Write the model, under its own scaling, in the plainest format that holds it."""
    weights = _plain_weights(model)
    config = write_config(model.settings, len(model.tokens), HEAD not in weights)
    config |= _stated_length(config, model.settings, tokenizer.origin)
    files = token_files(tokenizer, config["model_type"])
    try:
        with _new_folder(Path(out).expanduser()) as folder:
            for name, text in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                write_atomically(folder / name, text)
            config |= token_ids(tokenizer, folder)
            write_atomically(folder / "config.json", json.dumps(config, indent=2) + "\n")
            save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
            shutil.copymode(folder / "config.json", folder / WEIGHTS)  # safetensors makes it private
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {out}: {reason}. Choose another --out.") from error
    rope = model.settings.layout.rope
    if rope.factor_follows_length:
        factor = rope.parameters(rope.context).factor
        warn(f"the export holds one factor, {factor:g}, at every length. --factor sets another.")


def _stated_length(config: dict[str, Any], s: ModelSettings, origin: Origin | None) -> dict[str, Any]:
    """While a pretrained model has its source's RoPE, and is tuned no longer, it states the same length."""
    stated = meant = config["max_position_embeddings"]
    source = origin.rope if origin else None
    # To `dynamic` the length is no mere statement: it sets the angles.
    if source and s.context <= source["context"] and s.rope_scaling != "dynamic":
        has_same_rope = all(config[key] == source[key] for key in ("rope_theta", "rope_scaling"))
        if has_same_rope:
            stated, meant = source["max_position_embeddings"], source["context"]
    if stated == meant and (config["model_type"], stated) in CARD_LENGTHS:
        return {"max_position_embeddings": stated, EXACT_LENGTH: True}
    return {"max_position_embeddings": stated}


@torch.no_grad()
def _plain_weights(model: Transformer) -> dict[str, Tensor]:
    """The weights of a model that computes the same with a plain token table and pairs in halves."""
    s, weights = model.settings, named_views(model)
    if s.embedding_norm or s.token_scale != 1:
        weights[HEAD] = model.output_weight  # a tied output layer keeps the table as it was
        weights[TOKENS] = model.token_vectors(torch.arange(len(model.tokens), device=model.tokens.device))
    if s.rope_pairing == "adjacent":
        weights |= {name: _in_halves(w, s.head_size) for name, w in weights.items() if name.endswith(ROTATED)}
    return {name: weight.detach().float().cpu().contiguous() for name, weight in weights.items()}


def _in_halves(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder each head's rows as 0, 2, 4, ..., 1, 3, 5, ... Done to both q and k, it leaves q·k alone."""
    return weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A hidden folder to write in. What it holds appears at `out` only once all of it is written."""
    existed = out.exists()
    require_empty(out)
    partial = (out if existed else out.parent) / f".{out.name}.{os.getpid()}.partial"
    for left in partial.parent.glob(
        f".{glob.escape(out.name)}.[0-9]*.partial"
    ):  # by an export that was killed
        if (pid := left.suffixes[-2][1:]).isdigit() and (left == partial or not psutil.pid_exists(int(pid))):
            shutil.rmtree(left, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if existed:  # it may be a mount point or the working directory, so it is filled and not replaced
            for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(out / file.name)  # nothing loads until config.json arrives, last
        else:
            partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
