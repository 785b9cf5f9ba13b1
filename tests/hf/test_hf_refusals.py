import json
import subprocess
import sys

import pytest
import torch
from hf_reference import LONG, edit_config, their_model
from safetensors.torch import load_file, save_file

from minigpt import hf
from minigpt.support.errors import UserError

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
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer.types"),
        ({"model_type": None}, "architecture is not stated"),
        ({"model_type": None, "format_version": 1}, "without hf:"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"is_causal": False}, "both directions"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"rope_scaling": {"type": "su"}}, "RoPE type is su"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"hidden_size": "wide"}, "hidden_size.*'wide'"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "GB of memory"),
    ],
    ids=str,
)
def test_config_json_alone_is_enough_to_refuse(tmp_path, model, changes, reason):
    model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert_refused(tmp_path, reason)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta"),
        (
            {"rope_scaling": {"type": "longrope", "long_factor": LONG, "short_factor": [1, 2]}},
            "cannot run it",
        ),
        ({"num_key_value_heads": 3}, "k_proj.weight has the shape"),
    ],
    ids=str,
)
def test_a_config_that_transformers_cannot_run(tmp_path, model, changes, reason):
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert_refused(tmp_path, reason)


@pytest.mark.parametrize("beside_its_base", [False, True])
def test_an_adapter_must_be_merged(tmp_path, model, beside_its_base):
    if beside_its_base:
        model.save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert_refused(tmp_path, "adapter.*merge_and_unload")


@pytest.mark.parametrize("named_in", [INDEX, "config.json"])
def test_a_pickle_is_not_opened_even_if_another_file_names_it(tmp_path, model, named_in):
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "adapter_model.bin")
    if named_in == INDEX:
        weight_map = dict.fromkeys(model.state_dict(), "adapter_model.bin")
        (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    else:
        edit_config(tmp_path, transformers_weights="adapter_model.bin")
    assert_refused(tmp_path, "pickles")


def test_the_memory_needed_is_four_bytes_a_parameter(tmp_path, model, monkeypatch):
    model.save_pretrained(tmp_path)
    needed = 4 * model.num_parameters()
    monkeypatch.setattr("minigpt.support.devices.free_memory", lambda device: needed)
    hf.load(str(tmp_path))
    monkeypatch.setattr("minigpt.support.devices.free_memory", lambda device: 0.99 * needed)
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
    assert_refused(tmp_path, f"{name} is (missing or )?damaged.*Delete it")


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
        ("model.norm.weight", torch.ones(1), "has the shape"),
        ("model.norm.weight", torch.ones(48, dtype=torch.int8), "is quantised"),
    ],
)
def test_weights_that_config_json_does_not_describe(tmp_path, model, name, tensor, reason):
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors") | {name: tensor}
    save_file({k: v for k, v in weights.items() if v is not None}, tmp_path / "model.safetensors")
    assert_refused(tmp_path, f"{name} {reason}")


def test_a_run_is_loaded_without_importing_transformers(rope_run):
    program = "import sys, minigpt; minigpt.load(sys.argv[1]); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, rope_run], check=True)
