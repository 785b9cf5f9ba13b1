"""A checkpoint as one of our own models where it can be, and otherwise through transformers."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from minigpt.config import ModelSettings
from minigpt.data.tokenizer import Origin, Tokenizer
from minigpt.errors import UserError
from minigpt.hf import foreign
from minigpt.hf.architecture import HEAD, TOKENS, NotNative, named_views, parse_config, read_settings
from minigpt.hf.repository import Repository, Shards, read_json
from minigpt.hf.tokenizer import read_origin, read_tokenizer
from minigpt.model.transformer import Transformer

SLOW_TO_DRAW = 200_000_000  # parameters
MISMATCH = "config.json does not describe these weights: download or save the model again."


def load(source: str) -> tuple[Transformer, Tokenizer]:
    """The model in a folder or under a hub id: in float32, on the CPU, in evaluation mode."""
    try:
        repository = Repository(source)
        path, values = _config(repository)
        # The weights come last, so that a refusal costs no long download.
        try:
            settings = read_settings(config := parse_config(values))
        except NotNative as reason:
            vocab_size = foreign.read_config(values, str(reason)).get_text_config().vocab_size
            tokenizer = read_tokenizer(repository, values, vocab_size)
            Shards(repository)  # fetches and checks them
            return cast(Transformer, foreign.build(path.parent)), tokenizer
        foreign.require_room(settings.trunk_parameters(config.vocab_size))
        tokenizer = read_tokenizer(repository, values, config.vocab_size)
        return _build(settings, config.vocab_size, Shards(repository)), tokenizer
    except UserError as error:
        raise UserError(f"cannot load hf:{source}: {error}") from error


def tokenizer_of(source: str, vocab_size: int) -> Tokenizer:
    repository = Repository(source)
    return read_tokenizer(repository, _config(repository)[1], vocab_size)


def _config(repository: Repository) -> tuple[Path, dict[str, Any]]:
    if (path := repository.find("config.json")) is None:
        raise UserError("it has no config.json. Name a model as transformers' save_pretrained writes it.")
    values = read_json(path)
    if "format_version" in values and not values.get("model_type"):
        raise UserError("it is a minigpt run folder. Name it without hf:.")
    return path, values


def origin_of(source: str) -> Origin | None:
    repository = Repository(source)
    return read_origin(repository, read_json(path)) if (path := repository.find("config.json")) else None


def _build(settings: ModelSettings, vocab_size: int, shards: Shards) -> Transformer:
    # Older files also store RoPE's frequencies, which follow from config.json.
    stored = {name for name in shards.files if not name.endswith("rotary_emb.inv_freq")}
    if settings.tie_embeddings and {HEAD, TOKENS} <= stored:
        if torch.equal(shards.read(HEAD), shards.read(TOKENS)):
            stored.remove(HEAD)
        else:  # like transformers, believe the weights
            settings = replace(settings, tie_embeddings=False)

    # The meta device draws no random weights, but its first use takes seconds.
    with torch.device("meta" if settings.trunk_parameters(vocab_size) > SLOW_TO_DRAW else "cpu"):
        model = Transformer(settings, vocab_size)
    views = named_views(model.to_empty(device="cpu").float())
    if settings.tie_embeddings and HEAD in stored:  # the one table may be stored under either name
        views[HEAD] = views.pop(TOKENS)

    if missing := views.keys() - stored:
        raise UserError(f"the tensor {min(missing)} is missing. {MISMATCH}")
    if extra := stored - views.keys():
        raise UserError(f"the tensor {min(extra)} has no place in the model. {MISMATCH}")
    for name, view in views.items():
        tensor = shards.read(name)
        if tensor.shape != view.shape:
            raise UserError(f"{name} has the shape {list(tensor.shape)}, not {list(view.shape)}. {MISMATCH}")
        view.copy_(tensor)
    return model.eval()
