"""Load a Hugging Face checkpoint. Here `network` is always the model of transformers.

It becomes our own `Transformer` if that gives the same logits. Otherwise wrapped.py runs it as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from minigpt.data.tokenizer import Tokenizer
from minigpt.hf.architecture import named_views, read_settings, their_names
from minigpt.hf.pretrained import load_config, load_network, require_room, using_transformers
from minigpt.hf.repository import fetch_weights, find_folder
from minigpt.hf.tokenizer import read_tokenizer
from minigpt.hf.wrapped import wrap
from minigpt.model.language_model import LanguageModel
from minigpt.model.transformer import Transformer
from minigpt.support.errors import Damaged, UserError, errors_in

COMPARED_TOKENS = 24
COMPARED_WINDOW = 4
TOLERANCE = 1e-3  # as a share of the largest logit


def load(source: str) -> tuple[LanguageModel, Tokenizer]:
    """Return the model in a folder or under a hub id: in float32, on the CPU, in evaluation mode."""
    with _loading(source):
        with using_transformers():
            folder = find_folder(source)
            config = load_config(folder)
            require_room(config)
            tokenizer = read_tokenizer(source, folder, config)
        # The weights come last, so that a refusal costs no long download. They are fetched outside
        # `using_transformers`, which would hide the progress bar.
        fetch_weights(source, folder, getattr(config, "transformers_weights", None))
        with using_transformers():
            network = load_network(folder, config)
            return _converted(network) or wrap(network), tokenizer


def tokenizer_of(source: str) -> Tokenizer:
    """Return a checkpoint's tokenizer, without reading its weights."""
    with _loading(source), using_transformers():
        folder = find_folder(source)
        return read_tokenizer(source, folder, load_config(folder))


@contextmanager
def _loading(source: str) -> Iterator[None]:
    """Name the model in any refusal, and add the remedy for a damaged file."""
    with errors_in(f"cannot load hf:{source}"):
        try:
            yield
        except Damaged as error:
            raise UserError(f"{error}. Delete it, then download or save the model again.") from error


@torch.no_grad()
def _converted(network: Any) -> Transformer | None:
    """Return our own model with the network's weights, or None if it would compute something else."""
    settings = read_settings(network.config)
    if settings is None:
        return None
    # Like transformers, believe the weights if they hold two tables and config.json says one.
    settings = settings.replace(tie_embeddings=network.lm_head.weight is network.model.embed_tokens.weight)
    with torch.device("meta"):
        model = Transformer(settings, network.config.vocab_size).eval()
    theirs = dict(network.named_parameters())
    if _shapes(theirs) != _shapes(named_views(model)):
        return None

    # The network is left with views of our weights, so that the two models take the memory of one.
    weights = {}
    for name, part_names in their_names(settings).items():
        parts = [theirs[part_name] for part_name in part_names]
        weights[name] = torch.cat(parts)
        for part, view in zip(parts, weights[name].split([len(part) for part in parts]), strict=True):
            part.data = view
    model.load_state_dict(weights, assign=True)
    if _has_same_logits(model, network):
        return model
    return None


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _has_same_logits(model: Transformer, network: Any) -> bool:
    """Compare the two models on a few random tokens.

    An attention window of thousands of tokens is narrowed in both, so that a short input reaches past it.
    """
    ids = torch.randint(len(model.tokens), (1, COMPARED_TOKENS), generator=torch.Generator().manual_seed(0))
    window = getattr(network.config, "sliding_window", None)
    narrowed = model.with_modules()  # a shallow copy, whose settings may change
    if model.settings.window:
        narrowed.settings = model.settings.replace(window=COMPARED_WINDOW)
    if window:
        network.config.sliding_window = COMPARED_WINDOW
    theirs = network(ids, use_cache=False).logits
    if window:
        network.config.sliding_window = window
    return bool((narrowed(ids) - theirs).abs().max() <= TOLERANCE * theirs.abs().max())
