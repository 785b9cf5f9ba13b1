"""Small random models, and what transformers computes from a folder."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from minigpt.model.transformer import Transformer
from minigpt.settings import ModelSettings

TRAINED = 64
LENGTHS = (48, TRAINED, TRAINED + 1, 200)  # rising, because dynamic RoPE in transformers keeps state
VOCAB = 300
TOLERANCE = 1e-4
VISIBLE = 100 * TOLERANCE
SLIDING, FULL = "sliding_attention", "full_attention"
SHORT = [1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7]
LONG = [1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5]


@torch.no_grad()
def randomised(model):
    """The usual small weights and unit gains give nearly uniform attention, which hides a wrong angle."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(1 + 0.3 * noise if weight.ndim == 1 else noise / weight.shape[1] ** 0.5)
    return model.eval()


def our_model(vocab_size=VOCAB, **settings):
    shape = {"layers": 2, "dim": 48, "heads": 4, "kv_heads": 2, "head_dim": 16, "context": TRAINED}
    return randomised(Transformer(ModelSettings(**shape | settings), vocab_size))


def their_model(family="llama", **settings):
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": TRAINED,
    }
    return randomised(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | settings)))


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


@torch.no_grad()
def logits(model):
    """For sequences inside, at and past the training length, end to end."""
    ids = torch.randint(256, (2, max(LENGTHS)), generator=torch.Generator().manual_seed(1))
    outputs = [model(ids[:, :length]) for length in LENGTHS]
    return torch.cat([getattr(output, "logits", output) for output in outputs], dim=1)


def transformers_logits(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return logits(model)


def gap(model, expected):
    return (logits(model) - expected).abs().max().item()
