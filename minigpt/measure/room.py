"""How long a window the text and the memory allow."""

from typing import Any

import numpy as np

from minigpt.support import devices


def window_bytes(model: Any, length: int) -> int:
    s = model.settings
    held = 3 * s.dim + max(5 * s.heads * s.head_size, 3 * s.mlp_size)  # for each token, within a layer
    held += length * model.floats_per_token_pair
    return 4 * held * length


def fits_in_memory(model: Any, length: int) -> bool:
    return window_bytes(model, length) <= devices.free_memory(model.tokens.device)


def require_window(model: Any, length: int, remedy: str) -> None:
    purpose = f"a window of {length:,} tokens"
    devices.require_memory(window_bytes(model, length), model.tokens.device, purpose, remedy)


def longest_inside(model: Any, document_lengths: np.ndarray | None) -> int:
    """1×, or else the longest halving of it that the documents and the memory allow."""
    length = model.settings.context
    if document_lengths is not None and document_lengths.max() < length:
        # One unusually long document would give few targets, so half of the text must have room.
        while length > 2 and document_lengths[document_lengths >= length].sum() < document_lengths.sum() / 2:
            length //= 2
    while length > 2 and not fits_in_memory(model, length):
        length //= 2
    return length
