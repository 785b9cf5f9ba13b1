"""One of our models as a folder that transformers loads with no custom code."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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
from minigpt.support.files import write_atomically, write_json
from minigpt.support.lock import require_empty


def export(model: Transformer, tokenizer: Tokenizer, out: Path) -> None:
    """Write the model, with the RoPE scaling that it has now, as the plainest family that can hold it."""
    weights = _plain_weights(model)
    config = write_config(model.settings, len(model.tokens), tied=HEAD not in weights)
    _state_length(config, model.settings, tokenizer.origin)
    files = token_files(tokenizer, config["model_type"], adds_start=model.start_id is not None)
    try:
        with _filling(out) as folder:
            for name, text in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                write_atomically(folder / name, text)
            write_json(folder / "config.json", config | token_ids(tokenizer, folder))
            save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
            shutil.copymode(folder / "config.json", folder / WEIGHTS)  # safetensors makes it private
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {out}: {reason}. Choose another --out.") from error
    rope = model.settings.layout.rope
    if rope.factor_follows_length:
        factor = rope.parameters(rope.context).factor
        warn(f"the export holds one factor, {factor:g}, at every length. --factor sets another.")


def _state_length(config: dict[str, Any], s: ModelSettings, origin: Origin | None) -> None:
    """Settle the `max_position_embeddings` of `config`, in place.

    A model that began as a pretrained one states the same length as that source, as long as it has the
    same RoPE and was not tuned at a greater length.
    """
    # `stated` goes in the file, and `meant` is the context that loading the file should give.
    stated = meant = config["max_position_embeddings"]
    source = origin and origin.rope
    # Under `dynamic` the stated length sets the angles, so it must stay.
    if source and s.context <= source["context"] and s.rope_scaling != "dynamic":
        has_same_rope = all(config[key] == source[key] for key in ("rope_theta", "rope_scaling"))
        if has_same_rope:
            stated, meant = source["max_position_embeddings"], source["context"]
    config["max_position_embeddings"] = stated
    # Loading takes a length in CARD_LENGTHS to mean a shorter one, unless the file marks it as exact.
    if stated == meant and (config["model_type"], stated) in CARD_LENGTHS:
        config[EXACT_LENGTH] = True


@torch.no_grad()
def _plain_weights(model: Transformer) -> dict[str, Tensor]:
    """Return weights with which transformers computes the same as this model.

    It has no norm or scale after the token table, so those are folded into the table. Its RoPE pairs
    dimension i with i + head_dim / 2, so the rows of a model that pairs neighbours are reordered.
    """
    s = model.settings
    weights = named_views(model)
    if s.embedding_norm or s.token_scale != 1:
        weights[HEAD] = model.output_weight  # a tied output layer keeps the table as it was
        weights[TOKENS] = model.token_vectors(torch.arange(len(model.tokens), device=model.device))
    for name, weight in weights.items():
        if s.rope_pairing == "adjacent" and ("attn.q_" in name or "attn.k_" in name):
            # Each head's rows become 0, 2, 4, ..., 1, 3, 5, ... Done to both q and k, it leaves q·k alone.
            weight = weight.unflatten(0, (-1, s.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        weights[name] = weight.detach().float().cpu().contiguous()
    return weights


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """Yield a hidden folder to write in. What it holds appears in `out` only once all of it is written."""
    require_empty(out)
    for leftover in out.glob(".export.*.partial"):  # from an export that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".export.", suffix=".partial", dir=out) as hidden:
            yield Path(hidden)
            # Nothing loads until config.json arrives, so it goes last.
            for path in sorted(Path(hidden).iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(out / path.name)
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()
