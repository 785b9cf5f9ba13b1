import csv
import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import pytest
from hatchling.builders.wheel import WheelBuilder
from support import ROOT, VOCAB, as_flags, random_model

import minigpt
from minigpt.cli import COMMANDS, main
from minigpt.presets import preset_names, read_config
from minigpt.settings import Settings


def assert_refused(argv, remedy, capsys):
    assert main(argv) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("error:") == 1
    assert remedy in printed.err


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--dim 20 --heads 4", "Use --dim 24"),
        ("--dim 30 --heads 4", "Use --dim 32"),
        ("--pos alibi --rope-scaling yarn", "--pos rope"),
        ("--rope-factor 4", "without a scaling"),
        ("--pos roep", "Did you mean 'rope'"),
        ("--config smok", "Did you mean 'smoke'"),
        ("--config none.toml", "no config file"),
        ("--steps 0", "--steps must be at least 1"),
        ("--lr nan", "--lr must be above 0"),
        ("--heads 4 --kv-heads 3", "a divisor of --heads"),
        ("--device tpu", "--device auto, cpu"),
        ("--device cuda:99", "--device cpu"),
        ("--dim 65536 --heads 64 --layers 500", "GB of memory"),
        ("--resume", "--out"),
        ("--layres 2", "Did you mean '--layers'"),
        ("rope", "unrecognized arguments: rope"),
    ],
)
def test_bad_settings_are_refused_before_any_work(flags, remedy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    assert_refused(["train", *flags.split()], remedy, capsys)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("toml", "remedy"),
    [
        ("layres = 2", "Did you mean 'layers'"),
        ('layers = "two"', "valid integer"),
        ("layers = true", "valid integer"),
        ("pos = rope", "not valid TOML"),
        ("[model]\nlayers = 2", "Remove the [model] line"),
        ('optimizer = "sgd"', "Choose from: muon, adamw"),
    ],
)
def test_a_bad_config_file_is_refused(toml, remedy, tmp_path, capsys):
    (tmp_path / "mine.toml").write_text(toml)
    assert_refused(["train", "--config", str(tmp_path / "mine.toml")], remedy, capsys)


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("evaluate LEARNED --scalings yarn", "needs RoPE"),
        ("evaluate LEARNED --factor 2", "needs a RoPE model"),
        ("evaluate ROPE --lengths 1,024", "with no commas"),
        ("evaluate ROPE --factor 0.5", "--factor must be at least 1"),
        ("evaluate ROPE --max-tokens 0", "at least 1"),
        ("evaluate ROPE --protocol sliding --stride 17", "would skip tokens"),
        ("evaluate nowhere", "is not a folder"),
        ("generate LEARNED --scaling ntk", "needs RoPE"),
        ("generate ROPE --top-p 2", "--top-p must be"),
        ("export ROPE --scaling yarn --out x", "Add --factor"),
        ("evaluate", "required: MODEL"),
        ("trian", "Did you mean 'train'"),
    ],
)
def test_bad_requests_are_refused(command, remedy, rope_run, learned_run, capsys):
    runs = {"ROPE": str(rope_run), "LEARNED": str(learned_run)}
    assert_refused([runs.get(word, word) for word in command.split()], remedy, capsys)


def test_a_split_shorter_than_the_context_is_refused(tiny, tmp_path, capsys):
    (tmp_path / "val.txt").write_text("x" * 64)
    flags = as_flags(tiny | {"context": 64, "val_data": tmp_path / "val.txt", "out": tmp_path / "run"})
    assert_refused(
        ["train", *flags], "validation split has 64 tokens, and --context 64 needs at least 65", capsys
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("number", "remedy"),
    [(errno.EACCES, "you may read"), (errno.ENOSPC, "Free some space"), (errno.EIO, "Check the disk")],
)
def test_an_error_of_the_system_gives_the_path_and_a_remedy(number, remedy, monkeypatch, capsys):
    def refuse(folders, **options):  # since root may read any real folder
        raise OSError(number, os.strerror(number), folders[0])

    monkeypatch.setattr(minigpt, "report", refuse)
    assert main(["report", "my runs"]) == 2
    message = capsys.readouterr().err
    assert f"my runs: {os.strerror(number)}. " in message
    assert remedy in message
    assert "Errno" not in message


def test_a_name_that_is_too_long_is_explained(rope_run, tmp_path, capsys):
    assert_refused(["report", str(rope_run), "--out", str(tmp_path / ("x" * 300))], "shorter name", capsys)


@pytest.mark.parametrize("out", ["./-x", "./--help", "it's a $run"])
def test_the_next_command_works_whatever_the_names(out, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-mine.py").write_text("")
    assert main(["train", *as_flags(tiny | {"steps": 1}), "--out", out, "--scheme-file=-mine.py"]) == 0
    _, *argv = shlex.split(capsys.readouterr().out.rpartition("Next: ")[2])
    assert main([*argv, "--lengths", "1x", "--scalings", "none"]) == 0


@pytest.mark.parametrize(
    ("program", "then"), [("./minigpt", "./minigpt evaluate"), ("./-s/train.py", " ./-s/evaluate.py")]
)
def test_the_next_command_starts_as_this_one_did(program, then, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [program])
    (tmp_path / "-s").mkdir()
    (tmp_path / "-s" / "evaluate.py").touch()
    assert main(["train", *as_flags(tiny | {"steps": 1}), "--out", "run"]) == 0
    assert capsys.readouterr().out.endswith(f"{then} run\n")


@pytest.mark.skipif(sys.platform == "win32", reason="it forbids such names")
def test_control_characters_in_a_name_leave_every_file_of_a_report_valid(tiny, documents, tmp_path):
    name, shown = "a\x01\x1b\uffffb", r"a\x01\x1b\uffffb"
    first = minigpt.train(**tiny | {"steps": 2}, out=tmp_path / "first")
    data = shutil.copytree(documents, tmp_path / name)
    (data / "00.txt").unlink()
    second = minigpt.train(**tiny | {"steps": 2, "data": data}, out=data.with_suffix(".run"))
    results = minigpt.evaluate(first, second, lengths="1x", scalings="none", out=tmp_path / "both")
    assert f"| {shown}.run" in results.summary()
    folders = [first, second, tmp_path / "both"]
    folder = minigpt.report(folders, out=tmp_path / "report", label={"rope": name}).parent

    figures = [ElementTree.parse(path).getroot() for path in folder.glob("figures/*.svg")]
    assert any(shown in text for figure in figures for text in figure.itertext())
    files = {path.name: path.read_text("utf-8") for path in folder.glob("*.*")}
    for file in ("report.html", "report.md", "table.tex", "results.csv"):
        assert not set(files[file]) & set(name[1:-1])
    assert shown in files["report.html"]
    assert any(shown in row["model"] for row in csv.DictReader(files["results.csv"].splitlines()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_config_even_with_a_default(encoding, tiny, tmp_path):
    config = tmp_path / "mine.toml"
    config.write_text('pos = "alibi"\r\nseed = 5\r\nweight-decay = 0\r\ntie_embeddings = true', encoding)
    flags = ["--config", str(config), "--pos=rope", "--no-tie-embeddings", "--out", str(tmp_path / "run")]
    assert main(["train", *as_flags(tiny), *flags]) == 0
    saved = json.loads((tmp_path / "run" / "config.json").read_text())["settings"]
    assert [saved[key] for key in ("pos", "seed", "weight_decay", "tie_embeddings")] == ["rope", 5, 0, False]


@pytest.mark.parametrize(
    "name",
    ["smoke", "cpu", "cpu-code", "cpu-long", "cpu-recall", "gpu-small", "gpt2-124m", "shakespeare-sprint"],
)
def test_presets_hold_for_every_scheme(name, pos):
    assert name in preset_names()
    assert "pos" not in read_config(name)
    assert Settings(**read_config(name), pos=pos).pos == pos


def test_the_gpt2_preset_has_124_million_parameters():
    assert Settings(**read_config("gpt2-124m")).trunk_parameters(50_257) == pytest.approx(124e6, rel=0.01)


@pytest.mark.parametrize(
    "shape", [{}, {"kv_heads": 1, "head_dim": 6, "qk_norm": False, "tie_embeddings": True}]
)
def test_the_memory_estimate_counts_the_real_parameters(shape):
    model = random_model(**shape)
    assert model.settings.trunk_parameters(VOCAB) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_import_torch(command):
    script = [sys.executable, "-X", "importtime", str(ROOT / "scripts" / f"{command}.py"), "--help"]
    result = subprocess.run(script, capture_output=True, text=True, check=True)
    assert "usage:" in result.stdout
    assert "torch" not in [line.split("|")[-1].strip() for line in result.stderr.splitlines()]


def test_the_reference_lists_every_setting_and_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in Settings.model_fields if f"`--{name.replace('_', '-')}`" not in reference] == []
    assert [
        name for name in minigpt.__all__ if f"`{name}" not in reference or not getattr(minigpt, name)
    ] == []


def test_the_wheel_works_outside_the_checkout(documents, tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = f"""
import minigpt, minigpt.cli, minigpt.kernels.build
assert "site" in minigpt.__file__ and len(minigpt.kernels.build.SOURCES) == 5
assert minigpt.cli.main(["train", "--config", "smoke", "--steps", "2", "--data", {str(documents)!r}]) == 0
assert minigpt.cli.main(["evaluate", "runs/rope", "--lengths", "1x"]) == 0
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert b"Next: minigpt evaluate runs/rope" in result.stdout
