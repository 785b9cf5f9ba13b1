"""Qwen2, Mistral and SmolLM3 in our own model, and other families through transformers."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hf_reference import (
    FULL,
    SLIDING,
    TOLERANCE,
    TRAINED,
    VISIBLE,
    VOCAB,
    edit_config,
    gap,
    logits,
    our_model,
    randomised,
    their_model,
    transformers_logits,
)
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM

import minigpt
from minigpt import hf
from minigpt.data import vocabularies
from minigpt.model.transformer import Transformer

BYTES = vocabularies.byte_tokenizer()
SMOLLM3 = {"num_hidden_layers": 4, "pad_token_id": None}
OTHERS = {
    "gpt2": {"n_positions": 200},
    "gpt_neox": {"intermediate_size": 80, "max_position_embeddings": TRAINED},
    "bloom": {},
    "gemma3_text": {
        **{
            "intermediate_size": 80,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "max_position_embeddings": TRAINED,
        },
        **{"sliding_window": 9, "layer_types": [SLIDING, FULL], "final_logit_softcapping": 2.0},
    },
}


def save(family, folder):
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 3 + (family != "gpt_neox"),
    }
    model = randomised(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | OTHERS[family]))
    )
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(BYTES.to_json(), "utf-8")
    return model


@pytest.mark.parametrize(
    ("family", "settings", "is_native"),
    [
        ("qwen2", {}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "layer_types": [SLIDING, FULL]}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, False),
        ("mistral", {"sliding_window": 9}, True),
        ("mistral", {"sliding_window": None}, True),
        ("smollm3", SMOLLM3, True),
        ("smollm3", SMOLLM3 | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, True),
        ("smollm3", SMOLLM3 | {"no_rope_layers": [1, 0, 1, 1]}, False),
        ("llama", {"attention_bias": True, "hidden_act": "gelu"}, False),
    ],
)
def test_an_import_has_the_logits_of_transformers(family, settings, is_native, tmp_path):
    their_model(family, **settings).save_pretrained(tmp_path)
    model, _ = hf.load(str(tmp_path))
    assert isinstance(model, Transformer) == is_native
    assert gap(model, transformers_logits(tmp_path)) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"qkv_bias": True, "rope_pairing": "adjacent", "rope_scaling": "yarn", "rope_factor": 4}, "qwen2"),
        ({"qkv_bias": True, "window": 9, "global_every": 2}, "qwen2"),
        ({"window": 9, "rope_scaling": "linear", "rope_factor": 2}, "mistral"),
        ({"nope_every": 2, "rope_scaling": "yarn", "rope_factor": 4}, "smollm3"),
        ({"window": 9, "global_every": 2, "nope_every": 2}, "smollm3"),
        ({"window": 9, "global_every": 2, "qk_norm": True}, "qwen3"),
    ],
)
def test_an_export_has_our_logits_there_and_back(settings, family, tmp_path):
    model = our_model(**{"qk_norm": False} | settings)
    hf.export(model, BYTES, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    assert gap(model, transformers_logits(tmp_path)) < TOLERANCE
    assert gap(hf.load(str(tmp_path))[0], logits(model)) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"nope_every": 2}, "--qk-norm with --nope-every"),
        ({"window": 9, "global_every": 2, "rope_scaling": "ntk"}, "spares"),
    ],
)
def test_what_no_format_holds_is_refused(settings, reason, tmp_path):
    with pytest.raises(minigpt.UserError, match=reason):
        hf.export(our_model(**settings), BYTES, tmp_path)


def test_a_qwen2_fine_tune_trains_its_biases(documents, tmp_path):
    hf.export(parent := our_model(qk_norm=False, qkv_bias=True), BYTES, tmp_path / "qwen")
    run = minigpt.train(init_from=f"hf:{tmp_path / 'qwen'}", data=documents, steps=2, out=tmp_path / "run")
    assert (
        0
        < (minigpt.load(run)[0].blocks[0].attention.qkv.bias - parent.blocks[0].attention.qkv.bias)
        .abs()
        .max()
        < 1e-3
    )


@pytest.mark.parametrize("family", OTHERS)
@torch.no_grad()
def test_other_families_have_their_logits_with_a_cache_too(family, tmp_path):
    reference = save(family, tmp_path)
    model, tokenizer = minigpt.load(f"hf:{tmp_path}")
    assert gap(model, logits(reference)) < TOLERANCE
    ids, cache = torch.arange(30)[None], minigpt.Cache(30)
    pieces = [model(piece, cache) for piece in ids.split([20, 1, 9], dim=1)]
    assert None not in cache.pasts.values()
    cache.rewind(20)
    pieces.append(model(ids[:, 20:], cache))
    expected = reference(ids).logits
    torch.testing.assert_close(
        torch.cat(pieces, 1), torch.cat([expected, expected[:, 20:]], 1), atol=TOLERANCE, rtol=0
    )
    assert list(minigpt.generate(model, tokenizer, "The", max_new_tokens=20))
    assert "Attention" in minigpt.inspect((model, tokenizer), "The dog").page


@pytest.mark.parametrize("family", ["gpt_neox", "gemma3_text"])
@pytest.mark.parametrize("scaling", ["linear", "dynamic", "yarn"])
def test_their_scalings_are_those_of_transformers(family, scaling, tmp_path):
    unscaled = save(family, tmp_path)
    model, _ = minigpt.load(f"hf:{tmp_path}", scaling, 4)
    rope = unscaled.config.to_dict()["rope_parameters"]
    rope.get(FULL, rope).update(
        rope_type=scaling,
        factor=4.0,
        **({"original_max_position_embeddings": TRAINED} if scaling == "yarn" else {}),
    )
    edit_config(tmp_path, rope_parameters=rope)
    expected = transformers_logits(tmp_path)
    assert (
        gap(model, expected) < TOLERANCE and gap(model, expected) < TOLERANCE
    )  # twice, as it keeps no state
    assert gap(model.scaled("none"), expected) > VISIBLE
    assert gap(minigpt.load(f"hf:{tmp_path}")[0], expected) < TOLERANCE


DEEPSEEK = {
    **{"num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": 2},
    **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DEEPSEEK_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    ("scaling", "factor", "rope"),
    [
        ("none", None, {"rope_type": "default"}),
        ("linear", 2, {"rope_type": "linear", "factor": 2.0}),
        (None, 16, DEEPSEEK_YARN | {"factor": 16.0}),
    ],
)
def test_the_softmax_scale_of_deepseek_follows_the_scaling(scaling, factor, rope, tmp_path):
    their_model("deepseek_v3", rope_parameters=dict(DEEPSEEK_YARN), **DEEPSEEK).save_pretrained(tmp_path)
    model, _ = minigpt.load(f"hf:{tmp_path}")
    own = transformers_logits(tmp_path)
    edit_config(tmp_path, rope_parameters=rope)
    assert gap(model.scaled(scaling, factor), transformers_logits(tmp_path)) < TOLERANCE
    assert gap(model, own) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings", "head_dim"), [("deepseek_v2", DEEPSEEK, 8), ("mixtral", {"head_dim": None}, 12)]
)
def test_a_scaling_reaches_complex_angles_and_an_unstated_head_size(family, settings, head_dim, tmp_path):
    their_model(family, rope_theta=500.0, **settings).save_pretrained(tmp_path)
    model, _ = minigpt.load(f"hf:{tmp_path}", "dynamic", 4)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}
    edit_config(tmp_path, rope_parameters=rope, head_dim=head_dim)
    assert gap(model, transformers_logits(tmp_path)) < TOLERANCE


def save_phi3(folder, length=TRAINED):
    lengths = {"max_position_embeddings": length, "original_max_position_embeddings": length}
    their_model("phi3", pad_token_id=0, **lengths).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(BYTES.to_json(), "utf-8")


def test_no_code_that_a_config_names_is_run(tmp_path):
    save_phi3(tmp_path)
    expected = transformers_logits(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('this must not run')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(
        tmp_path, auto_map=classes, attn_implementation="lab/kernel", _attn_implementation="lab/kernel"
    )
    assert gap(hf.load(str(tmp_path))[0], expected) < TOLERANCE


def test_train_length_reaches_the_scaling_of_phi3(tmp_path):
    """It has the weights of a Llama, for which transformers' YaRN at that length is the reference."""
    save_phi3(tmp_path / "phi3")
    phi3 = minigpt.load(f"hf:{tmp_path / 'phi3'}")
    weights = {}
    for name, weight in phi3[0].network.state_dict().items():
        if "qkv_proj" in name:
            weights |= zip((name.replace("qkv", x) for x in "qkv"), weight.split([64, 32, 32]), strict=True)
        elif "gate_up" in name:
            weights |= zip((name.replace("gate_up", x) for x in ("gate", "up")), weight.chunk(2), strict=True)
        else:
            weights[name] = weight
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    llama = their_model(rope_parameters=yarn, rms_norm_eps=1e-5)
    llama.load_state_dict(weights)

    text = ("The dog bit the man. " * 4)[:64]
    ids = torch.tensor([BYTES.start_id, *BYTES.encode(text)])
    loss = F.cross_entropy(llama(ids[None, :-1]).logits[0], ids[1:]).item()
    found = minigpt.evaluate(
        phi3, text=text, train_length=16, lengths="4x", scalings="yarn", protocol="chunks"
    )
    assert found["rows"][-1]["ppl"] == pytest.approx(math.exp(loss), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("recurrent_gemma", {"num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 80}),
        ("prophetnet", {"num_decoder_layers": 1, "num_decoder_attention_heads": 4, "decoder_ffn_dim": 80}),
    ],
)
def test_a_model_that_states_no_length_or_has_an_odd_output_layer(family, settings, tmp_path):
    config = AutoConfig.for_model(family, vocab_size=VOCAB, hidden_size=48, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert gap(hf.load(str(tmp_path))[0], transformers_logits(tmp_path)) < TOLERANCE


def test_what_they_cannot_do_is_said_by_name(documents, tmp_path):
    save("gpt_neox", tmp_path)
    source = f"hf:{tmp_path}"
    for attempt, reason in (
        (
            lambda: minigpt.evaluate(source, data=documents, scalings="rerope"),
            "does not have the scaling rerope",
        ),
        (lambda: minigpt.export(source, tmp_path / "out"), "cannot export"),
        (lambda: minigpt.train(init_from=source, out=tmp_path / "run"), "cannot fine-tune"),
    ):
        with pytest.raises(minigpt.UserError, match=reason):
            attempt()
    found = minigpt.probe(minigpt.load(source), data=documents, lengths="1x", samples=2)["probes"]
    assert [name for name in found if found[name]["applies"]] == ["order", "pairs", "recall"]
    assert "through transformers" in found["attention"]["notes"][0]


def test_an_encoder_is_not_taken_for_a_causal_model(tmp_path):
    their_model("bert").save_pretrained(tmp_path)
    with pytest.raises(minigpt.UserError, match="see later ones"):
        hf.load(str(tmp_path))


@torch.no_grad()
def test_a_sliding_perplexity_equals_a_direct_one_and_the_table_ends(tmp_path):
    reference, text = save("gpt2", tmp_path), "The dog bit the man. " * 20
    ids, nats = torch.tensor([BYTES.start_id, *BYTES.encode(text)]), 0
    for start in range(0, 301, 100):
        window = ids[start : start + 201]
        nats += F.cross_entropy(reference(window[None, :-1]).logits[0], window[1:], reduction="none")[
            100 * (start > 0) :
        ].sum()
    fits, past = minigpt.evaluate(
        minigpt.load(f"hf:{tmp_path}"), text=text, lengths=["1x", "2x"], protocol="sliding"
    )["rows"]
    assert fits["ppl"] == pytest.approx(math.exp(nats / len(text)), rel=1e-4)
    assert past["ppl"] is None and "learned positions end at 200" in past["note"]


def test_windows_get_a_start_token_if_the_tokenizer_adds_one(documents, tmp_path):
    save("gpt_neox", tmp_path)
    asked = {"data": documents, "lengths": "1x", "scalings": "none", "max_tokens": 64}
    before = minigpt.evaluate(minigpt.load(f"hf:{tmp_path}"), **asked)
    backend, start = Tokenizer.from_str(BYTES.to_json()), (BYTES.start_token, BYTES.start_id)
    backend.post_processor = processors.TemplateProcessing(single=[start[0], "$A"], special_tokens=[start])
    backend.save(str(tmp_path / "tokenizer.json"))
    after, off = (
        minigpt.evaluate(minigpt.load(f"hf:{tmp_path}"), start_token=x, **asked) for x in ("auto", "off")
    )
    assert [found["start_token"] for found in (before, after, off)] == [False, True, False]
    assert before["rows"] == off["rows"] != after["rows"]


def test_reports_and_sweeps_take_pretrained_models(rope_run, documents, blank_figures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("gpt2", tmp_path / "tiny-gpt")
    asked = {"data": f"{documents}:validation", "lengths": ["0.5x", "1x"], "max_tokens": 400}
    both = minigpt.evaluate([rope_run, "hf:tiny-gpt"], **asked, out="both")
    row = both["rows"][-1]
    cell = re.escape(f"{row['bpb']:.3f} ({row['bpb_low']:.3f} to ")
    text = (minigpt.report("both", out="report").parent / "report.md").read_text("utf-8")
    assert re.search(rf"\| hf:tiny-gpt .*{cell}", text) and re.search(
        r"\| rope .*to", text.partition("side by side")[2]
    )
    assert (minigpt.report("report", out="again").parent / "report.md").read_text("utf-8") == text

    spec = {
        "models": "hf:tiny-gpt",
        "evaluate": asked,
        "probe": {"probes": "order", "samples": 1, "data": str(documents)},
    }
    outcome = minigpt.sweep(spec, jobs=1)
    assert outcome["runs"] == outcome["failures"] == []
    assert re.search(cell, outcome.summary()) and "shuffled" in Path(outcome["report"]).read_text("utf-8")
    assert minigpt.sweep(spec, dry_run=True)["runs"][0]["state"] == "finished"
