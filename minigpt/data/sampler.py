"""Which windows of text make up each batch.

A batch is a pure function of the seed and the step. So there is no state to save, every position scheme
sees the same batches, and several processes can each take their own rows of one batch.
"""

import hashlib

import numpy as np


def batch(tokens: np.ndarray, context: int, seed: int, samples: range) -> np.ndarray:
    """Cut out tokens [samples, context + 1]. Samples are numbered from the start of the run.

    An epoch cuts the text into windows from a fresh offset, and visits each once in a fresh order.
    """
    targets = len(tokens) - 1
    windows = max(1, targets // context - 1)  # one is given up, as room for the offset
    rows = []
    for sample in samples:
        epoch, turn = divmod(sample, windows)
        offset = _hash(seed, epoch) % (targets - windows * context + 1)
        start = offset + context * shuffled(turn, windows, key=_hash(seed, epoch, "order"))
        rows.append(tokens[start : start + context + 1])
    return np.stack(rows).astype(np.int64)


def shuffled(index: int, count: int, key: int) -> int:
    """Find entry `index` of the random permutation of range(count) that `key` picks, without storing it.

    This is a Feistel network. The index is two digits, and each stage mixes a hash of one into the other.
    A stage can be undone, so no two indices give the same result.
    """
    base = 1 << (count.bit_length() + 1) // 2  # a power of two, in which `count` has at most two digits
    while True:
        left, right = divmod(index, base)
        for stage in range(4):
            left, right = right, left ^ _hash(key, stage, right) % base
        index = left * base + right
        if index < count:  # two digits can exceed the range, and such an index is shuffled again
            return index


def _hash(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
