"""Flags as people and wandb agents type them."""

import json
from pathlib import Path

import pytest
from support import as_flags

import minigpt
from minigpt.cli import main
from minigpt.settings import Settings


@pytest.fixture
def called_with(monkeypatch):
    """The arguments and keywords with which a command line calls its function."""

    class Called(Exception):
        pass

    def record(*arguments, **keywords):
        raise Called(arguments, keywords)

    def call(command, *words):
        monkeypatch.setattr(minigpt, command, record)
        with pytest.raises(Called) as called:
            main([command, *words])
        return called.value.args

    return call


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--qk_norm=False", "qk_norm", False),
        ("--qk-norm false --steps 3", "qk_norm", False),
        ("--tie_embeddings=True", "tie_embeddings", True),
        ("--no_qk_norm", "qk_norm", False),
        ("--steps 1e3", "steps", 1000),
        ("--STEPS=2.5E2", "steps", 250),
        ("--kv_heads=None", "kv_heads", None),
        ("--val_data=None", "val_data", None),
        ("--pos RoPE", "pos", "rope"),
        ("--pos NoPE", "pos", "none"),
        ("--pos=None", "pos", "none"),
        ("--optimizer AdamW", "optimizer", "adamw"),
        ("--out -1e-3", "out", "-1e-3"),
        ("--resume my-run", "out", "my-run"),
    ],
)
def test_a_setting(words, name, value, called_with):
    _, keywords = called_with("train", *words.split())
    assert Settings.typed({name: keywords[name]}) == {name: value}


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--lengths 512,1024", "lengths", ("512", "1024")),
        ("--lengths 64,128 4x", "lengths", ("64", "128", "4x")),
        ("--lengths 1x --json --lengths=2x", "lengths", ("1x", "2x")),
        ("--lengths 256,512", "lengths", ("256", "512")),
        ("--lengths 16,512,100,300", "lengths", ("16", "512", "100", "300")),
        ("--lengths 12, 288", "lengths", ("12", "288")),
        ("--factor=[2,4]", "factor", (2, 4)),
        ("--scalings ntk,yarn:beta_fast=8,beta_slow=2", "scalings", ("ntk", "yarn:beta_fast=8,beta_slow=2")),
    ],
)
def test_a_list(words, name, value, called_with):
    assert called_with("evaluate", "run", *words.split()) == (("run",), {name: value})


@pytest.mark.parametrize(
    "number", ["12,288", "1,000", "8,192", "32,768", "40,960", "12,500", "131,072", "196,608", "1x,24,576"]
)
def test_a_number_with_a_comma_is_never_read_as_two(number, capsys):
    for words in (
        ["evaluate", "run", "--lengths", number],
        ["probe", "run", f"--distances={number}"],
        ["sweep", "--grid", f"context={number}", "--dry-run"],
    ):
        assert main(words) == 2
        assert "may be one number or two" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", ["--lengths=32 a b", "a --json b", "--stride 4 a --no-json b", "--lengths 1x -- a b"]
)
def test_models_may_stand_among_the_flags(words, called_with):
    assert called_with("evaluate", *words.split())[0] == ("a", "b")


def test_texts_stay_whole(called_with):
    texts = ("a, b", "[1,2]", "None", "- a list", "-5 degrees")
    assert called_with("inspect", "run", "--text", *texts, "--text=--x")[1] == {"text": (*texts, "--x")}


@pytest.mark.parametrize(
    "words",
    [
        "--steps 1.5",
        "--steps 1e-3",
        "--qk_norm=maybe",
        "--layers=None",
        "--steps",
        "--lr -1e-3",
        "--no-steps",
        "--no-out",
    ],
)
def test_what_has_no_meaning_is_refused(words, capsys):
    assert main(["train", *words.split()]) == 2
    assert words.removeprefix("--no")[1:4].replace("_", "-") in capsys.readouterr().err


def test_none_overrides_a_config_and_an_ignored_flag_is_named(tiny, tmp_path, capsys):
    (tmp_path / "mine.toml").write_text("kv_heads = 1")
    flags = [
        "--config",
        str(tmp_path / "mine.toml"),
        "--kv_heads=None",
        "--pos",
        "ALiBi",
        "--rope-theta",
        "50",
    ]
    assert main(["Train", *as_flags(tiny), *flags, "--out", str(tmp_path / "run")]) == 0
    assert json.loads((tmp_path / "run" / "config.json").read_text())["settings"]["kv_heads"] is None
    assert "--rope-theta changes nothing" in capsys.readouterr().err


def test_scalings_and_probes_in_any_case(rope_run):
    found = minigpt.evaluate(rope_run, lengths="2X", scalings=["YaRN+LogN", "Auto"], protocol="Chunks")
    assert [row["scaling"] for row in found["rows"]] == ["yarn+logn", "auto"]


def test_a_users_own_nope_is_never_taken_for_ours(tiny, tmp_path):
    minigpt.register_scheme("NoPE", type("Own", (minigpt.Scheme,), {}))
    run = minigpt.train(**tiny, pos="NoPE", out=tmp_path / "run")
    del minigpt.positions.registry.SCHEMES["NoPE"]
    with pytest.raises(minigpt.UserError, match="--scheme-file"):
        minigpt.load(run.folder)


@pytest.mark.parametrize(
    "keywords", [{"text": Path("notes.txt")}, {"data": False}, {"out": False}, {"stride": True}]
)
def test_a_keyword_of_another_type_is_not_taken_for_its_spelling(keywords):
    with pytest.raises(minigpt.UserError, match="must be a valid"):
        minigpt.evaluate("run", **keywords)


def test_an_agents_none_leaves_the_pairs_unset(called_with):
    assert called_with("probe", "run", "--pairs=None")[1] == {"pairs": None}
