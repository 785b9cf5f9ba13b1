"""Attention with biases, windows or several bands, in memory that grows linearly with the length.

Tensors are [batch, tokens, heads, head_dim]. With a cache, the queries are the last of the keys' tokens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minigpt.kernels import QUERY_BLOCK, accelerated
from minigpt.kernels.sdpa import attention_and_log_sum, gives_log_sums, masked_attention, merged
from minigpt.model.cache import LayerCache
from minigpt.positions.checks import require_shape
from minigpt.positions.layers import bands_by_layer
from minigpt.positions.layout import Layout
from minigpt.positions.rope import Rotation
from minigpt.positions.scheme import Band, Keep, Scheme, Scores, overrides
from minigpt.support.errors import UserError

GPU_SCORES = 2**20  # in one head's block. A GPU wants few, large ones


class Operands(NamedTuple):
    """All that one softmax over several bands needs. Each band has its own rotation of q and of k."""

    queries: list[Tensor]
    keys: list[Tensor]
    v: Tensor
    bands: list[Band]
    key_bias: Tensor | None = None  # as in `Scores`
    score_mod: Callable[[Tensor, slice, slice], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Banded:
    """A layer's plan, where a rotation is not all of it."""

    bands: list[Band]
    content_scores: Callable[[Tensor, Tensor, Tensor, Keep], Scores] | None = None

    def at(self, tokens: slice) -> "Banded":
        return Banded([band.at(tokens) for band in self.bands], self.content_scores)

    def attend(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache | None) -> Tensor:
        mixed = banded_attention(self.operands(x, q, k, v, cache))
        return mixed if mixed.shape[-1] == v.shape[-1] else mixed[..., : v.shape[-1]]

    def operands(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache | None) -> Operands:
        keep: Keep = cache.extend if cache else lambda name, new: new
        key_bias, score_mod, head_dim = None, None, v.shape[-1]
        if self.content_scores:
            scores = self.content_scores(x, q, k, lambda name, new: keep(f"scheme {name}", new))
            q, k, key_bias, score_mod = _checked(scores, q, k, earlier=cache.start if cache else 0)
        queries = [band.query.rotate(q) if band.query else q for band in self.bands]
        keys = [band.key.rotate(k) if band.key else k for band in self.bands]
        v = self.bands[0].value.rotate(v) if self.bands[0].value else v
        if q.shape[-1] != head_dim:  # attention wants one width, and divides the scores by its root
            width = max(q.shape[-1], head_dim)
            v, *keys = (F.pad(t, (0, width - t.shape[-1])) for t in (v, *keys))
            queries = [F.pad(t, (0, width - t.shape[-1])) * math.sqrt(width / head_dim) for t in queries]
        keys = [keep(f"k{number}", key) for number, key in enumerate(keys)]
        return Operands(queries, keys, keep("v", v), self.bands, key_bias, score_mod)


LayerPlan = Rotation | Banded | None


def needs_bands(scheme: Scheme, layout: Layout) -> bool:
    """Whether a layer does more with positions than the scheme's `rotation`."""
    rope, hooks = layout.rope, ("bias", "bands", "layer_bands", "content_scores")
    varied = layout.window or layout.nope_every or rope.values or str(rope.scaling) != "none"
    return bool(varied) or any(overrides(scheme, hook) for hook in hooks)


def plan_bands(scheme: Scheme, layout: Layout, positions: Tensor, length: int) -> list[LayerPlan]:
    by_layer = bands_by_layer(scheme, layout, positions, length)
    if overrides(scheme, "content_scores"):
        return [Banded(bands, partial(scheme.content_scores, layer)) for layer, bands in enumerate(by_layer)]
    plans = {id(bands): _simplest(bands) for bands in by_layer}
    return [plans[id(bands)] for bands in by_layer]


def as_banded(plan: LayerPlan) -> Banded:
    return plan if isinstance(plan, Banded) else Banded([Band(plan, plan)])


def _simplest(bands: list[Band]) -> LayerPlan:
    """Other frequencies, or a layer with no window, need nothing but the core's own attention."""
    first, rotation = bands[0], bands[0].query
    only_turns = first.bias is None and first.damping is None and first == Band(rotation, rotation)
    return rotation if len(bands) == 1 and only_turns else Banded(bands)


def _checked(scores: Scores, q: Tensor, k: Tensor, earlier: int) -> Scores:
    if not isinstance(scores, Scores):
        raise UserError(
            f"the scheme's `content_scores` gave {type(scores).__name__}, where Scores is needed."
        )
    (batch, tokens, heads, _), width = q.shape, scores.q.shape[-1]
    require_shape("content_scores", scores.q, (batch, tokens, heads, width))
    require_shape("content_scores", scores.k, (*k.shape[:3], width))
    if scores.key_bias is not None:
        require_shape("content_scores", scores.key_bias, (batch, earlier + tokens, heads))
    return scores._replace(q=scores.q.to(q.dtype), k=scores.k.to(k.dtype))


@accelerated
def banded_attention(o: Operands) -> Tensor:
    """A block of queries at a time, and only over the keys that it can see."""
    count, attend = o.queries[0].shape[1], _attend_block
    size = max(QUERY_BLOCK, GPU_SCORES // o.v.shape[1]) if o.v.is_cuda else QUERY_BLOCK
    if count <= size:
        return attend(o, slice(0, count))
    if torch.is_grad_enabled():  # the backward pass makes each block's scores again
        attend = partial(checkpoint, _attend_block, use_reentrant=False)
    return torch.cat([attend(o, rows) for rows in query_blocks(count, size)], dim=1)


def query_blocks(count: int, size: int = QUERY_BLOCK) -> list[slice]:
    return [slice(at, min(count, at + size)) for at in range(0, count, size)]


def attention_weights(o: Operands, rows: slice) -> Tensor:
    """[batch, heads, these queries, keys up to the last of them]"""
    total = o.v.shape[1] - o.queries[0].shape[1] + rows.stop
    with torch.autocast(o.v.device.type, enabled=False):
        parts = [F.pad(part, (seen.start, total - seen.stop)) for seen, part in _weights(o, rows)]
    return sum(parts[1:], parts[0])


class Sight(NamedTuple):
    """What a block of queries sees in one band. q, k and v are [batch, heads, tokens, head_dim]."""

    seen: slice
    q: Tensor
    k: Tensor
    v: Tensor
    offset: Tensor  # [batch or 1, heads or 1, queries, keys]: each score's biases, or −∞ outside the band


def _sights(o: Operands, rows: slice, dtype: torch.dtype) -> Iterator[Sight]:
    first, total = (o.v.shape[1] - o.queries[0].shape[1] + row for row in (rows.start, rows.stop))  # places
    for q, k, band in zip(o.queries, o.keys, o.bands, strict=True):
        oldest = min(total, band.since if band.stop is None else max(band.since, first - band.stop + 1))
        end = max(oldest, min(total - band.start, total if band.until is None else band.until))
        # Each row of the offsets is the one above it, moved by a key. So all are windows on one line.
        behind = torch.arange(total - 1 - oldest, first - end, -1, device=k.device)
        line = (
            k.new_zeros(1, 1) if band.bias is None else band.bias[:, behind.clamp(0, band.bias.shape[1] - 1)]
        )
        line = line.to(dtype).where((behind >= band.start) & (behind < (band.stop or total)), -math.inf)
        upwards = torch.arange(total - first - 1, -1, -1, device=k.device)  # `flip` is far slower
        offset = line.unfold(1, end - oldest, 1).index_select(1, upwards)[None]
        if o.key_bias is not None:  # minus the query's own, in two parts, so that large ones lose nothing
            exact = o.key_bias[:, oldest:end].mT.contiguous()[:, :, None]
            rough, own = exact.to(dtype), o.key_bias[:, first:total].mT.contiguous()[..., None].to(dtype)
            offset = (rough - own).add_((exact - rough).to(dtype)).add_(offset)
        seen = slice(oldest, end)
        q, k, v = (x.transpose(1, 2).to(dtype) for x in (q[:, rows], k[:, seen], o.v[:, seen]))
        yield Sight(seen, q, k, v, offset)


def _attend_block(o: Operands, rows: slice) -> Tensor:
    """Scores are never rounded to bf16, and nor are biases. That would handicap these schemes alone."""
    has_biases = o.key_bias is not None or any(band.bias is not None for band in o.bands)
    dtype, dampings = _at_least_fp32(o.v) if has_biases else o.v.dtype, [band.damping for band in o.bands]
    with torch.autocast(o.v.device.type, enabled=False):
        if not o.score_mod and len(o.bands) == 1 and dampings[0] is None:
            mixed = masked_attention(*next(_sights(o, rows, dtype))[1:])
        elif not o.score_mod and gives_log_sums(o.v):
            sights = zip(_sights(o, rows, dtype), dampings, strict=True)
            parts = [(*attention_and_log_sum(*s[1:]), d) for s, d in sights if s.offset.numel()]
            mixed = merged([(out, log_sum if d is None else log_sum / d[rows]) for out, log_sum, d in parts])
        else:
            v, (batch, _, heads, width) = o.v.transpose(1, 2), o.queries[0].shape
            mixes = [_by_key_head(w.to(v.dtype), v) @ v[:, :, seen] for seen, w in _weights(o, rows)]
            mixed = sum(mixes[1:], mixes[0]).view(batch, heads, -1, width)
    return mixed.transpose(1, 2).to(o.v.dtype)


def _weights(o: Operands, rows: slice) -> list[tuple[slice, Tensor]]:
    """The definition. For each band, the keys that these queries can see in it, and their weights."""
    sights, scores = list(_sights(o, rows, _at_least_fp32(o.v))), []
    for (seen, q, k, _, offset), band in zip(sights, o.bands, strict=True):
        score = (_by_key_head(q, k) / math.sqrt(q.shape[-1]) @ k.mT).view(*q.shape[:3], k.shape[2]) + offset
        if o.score_mod is not None:
            changed = o.score_mod(score, rows, seen)
            require_shape("score_mod", changed, score.shape)
            score = changed.masked_fill(score == -math.inf, -math.inf)
        if band.damping is not None:
            log_sum = score.clamp(min=-1e30).logsumexp(dim=-1, keepdim=True)  # finite even with no key
            score = score + log_sum * (1 / band.damping[rows, None] - 1)
        scores.append(score)
    weights = (torch.cat(scores, dim=-1) if len(scores) > 1 else scores[0]).softmax(dim=-1)
    parts = weights.split([score.shape[-1] for score in scores], dim=-1) if len(scores) > 1 else [weights]
    return [(sight.seen, part) for sight, part in zip(sights, parts, strict=True)]


def _at_least_fp32(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _by_key_head(x: Tensor, shared: Tensor) -> Tensor:
    """[batch, key heads, rows, width], with the heads that share a key one below another."""
    batch, heads, count, width = x.shape
    return x.reshape(batch, shared.shape[1], heads // shared.shape[1] * count, width)
