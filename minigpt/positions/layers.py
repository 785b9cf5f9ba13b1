"""Each layer's bands: the scheme's own, under the model's scaling, windows and unrotated layers."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from minigpt.positions.remap import SINKS, FarKeys, Window
from minigpt.positions.rope import Rope, Rotation
from minigpt.positions.scalings import RopeSettings, Scaling
from minigpt.positions.scheme import Band, Layout, Scheme, overrides, require_shape
from minigpt.support.errors import UserError


class LayerKind(NamedTuple):
    window: int | None
    rotates: bool
    is_scaled: bool


def layer_kinds(layout: Layout) -> list[LayerKind]:
    """As in Gemma 3, a scaling spares the windowed layers if there are global ones: they meet nothing new."""

    def every(k: int | None) -> list[bool]:
        return [k is not None and (layer + 1) % k == 0 for layer in range(layout.layers)]

    is_global = every(layout.global_every)
    return [
        LayerKind(None if wide else layout.window, not unrotated, wide or not any(is_global))
        for wide, unrotated in zip(is_global, every(layout.nope_every), strict=True)
    ]


def bands_by_layer(scheme: Scheme, layout: Layout, positions: Tensor, length: int) -> list[list[Band]]:
    """Layers of one kind share one list."""
    for_all_layers = cache(lambda: _checked("bands", scheme.bands(positions, length), scheme, length))

    def arranged(kind: LayerKind, own: list[Band] | None = None) -> list[Band]:
        rope = layout.rope if kind.is_scaled else replace(layout.rope, scaling=Scaling())
        r, scaling = rope.parameters(length), rope.scaling
        remap = scaling.method.function(r, **scaling.options) if scaling.method.remaps else None
        if scheme.takes_scalings and (kind.rotates or scaling.logn or isinstance(remap, FarKeys)):
            bands = _rope_bands(cast(Rope, scheme), rope, remap, kind.rotates, positions, length)
        else:
            bands = own or for_all_layers()
            bands = bands if kind.rotates else [replace(b, query=None, key=None, value=None) for b in bands]
        if isinstance(remap, Window):
            bands = _windowed(bands, remap, len(positions))
        if kind.window:
            bands = _windowed(bands, Window(kind.window), len(positions))
        if scaling.logn:  # the n-th query grows by max(1, log_L n), so more keys do not blur its attention
            gain = ((positions + 1).log() / math.log(rope.train_length)).clamp(min=1)[:, None]
            bands = [replace(b, query=b.query and _times(b.query, gain)) for b in bands]
        return bands

    shared, found = cache(arranged), []
    for layer, kind in enumerate(layer_kinds(layout)):
        own = scheme.layer_bands(layer, positions, length)
        found.append(
            shared(kind) if own is None else arranged(kind, _checked("layer_bands", own, scheme, length))
        )
    return found


def _rope_bands(
    scheme: Rope,
    rope: RopeSettings,
    far: FarKeys | Window | None,
    rotates: bool,
    positions: Tensor,
    length: int,
) -> list[Band]:
    frequencies, amplitude = rope.scaling.frequencies(rope.parameters(length))
    if not rotates:  # a rotation by nothing, which still carries the gains of log-n and of `tempered`
        frequencies, amplitude = 0 * frequencies, 1.0
    true = scheme.turn(positions, frequencies, amplitude)
    # An amplitude is meant to sharpen the scores, so it is left off the values.
    near = Band(true, true, value=scheme.turn(positions, frequencies) if rope.values else None)
    if not isinstance(far, FarKeys):
        return [near]

    near = replace(near, stop=far.window)
    # The mean of e^(iωΔ) over a span of b offsets is its value at their middle, times sin(ωb/2) / (ωb/2).
    fade = torch.sinc(scheme.per_pair(frequencies, positions.device) * far.blur / (2 * math.pi))
    query = _times(scheme.turn(far.query_position(positions), frequencies), fade)
    key = scheme.turn(far.key_position(positions), frequencies)
    if far.power is None:
        return [near, Band(query, key, start=far.window)]
    power = far.power(positions)  # (Σ weightᵖ)^(1/p): multiply the scores by p, and divide their log-sum
    crowd = Band(_times(query, power[:, None]), key, start=far.window, damping=power)
    if far.sink_offset is None:
        return [near, crowd]
    # Their keys are left unturned, so the query's place is the offset.
    query = _times(scheme.turn(0 * positions + far.sink_offset, frequencies), fade)
    return [near, replace(crowd, since=SINKS), Band(query, start=far.window, until=SINKS)]


def _windowed(bands: list[Band], window: Window, tokens: int) -> list[Band]:
    size, sinks, offset = window
    if tokens <= size:
        return bands
    seen = [replace(band, stop=min(band.stop or size, size)) for band in bands if band.start < size]
    for band in bands if sinks else []:
        if band.start <= offset < (band.stop or tokens):  # every query meets them as that one meets token 0
            query, key = (
                turn and turn.at(torch.full((tokens,), place, device=turn.cos.device))
                for turn, place in ((band.query, offset), (band.key, 0))
            )
            bias = None if band.bias is None else band.bias[:, offset, None].expand(-1, tokens)
            until = sinks if band.until is None else min(sinks, band.until)
            seen.append(Band(query, key, bias, start=size, since=band.since, until=until))
    return seen


def _times(rotation: Rotation, gain: Tensor) -> Rotation:  # gain: [tokens, 1] or [head_dim / 2]
    return Rotation(gain * rotation.cos, gain * rotation.sin, rotation.adjacent)


def _checked(hook: str, bands: list[Band], scheme: Scheme, length: int) -> list[Band]:
    if not isinstance(bands, list | tuple) or not bands or not all(isinstance(b, Band) for b in bands):
        raise UserError(f"the scheme's `{hook}` gave {type(bands).__name__}, where a list of Band is needed.")
    for band in bands:
        shape, needed = list(getattr(band.bias, "shape", [])), min(length, band.stop or length)
        fits = len(shape) == 2 and shape[0] in (1, scheme.layout.heads) and shape[1] >= needed
        if band.bias is not None and not fits:
            require_shape(
                hook if overrides(scheme, hook) else "bias", band.bias, (scheme.layout.heads, length)
            )
    return list(bands)
