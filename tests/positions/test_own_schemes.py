import json
import subprocess
import sys

import pytest
import torch
from support import ROOT, as_flags, random_ids, random_model

import minigpt
from minigpt.cli import main
from minigpt.positions.own_code import run_scheme_file
from minigpt.positions.registry import SCHEMES, find_scheme

EXAMPLE = str(ROOT / "examples" / "kerple.py")


def test_a_scheme_from_a_file_trains_and_its_run_never_runs_that_file(tiny, tmp_path, capsys):
    file, mark, run = tmp_path / "mine.py", tmp_path / "ran", str(tmp_path / "run")
    file.write_text(f"open({str(mark)!r}, 'w').close()\n" + (ROOT / EXAMPLE).read_text("utf-8"), "utf-8")
    assert main(["train", *as_flags(tiny), "--scheme-file", str(file), "--pos", "kerple", "--out", run]) == 0
    del SCHEMES["kerple"]
    mark.unlink()

    assert main(["evaluate", run]) == 2
    assert "--scheme-file" in capsys.readouterr().err
    assert not mark.exists()
    assert main(["evaluate", run, "--scheme-file", str(file), "--lengths", "2x", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["ppl"] < 257


def test_the_conformance_tests_take_a_users_file(tmp_path):
    (tmp_path / "mine.py").write_text("import minigpt\nminigpt.register_scheme('blank', minigpt.Scheme)\n")
    command = ["pytest", "tests/positions/test_conformance.py", f"--scheme-file={tmp_path / 'mine.py'}"]
    command += ["-k", "blank and same_trunk"]  # one that needs no kernels, which would be compiled again
    result = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout  # and pytest exits with 5 if it selects no test


def test_each_hook_is_called_once_a_pass_or_once_a_layer():
    calls = []

    @minigpt.register_scheme("watched")
    class Watched(minigpt.Scheme):
        def rotation(self, positions, length):
            calls.append("rotation")

        def layer_bands(self, layer, positions, length):
            calls.append(f"bands {layer}")

        def content_scores(self, layer, x, q, k, keep):
            calls.append(f"scores {layer} of {keep('x', x).shape[1]}")
            return minigpt.Scores(q, k)

    model, cache = random_model(pos="watched", window=2, global_every=2), minigpt.Cache(5)
    for piece in random_ids(5).split([4, 1], dim=1):
        model(piece, cache)
    scored = [f"scores {layer} of {tokens}" for tokens in (4, 5) for layer in (0, 1)]
    assert calls == ["bands 0", "rotation", "bands 1", *scored]


@pytest.mark.parametrize("stored", [{"code_hash": "a" * 64}, {"format_version": 1}])
def test_an_old_run_of_a_users_own_fox_is_never_taken_for_ours(stored, tiny, tmp_path, capsys):
    """Its weights fit the built-in scheme here, so that nothing else would refuse them."""
    path = minigpt.train(**tiny | {"steps": 1}, pos="fox", out=tmp_path).folder / "config.json"
    minigpt.load(tmp_path)
    record = {key: value for key, value in json.loads(path.read_text()).items() if key != "reader"}
    path.write_text(json.dumps(record | stored))
    with pytest.raises(minigpt.UserError, match=r"'my-fox'.*--scheme-file"):
        minigpt.load(tmp_path)
    assert "Register yours as my-fox" in capsys.readouterr().err
    with pytest.raises(minigpt.UserError, match="built-in"):
        minigpt.register_scheme("fox", minigpt.Scheme)
    minigpt.register_scheme("my-fox", find_scheme("fox"))
    assert minigpt.load(tmp_path)[0].settings.pos == "my-fox"


def test_trained_angles_get_a_gradient():
    class Turning(minigpt.Scheme):
        def __init__(self, layout):
            super().__init__(layout)
            self.speeds = torch.nn.Parameter(torch.ones(layout.head_dim // 2))

        def rotation(self, positions, length):
            angles = positions[:, None] * self.speeds
            return minigpt.Rotation(angles.cos(), angles.sin())

    minigpt.register_scheme("turning", Turning)
    model = random_model(pos="turning")
    model(random_ids(9)).square().sum().backward()
    assert model.scheme.speeds.grad.abs().min() > 0


def test_a_broken_file_is_reported_by_line(tmp_path):
    (tmp_path / "broken.py").write_text("import minigpt\nminigpt.register_scheme('rope')\n")
    with pytest.raises(minigpt.UserError, match=r"broken\.py, line 2.*built-in"):
        run_scheme_file(tmp_path / "broken.py")


def test_results_before_and_after_an_edit_are_both_kept(tiny, tmp_path):
    file, folders = tmp_path / "mine.py", set()
    for slope in (1, 2):
        file.write_text(
            "import minigpt\n@minigpt.register_scheme('mine')\nclass Mine(minigpt.Scheme):\n"
            f"    def bias(self, distances): return -{slope}.0 * distances[None]\n"
        )
        run_scheme_file(file)
        run = minigpt.train(**tiny, pos="mine", resume=True, out=tmp_path / "run")
        folders.add(minigpt.evaluate(run, lengths="1x")["folder"])
    assert len(folders) == 2
