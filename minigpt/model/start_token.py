"""A model that was trained with a start token at the head of every window is lost without one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.model.cache import Cache
from minigpt.model.language_model import LanguageModel
from minigpt.support.errors import UserError


def hidden_after_start(model: LanguageModel, ids: Tensor, cache: Cache | None) -> Tensor:
    """Return `model.hidden` of the caller's tokens, after putting the start token first where it is not."""
    if model.start_id is None or (cache and cache.plans):  # a cache that has been fed holds it already
        return model.hidden(ids, cache)
    has_start = ids[:, 0] == model.start_id
    if has_start.all():
        return model.hidden(ids, cache)
    if has_start.any():
        if cache:
            raise UserError("some rows begin with the start token and some do not. A cache needs them alike.")
        parts = [hidden_after_start(model, ids[rows], None) for rows in (~has_start, has_start)]
        return torch.cat(parts)[has_start.argsort(stable=True).argsort()]  # in the caller's order again
    if cache:
        cache.capacity += 1
    return model.hidden(F.pad(ids, (1, 0), value=model.start_id), cache)[:, 1:]
