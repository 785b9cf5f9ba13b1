"""A run that was trained with the start token gets it wherever it is used."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close

import minigpt
from minigpt.data import prepare
from minigpt.training.batches import Batches


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return minigpt.train(
        **tiny | {"steps": 60}, start_token="on", out=tmp_path_factory.mktemp("start") / "run"
    )


@pytest.fixture
def first_tokens(monkeypatch):
    """The first token of each sequence that any model reads from its beginning."""
    from minigpt.model.transformer import Transformer

    seen, token_vectors, hidden = set(), Transformer.token_vectors, Transformer.hidden
    continues = [False]

    def spy_on_hidden(model, ids, cache=None, start=0):
        continues[0] = bool(cache and cache.plans)
        try:
            return hidden(model, ids, cache, start)
        finally:
            continues[0] = False

    def spy_on_tokens(model, ids):
        if not continues[0]:
            seen.update(ids[:, 0].tolist())
        return token_vectors(model, ids)

    monkeypatch.setattr(Transformer, "hidden", spy_on_hidden)
    monkeypatch.setattr(Transformer, "token_vectors", spy_on_tokens)
    return seen


def test_it_replaces_the_first_input_of_every_piece_and_no_target(run):
    settings = run.settings.replace(length_warmup=1, first_length=4)
    corpus = prepare(settings)
    batch = Batches(settings, corpus).at(1, range(4))
    plain = Batches(settings.replace(start_token="off"), corpus).at(1, range(4))
    plain.inputs[:, [0, 4, 8, 12]] = corpus.tokenizer.start_id
    assert torch.equal(batch.inputs, plain.inputs) and torch.equal(batch.targets, plain.targets)


def test_the_model_adds_it_where_it_is_missing(run):
    model, tokenizer = minigpt.load(run, device=DEVICE)
    text = torch.tensor([tokenizer.encode("The dog bit")], device=DEVICE)
    assert tokenizer.start_id not in text
    started = F.pad(text, (1, 0), value=tokenizer.start_id)
    expected = model.logits(model.hidden(started))
    assert_close(model(started), expected)
    assert_close(model(text), expected[:, 1:])

    mixed = torch.cat([started[:, :-1], text, started[:, :-1]])
    assert_close(model(mixed), torch.cat([expected[:, :-1], expected[:, 1:], expected[:, :-1]]))
    with pytest.raises(minigpt.UserError, match="alike"):
        model(mixed, minigpt.Cache(11))

    cache = minigpt.Cache(11)  # for the caller's tokens alone
    assert_close(torch.cat([model(piece, cache) for piece in text.split(4, dim=1)], dim=1), expected[:, 1:])


@pytest.mark.parametrize(
    "use",
    [
        lambda run, out: minigpt.evaluate(run, lengths=["1x", "2x"], max_tokens=64, out=out),
        lambda run, out: minigpt.probe(
            run, probes=["pairs", "position", "bands", "attention", "passkey"], samples=2, out=out
        ),
        lambda run, out: minigpt.probe(
            run, probes="recall", lengths="1x", distances=[4, 13], samples=2, out=out
        ),
        lambda run, out: minigpt.inspect(run, out=out),
        lambda run, out: list(minigpt.generate(*minigpt.load(run), "The", max_new_tokens=3)),
        lambda run, out: minigpt.train(init_from=run, steps=2, out=out, device=DEVICE, compile="off"),
    ],
    ids=["evaluate", "probes", "recall", "inspect", "generate", "fine-tune"],
)
def test_every_use_begins_with_it(use, run, first_tokens, tmp_path, blank_figures):
    use(run, tmp_path / "out")
    assert first_tokens == {minigpt.load(run)[1].start_id}


def test_evaluate_repeats_the_runs_own_validation(run):
    [row] = minigpt.evaluate(run, protocol="chunks", lengths="1x", scalings="none")["rows"]
    assert row["loss"] == pytest.approx(run.summary["val_loss"], abs=1e-5)


def test_window_keeps_it_in_sight(run):
    ids = torch.arange(40)[None]
    window, with_sink = (minigpt.load(run, scaling)[0] for scaling in ("window", "window:sinks=1"))
    assert_close(window(ids), with_sink(ids))
    window.settings = window.settings.replace(start_token="off")
    assert not torch.allclose(window(ids)[:, -1], with_sink(ids)[:, -1], atol=1e-5)


@pytest.mark.cpu_only
def test_an_exported_tokenizer_adds_it(run, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = minigpt.export(run, tmp_path / "hf")
    model, tokenizer = minigpt.load(run)
    ids = AutoTokenizer.from_pretrained(folder)("The dog", return_tensors="pt").input_ids
    assert ids.tolist() == [[tokenizer.start_id, *tokenizer.encode("The dog")]]
    assert_close(AutoModelForCausalLM.from_pretrained(folder)(ids).logits[:, 1:], model(ids[:, 1:]))
    assert minigpt.evaluate(f"hf:{folder}", text="The dog bit the owl.", lengths=8, out=tmp_path / "e")[
        "start_token"
    ]


def test_runs_are_compared_each_as_it_was_trained(run, rope_run, tmp_path):
    asked = {"lengths": "1x", "scalings": "none", "max_tokens": 64}
    minigpt.evaluate(run, rope_run, **asked, out=tmp_path / "own")
    minigpt.evaluate(run, start_token="off", **asked, out=tmp_path / "off")
    frame = minigpt.results([tmp_path / "own", tmp_path / "off"]).query(
        "source == 'evaluate' and metric == 'loss'"
    )
    assert sorted(frame.groupby("basis").start_token.agg(sorted)) == [["off", "on"], ["on"]]
