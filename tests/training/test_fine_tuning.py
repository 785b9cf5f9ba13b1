import shutil

import pytest
from support import assert_close, undo_last_save, weights_file

import minigpt

FROZEN = {"steps": 1, "lr": 1e-12}  # one step that changes nothing


def test_an_extended_run_records_its_parent_and_keeps_its_scaling(rope_run, tmp_path):
    child = minigpt.train(init_from=rope_run, context=64, rope_scaling="linear", rope_factor=4, out=tmp_path)
    assert child.record.parent.model == str(rope_run.folder.resolve())
    assert child.record.parent.id == rope_run.record.id
    assert child.record.hashes == rope_run.record.hashes

    rows = minigpt.evaluate(child, lengths=["0.5x", "1x", "2x"], max_tokens=400)["rows"]
    cells = [(row["length"], row["scaling"], row["factor"]) for row in rows]
    assert cells == [(32, "linear", 4), (64, "linear", 4), (128, "linear", 8)]
    [untuned] = minigpt.evaluate(rope_run, lengths=64, scalings="linear", protocol="chunks")["rows"]
    assert child.summary["val_loss"] < untuned["loss"]


def test_a_fine_tune_starts_as_its_parent_under_the_scaling(rope_run, tmp_path):
    child = minigpt.train(init_from=rope_run, context=64, rope_scaling="yarn", **FROZEN, out=tmp_path / "a")
    [row] = minigpt.evaluate(rope_run, lengths=64, scalings="yarn", protocol="chunks")["rows"]
    assert child.summary["val_loss"] == pytest.approx(row["loss"], abs=1e-5)
    grandchild = minigpt.train(init_from=child, context=128, **FROZEN, out=tmp_path / "b").settings
    assert (grandchild.rope_scaling, grandchild.rope_factor, grandchild.original_context) == ("yarn", 8, 16)


def test_a_learned_table_grows_and_keeps_its_rows(learned_run, tmp_path):
    child = minigpt.train(init_from=learned_run, context=40, **FROZEN, out=tmp_path)
    grown, original = (minigpt.load(run)[0].scheme.table for run in (child, learned_run))
    assert len(grown) == 40
    assert_close(grown[:16], original, within=1e-9)


def test_rope_can_be_dropped(rope_run, tmp_path):
    child, _ = minigpt.load(minigpt.train(init_from=rope_run, pos="none", **FROZEN, out=tmp_path))
    assert type(child.scheme) is minigpt.Scheme
    assert_close(child.state_dict(), minigpt.load(rope_run)[0].state_dict(), within=1e-9)


@pytest.mark.cpu_only
def test_a_fine_tune_without_a_checkpoint_resumes_from_its_parent(rope_run, tmp_path):
    expected = weights_file(minigpt.train(init_from=rope_run, steps=3, out=tmp_path))
    for path in (tmp_path / "summary.json", *(tmp_path / "checkpoints").iterdir()):
        path.unlink()
    assert weights_file(minigpt.train(init_from=rope_run, steps=3, resume=True, out=tmp_path)) == expected


def test_an_exported_model_can_be_evaluated_and_fine_tuned(rope_run, documents, tmp_path):
    source = f"hf:{minigpt.export(rope_run, tmp_path / 'hf', scaling='yarn', factor=2)}"
    asked = {"lengths": 32, "data": f"{documents}:validation", "max_tokens": 200, "out": tmp_path / "results"}
    [theirs] = minigpt.evaluate(source, **asked, stride=8)["rows"]
    [ours] = minigpt.evaluate(rope_run, **asked, stride=8, scalings="yarn")["rows"]
    child = minigpt.train(init_from=source, data=documents, context=32, **FROZEN, out=tmp_path / "run")
    [tuned] = minigpt.evaluate(child, **asked, stride=8)["rows"]
    assert [theirs["loss"], tuned["loss"]] == pytest.approx([ours["loss"]] * 2, abs=1e-4)


@pytest.mark.parametrize("change", [{"dim": 32}, {"tokenizer": "char"}, {"rope_pairing": "adjacent"}])
def test_the_shape_and_tokenizer_cannot_change(change, rope_run, tmp_path):
    with pytest.raises(minigpt.UserError, match=f"Leave out: --{next(iter(change)).replace('_', '-')}"):
        minigpt.train(init_from=rope_run, **change, out=tmp_path)


def test_a_changed_parent_is_noticed(rope_run, learned_run, tmp_path):
    parent = shutil.copytree(rope_run, tmp_path / "parent")
    child = minigpt.train(init_from=parent, steps=1, out=tmp_path / "child")
    undo_last_save(child.folder)
    shutil.copytree(learned_run, parent, dirs_exist_ok=True)
    with pytest.raises(minigpt.UserError, match="has changed since"):
        minigpt.train(resume=True, out=child)


def test_at_1x_a_model_is_measured_under_the_factor_that_it_was_tuned_at(rope_run, tmp_path):
    child = minigpt.train(
        init_from=rope_run, context=64, rope_scaling="linear", rope_factor=2, **FROZEN, out=tmp_path
    )
    results = minigpt.evaluate(child, lengths=["1x", "2x"], protocol="chunks")
    assert [row["factor"] for row in results["rows"]] == [2, 4]
    assert results["baseline_ppl"] == pytest.approx(child.summary["val_ppl"])


def test_tuning_on_short_windows_keeps_the_length_that_scalings_start_from(rope_run, tmp_path):
    child = minigpt.train(init_from=rope_run, context=8, **FROZEN, out=tmp_path)
    rows = minigpt.evaluate(child, lengths=[16, 32], scalings="linear", max_tokens=8)["rows"]
    assert [row["factor"] for row in rows] == [1, 2]
