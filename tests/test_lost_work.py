"""Work is never lost, mislabelled, or reported as done when it is not."""

import errno
import json
import os
import shutil

import pandas
import pytest
from support import undo_last_save

import minigpt
from minigpt.cli import main
from minigpt.measure.evaluation import text_grid
from minigpt.positions.own_code import run_scheme_file
from minigpt.report import writing
from minigpt.runs.checkpoints import latest_checkpoint, save_weights

SCHEME = """\
import minigpt
@minigpt.register_scheme("mine")
class Mine(minigpt.Scheme):
    def bias(self, distances):
        return -{slope} * distances[None].float()
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def fill_the_disk(monkeypatch):
    """From then on, there is room for small files alone, as under ulimit -f."""
    sync = os.fsync

    def limited(descriptor):
        if os.fstat(descriptor).st_size > 4000:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    return lambda: monkeypatch.setattr(os, "fsync", limited)


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("evaluate RUN --scalings none --lengths 1x", "Perplexity"),
        ("evaluate RUN RUN --lengths 1x", "Perplexity"),
        ("probe RUN --probes order --samples 2 --lengths 1x", "order:"),
        ("inspect RUN --length 0 --scalings none", "Total loss"),
        ("report RUN", ""),
    ],
)
def test_a_full_disk_keeps_old_files_and_shows_the_results(
    words, printed, rope_run, tmp_path, fill_the_disk, capsys
):
    # The copy leaves out what other tests have measured, all of which a report would draw.
    run = shutil.copytree(rope_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations", "probes"))
    out = tmp_path / "out"
    command = [*(str(run) if word == "RUN" else word for word in words.split()), "--out", str(out)]
    assert main(command) == 0
    before = contents(out)
    capsys.readouterr()
    fill_the_disk()
    assert main([word.replace("1x", "2x") for word in command]) == 2
    said = capsys.readouterr()
    assert printed in said.out and "No space left" in said.err
    assert contents(out) == before


def test_results_that_cannot_be_saved_go_with_the_error(rope_run, tmp_path, fill_the_disk):
    expected = minigpt.evaluate(minigpt.load(rope_run), lengths="1x")["rows"]
    fill_the_disk()
    with pytest.raises(minigpt.UserError, match="could not be saved") as raised:
        minigpt.evaluate(rope_run, lengths="1x", out=tmp_path / "full")
    assert raised.value.result["rows"] == expected


def test_a_comparison_goes_on_when_a_models_own_folder_cannot_be_written(
    rope_run, learned_run, fill_the_disk
):
    fill_the_disk()
    with pytest.raises(minigpt.UserError, match="could not be saved") as raised:
        minigpt.evaluate(rope_run, learned_run, lengths=9)
    assert [row["model"] for row in raised.value.result["rows"]] == ["rope", "learned"]
    assert "Perplexity" in raised.value.result.summary()


def test_a_run_that_is_measured_while_it_trains_names_the_step_of_its_weights(tiny, tmp_path, monkeypatch):
    run = minigpt.train(**tiny, save_every=10, out=tmp_path / "run")
    later = shutil.copy(run.folder / "model.safetensors", tmp_path)
    undo_last_save(run.folder)
    save_weights(run.folder, latest_checkpoint(run.folder))
    score = text_grid.score

    def score_while_training_goes_on(*arguments, **options):
        shutil.copy(later, run.folder)
        return score(*arguments, **options)

    monkeypatch.setattr(text_grid, "score", score_while_training_goes_on)
    assert minigpt.evaluate(run, lengths="1x", scalings="none")["step"] == 10


@pytest.mark.parametrize("registered_by", ["--scheme-file", "a notebook"])
def test_runs_of_an_edited_scheme_are_two_models(registered_by, tiny, tmp_path):
    for seed, slope in enumerate([0.5, 0.5, 2.0]):
        (tmp_path / "mine.py").write_text(SCHEME.format(slope=slope))
        if registered_by == "a notebook":
            exec("\n" * seed + SCHEME.format(slope=slope), {"__name__": "__main__"})
        else:
            run_scheme_file(tmp_path / "mine.py")
        minigpt.train(**tiny | {"steps": 1}, pos="mine", seed=seed, out=tmp_path / "runs" / str(seed))
    page = minigpt.report(tmp_path / "runs", out=tmp_path / "report")
    seeds = pandas.read_csv(page.with_name("results.csv")).groupby("model").seed.unique()
    assert sorted(map(list, seeds)) == [[0, 1], [2]]


def test_a_bug_in_the_report_is_not_blamed_on_the_results(rope_run, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "Findings", lambda record: record.runs[0].settings["a slip"])
    with pytest.raises(KeyError):
        minigpt.report(rope_run, out=tmp_path)


def test_results_that_fail_their_schema_are_called_damaged(rope_run, tmp_path):
    minigpt.evaluate(rope_run, lengths="1x", scalings="none", out=tmp_path)
    found = json.loads((tmp_path / "results.json").read_bytes())
    found["rows"][0]["loss"] = "low"
    (tmp_path / "results.json").write_text(json.dumps(found))
    with pytest.raises(minigpt.UserError, match=r"damaged \(rows\.0\.loss"):
        minigpt.report(tmp_path, out=tmp_path / "report")


def test_json_files_are_plain_and_may_be_edited(rope_run, tmp_path):
    config = shutil.copytree(rope_run, tmp_path / "run") / "config.json"
    assert config.read_text().endswith("}\n")
    config.write_text(config.read_text().replace('"save_every": 250', '"save_every": 5'))
    assert minigpt.train(resume=True, out=config.parent).settings.save_every == 5


def test_a_folder_of_text_that_cannot_be_read_is_not_passed_over(tiny, documents, tmp_path, monkeypatch):
    data = shutil.copytree(documents, tmp_path / "data")
    (data / "locked").mkdir()
    scan = os.scandir

    def scan_unless_locked(path):  # root may read any folder, so permissions cannot show this
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scan(path)

    monkeypatch.setattr(os, "scandir", scan_unless_locked)
    with pytest.raises(minigpt.UserError, match=r"locked: Permission denied\. Change its permissions"):
        minigpt.train(**tiny | {"data": data}, out=tmp_path / "run")
