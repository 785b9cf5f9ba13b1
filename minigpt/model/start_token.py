"""Putting the start token before a caller's tokens, for a model that was trained with --start-token on.

Every sequence that such a model was trained on began with that token, so it is lost without one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.model.cache import Cache
from minigpt.model.language_model import LanguageModel
from minigpt.support.errors import UserError


def hidden_after_start(model: LanguageModel, ids: Tensor, cache: Cache | None) -> Tensor:
    """Return `model.hidden` of the caller's tokens alone, with the start token put before rows that lack it.

    The added token takes up one position, and one place in the cache, whose capacity is raised for it.
    """
    if model.start_id is None or (cache and cache.plans):  # a cache that has been fed holds it already
        return model.hidden(ids, cache)
    has_start = ids[:, 0] == model.start_id
    if has_start.all():
        return model.hidden(ids, cache)
    if has_start.any():
        if cache:
            raise UserError("some rows begin with the start token and some do not. A cache needs them alike.")
        parts = [hidden_after_start(model, ids[rows], None) for rows in (~has_start, has_start)]
        order = has_start.argsort(stable=True)  # for each row of the joined parts, its row in `ids`
        return torch.cat(parts)[order.argsort()]
    if cache:
        cache.capacity += 1
    return model.hidden(F.pad(ids, (1, 0), value=model.start_id), cache)[:, 1:]
