"""The speed of the model: a training pass, long sequences, and decoding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.bench import models
from minigpt.bench.models import variants
from minigpt.kernels.products import precision
from minigpt.model.banded import as_banded
from minigpt.model.generation import sample
from minigpt.model.transformer import Transformer
from minigpt.settings import ModelSettings, Settings
from minigpt.support.tables import table
from minigpt.support.timing import interleaved
from minigpt.training.gradients import SummedLoss
from minigpt.training.hardware import settled_precision

SHAPE = ModelSettings(layers=4, dim=128, heads=4, mlp_dim=352, context=256, tie_embeddings=False)
VOCAB, BATCH = 2048, 8
GPU_SHAPE = ModelSettings(layers=12, dim=768, heads=12, context=1024, tie_embeddings=True)  # gpt2-124m
GPU_VOCAB = 50_257
CPU = torch.device("cpu")
Pass = tuple[nn.Module, Callable[[], Tensor]]  # a model, and its loss
PRODUCTS = [(1024, 1024, 1024), (2048, 2048, 512), (2048, 128, 704)]  # the quickest is the machine's limit
TORCH = "torch's fused attention"
PEER = "transformers Qwen3"


def step(rounds: int = 30, compiled: bool = True, device: torch.device = CPU) -> dict:
    """One forward and backward pass, beside the peers and beside bare matrix products."""
    on_cpu = device.type == "cpu"
    shape, vocab = (SHAPE, VOCAB) if on_cpu else (GPU_SHAPE, GPU_VOCAB)
    tokens = torch.randint(vocab, (BATCH, shape.context + 1), generator=torch.Generator().manual_seed(0))
    inputs, targets = tokens[:, :-1].contiguous().to(device), tokens[:, 1:].contiguous().to(device)

    def ours(pos: str = "rope", compiles: bool = False) -> Pass:
        model = Transformer(shape.replace(pos=pos), vocab).to(device)
        loss = SummedLoss(model, compiles)
        return model, lambda: loss(inputs, targets, False)[0] / targets.numel()

    def peer(model: nn.Module, **keywords: bool) -> Pass:
        def loss() -> Tensor:
            out = model(inputs, **keywords)
            return F.cross_entropy(getattr(out, "logits", out).flatten(0, 1), targets.flatten())

        return model.to(device), loss

    peers = {PEER: peer(models.qwen3(shape, vocab), use_cache=False)}
    peers |= {"x-transformers": peer(models.x_transformer(shape, vocab))} if on_cpu else {}
    peers |= {
        f"{name}, compiled": (model, torch.compile(f)) for name, (model, f) in peers.items() if compiled
    }
    own = {"minigpt": ours()} | ({} if on_cpu else {f"minigpt, {pos}": ours(pos) for pos in ("alibi", "t5")})
    own |= {"minigpt, compiled": ours(compiles=True)} if compiled and not on_cpu else {}
    best = settled_precision(Settings(), device)
    precisions: list[str] = list(dict.fromkeys(["fp32", best] if on_cpu else [best]))

    passes: dict[str, Callable[[], object]] = {}
    for name in precisions:
        contexts: Any = (
            partial(precision, device, name == "bf16"),
            partial(torch.autocast, device.type, torch.bfloat16, name == "bf16"),
        )
        for group, context in zip((own, peers), contexts, strict=True):
            passes |= {
                f"{key}, {name}": partial(_forward_and_backward, *pair, context)
                for key, pair in group.items()
            }
    if on_cpu:
        passes["minigpt, plain torch, fp32"] = patch("minigpt.kernels.ENABLED", False)(
            passes["minigpt, fp32"]
        )
    products = {name: _products(name, device) for name in precisions}
    bare = {f"{name} {key}": work for name, found in products.items() for key, work in found.items()}
    seconds = interleaved(_awaited(passes | bare, device), rounds if on_cpu else rounds // 3)

    limits = {
        name: max(found[key].flops / seconds[f"{name} {key}"] for key in found)
        for name, found in products.items()
    }
    matrices = sum(p.numel() for p in own["minigpt"][0].get_submodule("blocks").parameters() if p.dim() == 2)
    flops = targets.numel() * 6 * (matrices + vocab * shape.dim + shape.layers * shape.dim * shape.context)
    rows = {
        name: {"seconds": seconds[name], "share": flops / seconds[name] / limits[name[-4:]]}
        for name in passes
    }
    return {
        "gflops": limits[precisions[0]] / 1e9,
        "limits": limits,
        "rows": {k.removesuffix(", fp32"): v for k, v in rows.items()},
    }


def describe_step(measured: dict) -> str:
    ours = next(iter(measured["rows"].values()))["seconds"]
    rows = [
        [name, f"{1000 * row['seconds']:.0f}", f"{row['seconds'] / ours:.2f}", f"{row['share']:.0%}"]
        for name, row in measured["rows"].items()
    ]
    limits = ", ".join(f"{limit / 1e9:,.0f} GFLOP/s in {name}" for name, limit in measured["limits"].items())
    return (
        f"{table(['', 'ms', 'time relative to the first', 'share of the limit'], rows)}\nThe limit: {limits}."
    )


def _forward_and_backward(model: nn.Module, loss: Callable[[], Tensor], context: Callable[[], Any]) -> None:
    model.zero_grad()
    with context():
        found = loss()
    found.backward()


@dataclass(frozen=True)
class Product:
    """Repeated for as long as a pass lasts, so that noise reaches both alike."""

    x: Tensor
    weight: Tensor
    flops: float

    def __call__(self) -> None:
        for _ in range(round(self.flops / (2 * self.x.numel() * len(self.weight)))):
            F.linear(self.x, self.weight)


def _products(name: str, device: torch.device) -> dict[str, Product]:
    """Through each library that torch has. On AMD, oneDNN beats MKL."""
    found, dtype = {}, torch.bfloat16 if name == "bf16" else torch.float32
    for rows, depth, columns in PRODUCTS if device.type == "cpu" else [(4096, 4096, 4096)]:
        x, weight = (torch.randn(count, depth, device=device, dtype=dtype) for count in (rows, columns))
        each = 2 * rows * depth * columns
        flops = each * (round(16e9 / each) if device.type == "cpu" else 50)
        found[f"{rows} {columns}"] = Product(x, weight, flops)
        if device.type == "cpu" and name == "fp32" and torch.backends.mkldnn.is_available():
            found[f"{rows} {columns} oneDNN"] = Product(x.to_mkldnn(), weight.to_mkldnn(), flops)
    return found


def _awaited(
    contestants: Mapping[str, Callable[[], object]], device: torch.device
) -> dict[str, Callable[[], object]]:
    """A GPU works on after the call has returned."""

    def awaited(work: Callable[[], object]) -> None:
        work()
        torch.get_device_module(device).synchronize()

    return {name: partial(awaited, work) for name, work in contestants.items()}


@torch.inference_mode()
def attention(length: int = 8192, rounds: int = 5, device: torch.device = CPU) -> dict:
    """What each scheme and scaling costs at a long length: the whole pass, and attention alone."""
    s, ours = ModelSettings(), {name: model.to(device) for name, model in variants(length).items()}
    qkv = torch.randn(3, 1, length, s.heads, s.head_size, device=device)
    alone = {name: _attention(model, *qkv) for name, model in ours.items()}
    q, k, v = qkv.transpose(2, 3).contiguous()
    alone[TORCH] = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    ids = torch.zeros(1, length, dtype=torch.long, device=device)
    whole = interleaved(
        _awaited({name: partial(model.hidden, ids) for name, model in ours.items()}, device), rounds
    )
    return {"length": length, "attention": interleaved(_awaited(alone, device), 2 * rounds), "whole": whole}


def describe_attention(measured: dict) -> str:
    alone, whole = measured["attention"], measured["whole"]
    rows = [
        [
            name,
            f"{seconds / alone['rope']:.2f}",
            f"{whole[name] / whole['rope']:.2f}" if name in whole else "",
        ]
        for name, seconds in alone.items()
    ]
    heads = [
        f"attention (1 = {1000 * alone['rope']:.0f} ms)",
        f"whole pass (1 = {1000 * whole['rope']:.0f} ms)",
    ]
    return table([f"{measured['length']:,} tokens", *heads], rows)


def _attention(model: Transformer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable[[], object]:
    plan = as_banded(model.plan(torch.arange(q.shape[1], device=q.device), q.shape[1])[0])
    return partial(plan.attend, q.flatten(-2), q, k, v, None)


def decode(
    prompt_tokens: int = 256, new_tokens: int = 256, rounds: int = 7, device: torch.device = CPU
) -> dict:
    """Greedy decoding with a cache, beside transformers' `generate`."""
    prompt = list(range(prompt_tokens))

    def decode(model: Transformer) -> list[int]:
        return list(sample(model, prompt, new_tokens))

    qwen, ids = (
        models.qwen3(ModelSettings(), Settings().vocab_size).eval().to(device),
        torch.tensor([prompt], device=device),
    )
    contestants: dict[str, Callable[[], object]] = {
        PEER: partial(qwen.generate, ids, max_new_tokens=new_tokens, do_sample=False)
    }
    contestants |= {
        name: partial(decode, m.to(device)) for name, m in variants(prompt_tokens + new_tokens).items()
    }
    return {name: new_tokens / seconds for name, seconds in interleaved(contestants, rounds).items()}


def describe_decode(measured: dict) -> str:
    rows = [[name, f"{speed:,.0f}", f"{speed / measured[PEER]:.2f}"] for name, speed in measured.items()]
    return table(["", "tokens per second", "relative to transformers"], rows)
