"""A checkpoint as one of our own models where that has the same logits, and otherwise as it is."""

from typing import Any

import torch

from minigpt.data.tokenizer import Origin, Tokenizer
from minigpt.hf.architecture import named_views, read_settings, their_names
from minigpt.hf.pretrained import load_config, load_network, require_room, using_transformers
from minigpt.hf.repository import fetch_weights, find_folder
from minigpt.hf.tokenizer import read_tokenizer
from minigpt.hf.wrapped import wrapped
from minigpt.model.language_model import LanguageModel
from minigpt.model.transformer import Transformer
from minigpt.settings import ModelSettings
from minigpt.support.errors import UserError

COMPARED_TOKENS = 24
COMPARED_WINDOW = 4
TOLERANCE = 1e-3  # as a share of the largest logit


def load(source: str) -> tuple[LanguageModel, Tokenizer]:
    """The model in a folder or under a hub id: in float32, on the CPU, in evaluation mode."""
    try:
        with using_transformers():
            folder = find_folder(source)
            config = load_config(folder)
            require_room(config)
            tokenizer = read_tokenizer(source, folder, config, config.get_text_config().vocab_size)
        # The weights come last, so that a refusal costs no long download, and they show their progress.
        fetch_weights(source, folder, getattr(config, "transformers_weights", None))
        with using_transformers():
            network = load_network(folder, config)
            return _converted(network) or wrapped(network), tokenizer
    except UserError as error:
        raise UserError(f"cannot load hf:{source}: {error}") from error


def tokenizer_of(source: str, vocab_size: int) -> Tokenizer:
    with using_transformers():
        folder = find_folder(source)
        return read_tokenizer(source, folder, load_config(folder), vocab_size)


def origin_of(source: str) -> Origin | None:
    with using_transformers():
        folder = find_folder(source)
        config = load_config(folder)
        return read_tokenizer(source, folder, config, config.get_text_config().vocab_size).origin


def _converted(network: Any) -> Transformer | None:
    """Our own model with the network's weights, or None if it would compute something else."""
    settings = read_settings(network.config)
    if settings is None:
        return None
    # Like transformers, believe the weights if they hold two tables and config.json says one.
    settings = settings.replace(tie_embeddings=network.lm_head.weight is network.model.embed_tokens.weight)
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    with torch.device("meta"):
        model = Transformer(settings, network.config.vocab_size).eval()
    if shapes != {name: view.shape for name, view in named_views(model).items()}:
        return None
    model.load_state_dict(_take_weights(network, settings), assign=True)
    if not _has_same_logits(model, network):
        return None
    return model


@torch.no_grad()
def _take_weights(network: Any, settings: ModelSettings) -> dict[str, torch.Tensor]:
    """The network is left with views of our weights, so that the two models take the memory of one."""
    weights = {}
    for ours, theirs in their_names(settings).items():
        parameters = [network.get_parameter(name) for name in theirs]
        weights[ours] = torch.cat(parameters)
        views = weights[ours].split([len(parameter) for parameter in parameters])
        for parameter, view in zip(parameters, views, strict=True):
            parameter.data = view
    return weights


@torch.no_grad()
def _has_same_logits(model: Transformer, network: Any) -> bool:
    """A window of thousands of tokens is narrowed in both models, so that a short input reaches past it."""
    ids = torch.randint(len(model.tokens), (1, COMPARED_TOKENS), generator=torch.Generator().manual_seed(0))
    window = getattr(network.config, "sliding_window", None)
    narrowed = model.with_modules()
    if model.settings.window:
        narrowed.settings = model.settings.replace(window=COMPARED_WINDOW)
    if window:
        network.config.sliding_window = COMPARED_WINDOW
    ours, theirs = narrowed(ids), network(ids, use_cache=False).logits
    if window:
        network.config.sliding_window = window
    return bool((ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max())
