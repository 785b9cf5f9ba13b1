"""Windowed and unrotated layers, beside the models of transformers that have them."""

import pytest
import torch
import transformers
from support import SCALINGS, VOCAB, assert_close, random_ids, random_model
from torch.utils.flop_counter import FlopCounterMode

import minigpt
from minigpt.hf.architecture import named_views

HYBRID = {"layers": 3, "window": 5, "global_every": 3, "nope_every": 3}


@pytest.mark.parametrize(
    ("family", "theirs", "ours"),
    [
        ("Mistral", {"sliding_window": 7}, {"window": 7}),
        ("SmolLM3", {"no_rope_layer_interval": 2}, {"nope_every": 2}),
        (
            "Ministral",
            {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2},
            {"window": 7, "global_every": 2},
        ),
    ],
)
def test_logits_match_transformers(family, theirs, ours, either_path):
    model = random_model(layers=4, qk_norm=False, embedding_norm=False, **ours)
    shape = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 8}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCAB, "pad_token_id": None}
    shape |= {"rope_theta": 10_000.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    config = getattr(transformers, f"{family}Config")(**shape, **theirs)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference.load_state_dict(named_views(model))
    assert_close(model(random_ids(40)), reference(random_ids(40).cpu()).logits)


@pytest.mark.parametrize("scaling", ["none", *SCALINGS])
@pytest.mark.parametrize(
    "pattern", [{"window": 4}, {"window": 4, "global_every": 2}, {"nope_every": 2}, HYBRID]
)
@torch.no_grad()
def test_cached_pieces_equal_one_pass(pattern, scaling, either_path):
    model = random_model(context=6, rope_scaling=scaling, **pattern)
    ids, cache = random_ids(24), minigpt.Cache(24)
    pieces = [model(piece, cache) for piece in ids.split([2, 1, 17, 1, 2, 1], dim=1)]
    assert_close(torch.cat(pieces, dim=1), model(ids))


def test_a_windowed_layer_costs_in_proportion_to_the_length(monkeypatch):
    monkeypatch.setattr("minigpt.kernels.ENABLED", False)  # torch cannot count what a kernel does

    def flops(length):
        with FlopCounterMode(display=False) as counter:
            random_model(layers=1, window=64).hidden(random_ids(length, batch=1)).sum().backward()
        return counter.get_total_flops()

    assert flops(4096) < 2.05 * flops(2048)


def test_a_pattern_is_saved_tuned_and_probed_but_not_exported(tiny, tmp_path):
    run = minigpt.train(**tiny | HYBRID, out=tmp_path / "run")
    tuned = minigpt.train(init_from=run, steps=1, context=32, window=8, out=tmp_path / "tuned")
    assert (tuned.settings.window, tuned.settings.nope_every) == (8, 3)
    results = minigpt.evaluate(run, lengths="4x", scalings=["none", "yarn", "logn"], max_tokens=32)
    unscaled, yarn, logn = (row["loss"] for row in results["rows"])
    assert unscaled == yarn != logn and "do not rotate" in results["notes"][-1]
    found = minigpt.probe(run, probes=["attention", "order", "bands"], samples=2)["probes"]
    assert all(findings["applies"] for findings in found.values())
    with pytest.raises(minigpt.UserError, match="--qk-norm with --nope-every"):
        minigpt.export(run, tmp_path / "export")


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"window": 0}, "at least 1"),
        ({"nope_every": -1}, "at least 1"),
        ({"global_every": 2}, "--window too"),
    ],
)
def test_a_bad_pattern_is_refused(settings, remedy):
    with pytest.raises(minigpt.UserError, match=remedy):
        random_model(**settings)


@pytest.mark.parametrize("settings", [{"nope_every": 3}, {"nope_every": 2, "pos": "alibi"}])
def test_a_pattern_that_changes_nothing_gets_a_warning(settings, tiny, tmp_path, capsys):
    minigpt.train(**tiny | settings | {"steps": 1}, out=tmp_path / "run")
    assert "changes nothing" in capsys.readouterr().err
