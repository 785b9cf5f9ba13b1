"""The examples in the manual run, at smoke size. Those that need a network or a cluster are left out."""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, as_flags

import minigpt
from minigpt.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_MORE = re.compile(r"hf:|pg19|sweep pretrained|runs/positions|slurm")
PLACEHOLDERS = {"POS": "t5", "LR": "0.01", "SCALE": "3", "RATE": "5"}
# The context stays as it is, since the examples name lengths and windows in tokens.
SMALL = {"layers": 1, "heads": 2, "dim": 16, "mlp_dim": 16, "steps": 2, "eval_every": 0}
SMALL_TEXT = {"max_data_mb": 0.4, "vocab_size": 260}


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    for line in "".join(blocks(page, "sh", "bash")).splitlines():
        command = re.sub(r"^python scripts/(\w+)\.py", r"minigpt \1", line)
        if command.startswith("minigpt ") and not NEEDS_MORE.search(command):
            yield [PLACEHOLDERS.get(word, word) for word in shlex.split(command, comments=True)[1:]]


def at_smoke_size(words):
    if words[0] == "train" and "--init-from" in words:
        return [*words, "--steps", "1"]
    if words[0] == "train" and "--resume" not in words:
        return [*words, *as_flags(SMALL | SMALL_TEXT), "--copy-drill", "0"]
    if words[0] == "sweep":
        grid = [f"{name}={value}" for name, value in SMALL_TEXT.items()]
        if "--dry-run" in words or "smoke" in words:
            return [*words, "--grid", *grid, "--seeds", "0"]
        return [*words, "--config", "tiny.toml", "--jobs", "2"]
    return words + {"evaluate": ["--max-tokens", "16"], "probe": ["--samples", "1"]}.get(words[0], [])


@pytest.fixture(scope="module")
def home(documents, tmp_path_factory):
    """The runs and files that the examples take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    for pos in ("rope", "alibi", "learned"):
        minigpt.train(**SMALL | SMALL_TEXT, pos=pos, out=folder / "runs" / pos)
    texts = [path.read_text("utf-8") for path in sorted(documents.iterdir())]
    for name in ("novel.txt", "book.txt", "tinyshakespeare.txt", "code/src/main.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(texts[:30]), "utf-8")
    (folder / "held-out").mkdir()
    (folder / "held-out/notes.txt").write_text("\n".join(texts[30:]), "utf-8")
    (folder / "reviews.csv").write_text("stars,review\n" + "".join(f"5,{text}\n" for text in texts), "cp1252")
    (folder / "tiny.toml").write_text(
        "".join(f"{name} = {value}\n" for name, value in (SMALL | SMALL_TEXT | {"context": 16}).items())
    )
    sweep_file = blocks(ROOT / "docs/sweeps.md", "toml")[0]
    sweep_file = re.sub(r"steps = \d+", "steps = 2", sweep_file)
    (folder / "mine.toml").write_text(sweep_file.replace("[0, 1, 2]", "[0]").replace("1024", "32"))
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copytree(ROOT / "docs/study", folder / "docs/study")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_the_commands_on_a_page(page, home, blank_figures, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    for words in commands(page):
        assert main(at_smoke_size(words)) == 0, f"{shlex.join(words)}\n{capsys.readouterr().err}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_on_a_page(page, blank_figures, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "docs/study", "docs/study")
    for code in blocks(page, "python"):
        exec(code, {"minigpt": minigpt, "np": np, "nn": torch.nn, "F": torch.nn.functional})
        assert ("print(" in code) == bool(capsys.readouterr().out)


def test_the_config_file_in_the_reference(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks(ROOT / "docs/reference.md", "toml")[0])
    run = minigpt.train(tmp_path / "mine.toml", **SMALL | SMALL_TEXT, out=tmp_path / "run")
    assert (run.settings.pos, run.settings.batch_size) == ("alibi", 16)
