"""The speed of the model: a training pass, long sequences, and decoding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.bench import Figures, models
from minigpt.kernels.products import precision
from minigpt.model.banded import as_banded
from minigpt.model.generation import sample
from minigpt.model.transformer import Transformer
from minigpt.settings import ModelSettings, Settings
from minigpt.support.timing import interleaved
from minigpt.training.gradients import SummedLoss
from minigpt.training.hardware import settled_precision

Contestants = dict[str, Callable[[], Any]]
BATCH = 8
# A model's settings and vocabulary. That of a GPU is gpt2-124m.
CPU_MODEL = ModelSettings(layers=4, dim=128, heads=4, mlp_dim=352, context=256), 2048
GPU_MODEL = ModelSettings(layers=12, dim=768, heads=12, context=1024, tie_embeddings=True), 50_257
# The rows, depth and columns of bare matrix products, and how often each is repeated. They last about as long
# as a pass, so that noise reaches both alike.
CPU_PRODUCTS = [(1024, 1024, 1024, 7), (2048, 2048, 512, 4), (2048, 128, 704, 43)]
GPU_PRODUCTS = [(4096, 4096, 4096, 50)]
QWEN = "transformers Qwen3"


def step(device: torch.device, compiled: bool = True, rounds: int = 30) -> Figures:
    """One forward and backward pass, beside the peers. The limit is the quickest bare matrix product."""
    (shape, vocab), sizes = GPU_MODEL, GPU_PRODUCTS
    precisions = {settled_precision(Settings(), device)}
    if device.type == "cpu":
        (shape, vocab), sizes = CPU_MODEL, CPU_PRODUCTS
        precisions.add("fp32")
    ids = torch.randint(vocab, (BATCH, shape.context + 1), device=device)
    inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    def ours(bf16: bool, pos: str = "rope", compiles: bool = False) -> Callable[[], None]:
        model = Transformer(shape.replace(pos=pos), vocab).to(device)
        summed_loss = SummedLoss(model, compiles)
        loss = precision(device, bf16)(
            lambda: summed_loss(inputs, targets, shape.context, False)[0] / targets.numel()
        )
        return partial(_forward_and_backward, model, loss)

    def peer(bf16: bool, model: nn.Module, compiles: bool) -> Callable[[], None]:
        def loss() -> Tensor:
            output = model(inputs)
            return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), targets.flatten())

        autocast = torch.autocast(device.type, torch.bfloat16, enabled=bf16)
        return partial(
            _forward_and_backward, model.to(device), autocast(torch.compile(loss, disable=not compiles))
        )

    # Each weight of a matrix, and each key that a query sees, costs two operations forward and four backward.
    weights = shape.replace(tie_embeddings=True).trunk_parameters(vocab)
    operations = 6 * targets.numel() * (weights + shape.layers * shape.dim * shape.context)
    figures = {}
    for name in sorted(precisions, reverse=True):
        bf16 = name == "bf16"
        passes: Contestants = {"minigpt": ours(bf16)}
        peers = {QWEN: models.qwen3(shape, vocab, use_cache=False)}
        if device.type == "cpu":
            passes["minigpt, plain torch"] = patch("minigpt.kernels.ENABLED", False)(ours(bf16))
            peers["x-transformers"] = models.x_transformer(shape, vocab)
        else:
            passes["minigpt, alibi"] = ours(bf16, "alibi")
            passes["minigpt, t5"] = ours(bf16, "t5")
            if compiled:
                passes["minigpt, compiled"] = ours(bf16, compiles=True)
        for library, model in peers.items():
            passes[library] = peer(bf16, model, compiles=False)
            if compiled:
                passes[f"{library}, compiled"] = peer(bf16, model, compiles=True)

        products = list(_products(sizes, device, bf16))
        seconds = _timed(passes | {label: work for label, work, _ in products}, device, rounds)
        limit = max(count / seconds[label] for label, _, count in products)
        for row in passes:
            figures[f"{row}, {name}"] = {
                "ms": 1000 * seconds[row],
                "relative to minigpt": seconds[row] / seconds["minigpt"],
                "GFLOP/s": operations / seconds[row] / 1e9,
                "% of the limit": 100 * operations / seconds[row] / limit,
            }
    return figures


def _forward_and_backward(model: nn.Module, loss: Callable[[], Tensor]) -> None:
    model.zero_grad()
    loss().backward()


def _products(
    sizes: list[tuple[int, int, int, int]], device: torch.device, bf16: bool
) -> Iterator[tuple[str, Callable[[], None], int]]:
    """Yield the name, the work and the operations of each bare product, in each library that torch has."""

    def multiply(x: Tensor, weight: Tensor, times: int) -> None:
        for _ in range(times):
            F.linear(x, weight)

    dtype = torch.bfloat16 if bf16 else torch.float32
    for rows, depth, columns, times in sizes:
        x = torch.randn(rows, depth, device=device, dtype=dtype)
        weight = torch.randn(columns, depth, device=device, dtype=dtype)
        operations = 2 * rows * depth * columns * times
        yield f"{x.shape}", partial(multiply, x, weight, times), operations
        if x.is_cpu and not bf16 and torch.backends.mkldnn.is_available():  # on AMD, oneDNN beats MKL
            yield f"{x.shape} oneDNN", partial(multiply, x.to_mkldnn(), weight.to_mkldnn(), times), operations


def _timed(contestants: Contestants, device: torch.device, rounds: int) -> dict[str, float]:
    """The median seconds of each contestant. A GPU works on after a call has returned, so it is awaited."""

    def awaited(work: Callable[[], object]) -> None:
        work()
        torch.get_device_module(device).synchronize()

    return interleaved({name: partial(awaited, work) for name, work in contestants.items()}, rounds)


@torch.inference_mode()
def attention(device: torch.device, length: int = 8192, rounds: int = 5) -> Figures:
    """What each scheme and scaling costs at 8,192 tokens: the whole pass, and one layer's attention alone."""
    shape = ModelSettings()
    positions = torch.arange(length, device=device)
    q, k, v = torch.randn(3, 1, length, shape.heads, shape.head_size, device=device)
    passes: Contestants = {}
    layers: Contestants = {}
    for name, model in models.variants(length).items():
        passes[name] = partial(model.to(device).hidden, torch.zeros_like(positions)[None])
        plan = as_banded(model.plan(positions, length)[0])
        layers[name] = partial(plan.attend, q.flatten(-2), q, k, v, None)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    layers["torch"] = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    whole = _timed(passes, device, rounds)
    alone = _timed(layers, device, 2 * rounds)
    return {
        name: {
            "pass, ms": 1000 * whole[name],
            "relative to rope": whole[name] / whole["rope"],
            "attention, relative to torch's": alone[name] / alone["torch"],
        }
        for name in passes
    }


def decode(device: torch.device, tokens: int = 256, rounds: int = 7) -> Figures:
    """Greedy decoding of 256 tokens after a prompt of 256, beside transformers' `generate`."""
    prompt = list(range(tokens))

    def continuation(model: Transformer) -> list[int]:
        return list(sample(model, prompt, tokens))

    qwen = models.qwen3(ModelSettings(), models.VOCAB, use_cache=True).eval().to(device)
    contestants: Contestants = {
        QWEN: partial(
            qwen.generate, torch.tensor([prompt], device=device), max_new_tokens=tokens, do_sample=False
        )
    }
    for name, model in models.variants(2 * tokens).items():
        contestants[name] = partial(continuation, model.to(device))
    seconds = interleaved(contestants, rounds)
    return {
        name: {"tokens per second": tokens / taken, "relative to transformers": seconds[QWEN] / taken}
        for name, taken in seconds.items()
    }
