import pytest
import torch

import minigpt
from minigpt.cli import main

ASKED = {"lengths": ["4x"], "max_tokens": 64}


def test_results_record_what_auto_resolved_to(model):
    auto, named, plain = minigpt.evaluate(model, scalings=["auto", "peaks", "none"], **ASKED)["rows"]
    assert (auto["scaling"], auto["resolved"], auto["versus"]) == ("auto", "peaks", None)
    assert [named[key] for key in ("versus", "versus_low", "versus_high")] == [1, 1, 1]
    assert plain["versus"] == pytest.approx(plain["ppl"] / auto["ppl"])
    assert plain["versus_low"] < plain["versus"] < plain["versus_high"]

    found = minigpt.probe(model, probes="recall", scalings=["auto", "none"], lengths="4x", samples=2)
    rows = found["probes"]["recall"]["rows"]
    auto, plain = rows[len(rows) // 2 - 1], rows[-1]
    assert (auto["scaling"], auto["resolved"]) == ("auto", "peaks")
    assert plain["versus"] == pytest.approx(plain["planted_loss"] - auto["planted_loss"])


def test_up_to_1x_auto_is_the_model_itself_and_past_it_peaks(model):
    found = minigpt.evaluate(model, scalings=["none", "peaks", "auto"], lengths=[14, 16, 17], max_tokens=64)
    plain, peaks, auto = (found["rows"][at : at + 3] for at in (0, 3, 6))
    assert [row["resolved"] for row in auto] == ["none", "none", "peaks"]
    assert [row["loss"] for row in auto] == [plain[0]["loss"], plain[1]["loss"], peaks[2]["loss"]]
    assert peaks[1]["loss"] != plain[1]["loss"]
    assert {row["ppl_inside"] for row in auto} == {found["baseline_ppl"]}
    assert "auto is unscaled at 14 and 16 tokens" in found.summary()
    assert "auto is peaks at 17 tokens" in found.summary()


@pytest.mark.parametrize(("length", "meant"), [(16, "none"), (17, "peaks")])
@torch.no_grad()
def test_a_loaded_model_follows_the_length_and_with_a_cache_its_capacity(length, meant, rope_run):
    (auto, _), (named, _) = minigpt.load(rope_run, "Auto"), minigpt.load(rope_run, meant)
    ids, cache = torch.arange(length)[None], minigpt.Cache(length)
    assert torch.equal(auto(ids), named(ids))
    pieces = [auto(piece, cache) for piece in ids.split(5, dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), named(ids), atol=1e-4, rtol=1e-4)


def test_a_model_that_was_loaded_under_auto_is_measured_under_it(rope_run, model):
    asked = {"lengths": ["1x", "2x"], "max_tokens": 64}
    loaded = minigpt.evaluate(minigpt.load(rope_run, "auto"), **asked)
    assert loaded["rows"] == minigpt.evaluate(model, scalings="auto", **asked)["rows"]


def test_probes_and_inspect_leave_the_model_alone_at_1x(model):
    found = minigpt.probe(model, probes=["order", "attention"], scalings=["none", "auto"], samples=2)[
        "probes"
    ]
    for name, metric in (("order", "loss_change"), ("attention", "entropy")):
        inside = [row for row in found[name]["rows"] if row["length"] == 16]
        plain, auto = ([row[metric] for row in inside if row["scaling"] == s] for s in ("none", "auto"))
        assert plain == auto
        assert {row["resolved"] for row in inside} == {"none"}
    short, long = minigpt.inspect(model, "The dog bit it.", scalings=["none", "auto", "peaks"])["texts"]
    assert short["nats"]["auto"] == short["nats"]["unscaled"] != short["nats"]["peaks"]
    assert long["nats"]["auto"] == long["nats"]["peaks"]


def test_a_task_is_answered_at_1x_as_it_was_trained(tmp_path):
    run = minigpt.train(data="task:reverse", dim=16, heads=2, context=16, steps=2, out=tmp_path / "run")
    plain, auto = minigpt.evaluate(minigpt.load(run), lengths="1x", scalings=["none", "auto"], max_tokens=64)[
        "rows"
    ]
    assert (auto["resolved"], auto["loss"]) == ("none", plain["loss"])


def test_a_run_that_was_trained_under_peaks_keeps_it_at_every_length(tiny, tmp_path):
    run = minigpt.train(**tiny | {"steps": 2}, rope_scaling="peaks", out=tmp_path / "run")
    [row] = minigpt.evaluate(minigpt.load(run), scalings="auto", lengths="1x", protocol="chunks")["rows"]
    assert (row["resolved"], row["loss"]) == ("peaks", pytest.approx(run.summary["val_loss"]))


def test_auto_leaves_other_models_as_they_were_trained(rope_run, learned_run, tmp_path):
    tuned = minigpt.train(
        init_from=rope_run, context=32, rope_scaling="yarn", steps=1, out=tmp_path / "tuned"
    )
    for run, own in ((learned_run, "none"), (tuned, "yarn")):
        [row] = minigpt.evaluate(minigpt.load(run), scalings="auto", lengths="1x", max_tokens=16)["rows"]
        assert (row["resolved"], row["ratio"]) == (own, 1)


def test_a_run_saves_the_scaling_itself(rope_run, tmp_path):
    tuned = minigpt.train(init_from=rope_run, context=32, rope_scaling="auto", steps=1, out=tmp_path / "run")
    assert tuned.settings.rope_scaling == "peaks"


def test_training_under_auto_at_1x_is_plain_training(tiny, rope_run, tmp_path):
    new = minigpt.train(**tiny | {"steps": 2}, rope_scaling="auto", out=tmp_path / "new")
    tuned = minigpt.train(init_from=rope_run, rope_scaling="Auto", steps=2, out=tmp_path / "tuned")
    assert new.settings.rope_scaling == tuned.settings.rope_scaling == "none"
    assert minigpt.train(resume=True, rope_scaling="auto", out=tuned.folder).summary == tuned.summary


def test_generate_says_what_auto_is(rope_run, capsys):
    texts = []
    for scaling in ("peaks", "auto"):
        assert main(["generate", str(rope_run), "--scaling", scaling, "--max-new-tokens", "60"]) == 0
        texts.append(capsys.readouterr())
    assert texts[0].out == texts[1].out
    assert "auto is peaks" in texts[1].err


@pytest.mark.parametrize(
    ("scaling", "factor", "remedy"),
    [
        ("auto+logn", None, "Give them to peaks"),
        ("auto", 4, "takes no factor"),
        ("tempered:offset=16", None, "below"),
    ],
)
def test_bad_requests_are_refused(scaling, factor, remedy, rope_run):
    with pytest.raises(minigpt.UserError, match=remedy):
        minigpt.load(rope_run, scaling, factor)
