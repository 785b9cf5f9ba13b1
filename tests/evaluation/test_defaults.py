"""The lengths, the stride and the scalings that a model gets when none are named."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import minigpt


@pytest.fixture(scope="module")
def exported(rope_run, tmp_path_factory):
    return minigpt.export(rope_run, tmp_path_factory.mktemp("exported") / "model")


@pytest.fixture
def stating(exported, tmp_path, monkeypatch):
    """The name of a checkpoint whose config states this length."""
    monkeypatch.chdir(tmp_path)

    def checkpoint(length, **more):
        folder = shutil.copytree(exported, tmp_path / f"model-{length}")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": length} | more))
        return f"hf:{folder}"

    return checkpoint


def scalings(results):
    return [line["scaling"] for line in results["series"]]


def lengths(results):
    return sorted({row["length"] for row in results["rows"]})


def test_a_pretrained_model_and_its_fine_tunes_keep_their_sinks(stating, documents):
    asked, checkpoint = {"data": documents, "lengths": "2x", "max_tokens": 32}, stating(16)
    child = minigpt.train(init_from=checkpoint, data=documents, steps=1, out="child")
    grandchild = minigpt.train(init_from=child, steps=1, out="grandchild")
    for model in (checkpoint, child, grandchild):
        results = minigpt.evaluate(minigpt.load(model), **asked)
        assert scalings(results) == ["none", "linear", "ntk", "window:sinks=4", "yarn", "auto"]
        assert results["rows"][3]["versus_window"] == 1


def test_a_model_that_transformers_runs_gets_the_scalings_that_it_has(exported, documents, tmp_path):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = GPTNeoXConfig(vocab_size=300, max_position_embeddings=16, **shape)
    GPTNeoXForCausalLM(config).save_pretrained(tmp_path)
    for path in exported.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    results = minigpt.evaluate(minigpt.load(f"hf:{tmp_path}"), data=documents, lengths="2x", max_tokens=32)
    assert scalings(results) == ["none", "linear", "ntk", "yarn"]
    assert all(row["ppl"] and row["versus_window"] is None for row in results["rows"])


@pytest.mark.parametrize(("given", "more"), [([16, 64], [1, 5, 8, 15]), ([12], [3]), ([64], [4, 16])])
def test_a_shorter_length_leaves_the_other_columns_as_they_are(given, more, model):
    asked = {"scalings": ["none", "yarn"], "max_tokens": 100}
    before = minigpt.evaluate(model, lengths=given, **asked)["rows"]
    after = minigpt.evaluate(model, lengths=[*more, *given], **asked)["rows"]
    assert [row for row in after if row["length"] in given] == before
    assert {row["tokens"] for row in after} == {100}


@torch.no_grad()
def test_short_windows_share_out_the_same_targets(model):
    transformer, tokenizer = model
    text = "The dog bit the."  # one window of 1×, whose last 8 tokens are the targets
    short, _ = minigpt.evaluate(model, text=text, lengths=[6, 16], scalings="none")["rows"]
    ids, nats = torch.tensor([tokenizer.start_id, *tokenizer.encode(text)]), 0
    for end, scored in ((11, 3), (14, 3), (16, 2)):
        logits = transformer(ids[None, end - 6 : end])[0, -scored:]
        nats += F.cross_entropy(logits, ids[end + 1 - scored : end + 1], reduction="sum").item()
    assert short["loss"] == pytest.approx(nats / 8, abs=1e-5)


def test_a_fine_tune_beside_its_parent_has_the_same_targets(rope_run, tmp_path):
    tuned = minigpt.train(init_from=rope_run, context=64, steps=1, out=tmp_path / "tuned")
    results = minigpt.evaluate(minigpt.load(rope_run), minigpt.load(tuned), lengths=[16, 64], max_tokens=64)
    assert [found["stride"] for found in results["models"]] == [8, 8]


@pytest.mark.parametrize("own", [None, {"rope_type": "dynamic", "factor": 1.0}])
def test_train_length_is_printed_and_reaches_the_scalings(own, stating, documents):
    asked = {"data": documents, "lengths": ["1x", "2x"], "scalings": ["yarn", "window"], "max_tokens": 32}
    results = minigpt.evaluate(minigpt.load(stating(16, rope_scaling=own)), train_length=64, **asked)
    assert "trained at 64 tokens" in results.summary()
    assert [row["factor"] for row in results["rows"][:2]] == [1, 2]
    assert results["rows"] == minigpt.evaluate(minigpt.load(stating(64, rope_scaling=own)), **asked)["rows"]


def test_a_long_stated_length_gets_lengths_that_the_text_allows(stating, documents):
    checkpoint = minigpt.load(stating(32_768))
    results = minigpt.evaluate(checkpoint, data=documents, max_tokens=256)
    assert (lengths(results), scalings(results)) == ([32, 64, 128, 256, 512], ["none"])
    assert all(row["ppl"] for row in results["rows"])
    assert "the lengths end at 512 tokens" in results.summary()

    probed = minigpt.probe(checkpoint, data=documents, samples=2)
    assert probed["lengths"] == [128, 256, 512]
    assert all(findings["applies"] for findings in probed["probes"].values())
    assert "run at 512 tokens" in probed.summary()


def test_one_long_document_does_not_set_the_lengths(model):
    results = minigpt.evaluate(model, text=["The dog bit", *["The cat"] * 9])
    assert lengths(results) == [1, 2, 4]
    assert {row["documents"] for row in results["rows"]} == {10}


def test_a_run_with_short_validation_documents_is_measured(tiny, tmp_path):
    run = minigpt.load(minigpt.train(**tiny | {"context": 1024, "steps": 1}, out=tmp_path / "run"))
    results = minigpt.evaluate(run, max_tokens=256)
    assert lengths(results)[-1] == 512 and all(row["ppl"] for row in results["rows"])
    assert minigpt.probe(run, probes="order", samples=1)["probes"]["order"]["applies"]
    assert minigpt.probe(run, probes="passkey", samples=1)["lengths"][0] == 1024  # which reads no text


@pytest.mark.parametrize(("stated", "expected"), [(16, [16, 32, 64]), (512, [4, 8, 16, 32, 64])])
def test_default_lengths_fit_the_memory_and_given_ones_are_refused(
    stated, expected, stating, documents, monkeypatch
):
    model = minigpt.load(stating(stated))
    monkeypatch.setattr("minigpt.support.devices.free_memory", lambda device: 100_000)
    assert lengths(minigpt.evaluate(model, data=documents, max_tokens=32)) == expected
    with pytest.raises(minigpt.UserError, match="Lower --lengths"):
        minigpt.evaluate(model, data=documents, lengths=512)
