import json
import sys

import pytest
import torch
from hf_reference import LONG, edit_config, their_model
from safetensors.torch import load_file, save_file

from minigpt import hf
from minigpt.errors import UserError

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def model():
    return their_model()


def assert_refused(source, reason):
    with pytest.raises(UserError, match=reason):
        hf.load(str(source))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "no-such-family"}, "own code is never run"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "fewer entries"),
        ({"model_type": None}, "architecture is not stated"),
        ({"model_type": None, "format_version": 1}, "without hf:"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ({"is_causal": False}, "both directions"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"rope_scaling": {"type": "su"}}, "RoPE type is su"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.5}}, "factor in config.json is 0.5"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 1, "alpha": 1000}}, "alpha.*unknown"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "full_attention.*unknown"),
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta"),
        ({"rope_scaling": {"type": "longrope", "long_factor": LONG, "short_factor": [1]}}, "8 divisors"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": -9, "mscale_all_dim": 1}}, "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "hidden_size in config.json is 'wide'"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "do not fit together"),
        ({"num_hidden_layers": 10**9}, "GB of memory"),
    ],
    ids=str,
)
def test_config_json_alone_is_enough_to_refuse(tmp_path, model, changes, reason):
    model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert_refused(tmp_path, reason)


def test_the_memory_needed_is_four_bytes_a_parameter(tmp_path, model, monkeypatch):
    model.save_pretrained(tmp_path)
    needed = 4 * model.num_parameters()
    monkeypatch.setattr("minigpt.devices.free_memory", lambda device: needed)
    hf.load(str(tmp_path))
    monkeypatch.setattr("minigpt.devices.free_memory", lambda device: 0.99 * needed)
    assert_refused(tmp_path, "GB of memory")


def test_sources_that_are_no_checkpoint(tmp_path, model):
    assert_refused(tmp_path, "no config.json")
    model.config.save_pretrained(tmp_path)
    for source in ["", "./absent", "a/b/c", "two words", tmp_path / "absent", tmp_path / "config.json"]:
        assert_refused(source, "neither a folder nor a hub id")
    (tmp_path / "pytorch_model.bin").touch()
    assert_refused(tmp_path, "pickles")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe{"])
def test_a_damaged_file_is_named(tmp_path, model, name, content):
    model.save_pretrained(tmp_path)
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path, f"{name} is unreadable")


@pytest.mark.parametrize(
    ("index", "reason"),
    [
        ({}, "no weight_map"),
        ({"weight_map": {"lm_head.weight": "absent.safetensors"}}, "absent.safetensors is missing"),
        ({"weight_map": {"lm_head.weight": "../other.safetensors"}}, "not beside it"),
    ],
)
def test_a_wrong_index(tmp_path, model, index, reason):
    model.config.save_pretrained(tmp_path)
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert_refused(tmp_path, reason)


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("lm_head.weight", None, "is missing"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "has no place"),
        ("model.norm.weight", torch.ones(1), "has the shape"),
        ("model.norm.weight", torch.ones(48, dtype=torch.int8), "is quantised"),
    ],
)
def test_weights_that_config_json_does_not_describe(tmp_path, model, name, tensor, reason):
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors") | {name: tensor}
    save_file({k: v for k, v in weights.items() if v is not None}, tmp_path / "model.safetensors")
    assert_refused(tmp_path, f"{name} {reason}")


def test_transformers_is_needed_only_for_other_architectures(tmp_path, model, monkeypatch):
    model.save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    hf.load(str(tmp_path))
    edit_config(tmp_path, hidden_act="gelu")
    assert_refused(tmp_path, "activation gelu.*pip install")
