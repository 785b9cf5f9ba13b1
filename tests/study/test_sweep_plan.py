"""What a sweep file means, and which files are refused. Nothing is trained here."""

import shutil

import pydantic
import pytest
from support import ROOT

from minigpt import UserError, sweep
from minigpt.options import SweepOptions
from minigpt.presets import read_toml
from minigpt.settings import Settings
from minigpt.sweep import identity, local
from minigpt.sweep.jobs import SweepState
from minigpt.sweep.local import next_job
from minigpt.sweep.plan import Plan
from minigpt.sweep.spec import read_sweep
from minigpt.training.defaults import todays_defaults

STUDY = """
title = "A study"
preset = "smoke"
seeds = [0, 1]
[grid]
pos = ["none", "rope"]
[[evaluate]]
lengths = ["1x", "4x"]
[[evaluate]]
where = { pos = "rope" }
scalings = ["linear", "yarn"]
[[probe]]
where = { pos = ["rope", "alibi"], seed = 0 }
probes = ["order", "decoding"]
[[fine_tune]]
where = { pos = "rope" }
settings = { context = 256, steps = 5 }
grid = { rope_scaling = ["none", "linear"] }
[[fine_tune.evaluate]]
where = { rope_scaling = "linear" }
[[group]]
seeds = [1, 2]
[[group.evaluate]]
lengths = [256, 64]
[[group.evaluate]]
lengths = "2x"
[slurm]
partition = "short"
"""


@pytest.fixture
def plan(tmp_path):
    def of(text):
        (tmp_path / "study.toml").write_text(text)
        return Plan(
            read_sweep(read_toml(tmp_path / "study.toml"), SweepOptions(), "study.toml"),
            tmp_path / "out",
            None,
            {},
        )

    return of


def test_a_study_becomes_runs_and_their_measurements(plan):
    made = plan(STUDY)
    kinds = {}
    for run in made.runs.values():
        s, jobs = run.settings, [job for job in made.jobs.values() if job.run == run.job.run]
        kinds[s.pos, s.seed, s.init_from and s.rope_scaling] = "".join(sorted(job.kind[0] for job in jobs))
    assert kinds == {
        ("none", 0, None): "et",
        ("none", 1, None): "et",
        ("rope", 0, None): "eept",
        ("rope", 1, None): "eeet",  # the group adds 2x; its 256 and 64 are the 4x and 1x above
        ("rope", 2, None): "eet",
        **{("rope", seed, "none"): "t" for seed in (0, 1)},
        **{("rope", seed, "linear"): "et" for seed in (0, 1)},
    }
    for tune in (run for run in made.runs.values() if run.settings.rope_scaling == "linear"):
        parent = made.jobs[tune.job.after]
        assert (tune.settings.init_from, tune.settings.seed) == (str(parent.folder), parent.arguments["seed"])
        assert (tune.settings.rope_factor, tune.settings.dim) == (4, 32)


def test_groups_alone_make_no_run_at_the_top_and_a_task_gets_its_defaults(plan):
    [run] = plan('seeds = [3]\n[[group]]\nsettings = { data = "task:copy" }').runs.values()
    assert run.job.name.startswith("rope-copy-") and run.settings.seed == 3
    assert run.settings.context < Settings().context


def test_a_name_outlasts_added_axes_seeds_and_session_settings(plan):
    [name] = plan("[settings]\nsteps = 7").runs
    grown = "seeds = [4, 0]\n[settings]\nsave-every = 2\n[grid]\nsteps = [9, 7]\nrope_theta = [10000, 500]"
    assert name in plan(grown).runs and len(plan(grown).runs) == 8
    assert name not in plan("[settings]\nsteps = 7\nprecision = 'bf16'").runs


def test_a_name_outlasts_a_new_setting():
    defaults = todays_defaults()
    before = identity.run_name(Settings(steps=7), {}, {}, defaults)
    later = pydantic.create_model("Later", __base__=Settings, novelty=(int, 8))
    defaults.settings["novelty"] = 8
    assert identity.run_name(later(steps=7), {}, {}, defaults) == before
    assert identity.run_name(later(steps=7, novelty=4), {}, {}, defaults) != before


def test_local_text_counts_by_content(plan, documents, tmp_path):
    copy = shutil.copytree(documents, tmp_path / "elsewhere")
    names = [plan(f"settings.data = '{folder}'").runs.keys() for folder in (documents, copy)]
    (copy / "00.txt").write_text("The owl fed the dog.")
    assert names[0] == names[1] != plan(f"settings.data = '{copy}'").runs.keys()


def test_a_probe_is_made_again_once_its_pairs_are_edited(plan, tmp_path):
    pairs, names = tmp_path / "pairs.tsv", set()
    for line in ("dog bit man\tman bit dog", "owl saw cat\tcat saw owl"):
        pairs.write_text(line)
        names |= plan(f"probe.pairs = '{pairs}'").jobs.keys()
    assert len(names) == 3  # one training, and two probes


def test_auto_is_measured_again_once_it_means_another_scaling(plan, monkeypatch):
    text = "[[evaluate]]\nscalings = ['auto']\n[[evaluate]]\nscalings = ['yarn']"
    today = plan(text).jobs.keys()
    monkeypatch.setattr("minigpt.settings.BEST_UNTUNED", "rerope")
    [changed] = [job for name, job in plan(text).jobs.items() if name not in today]
    assert changed.arguments["scalings"] == ["auto"]


@pytest.mark.parametrize("path", sorted((ROOT / "configs/sweeps").glob("*.toml")), ids=lambda path: path.stem)
def test_every_shipped_sweep_has_a_plan(plan, path, rope_run):
    offline = path.read_text(encoding="utf-8").replace(
        "hf:HuggingFaceTB/SmolLM-135M", rope_run.folder.as_posix()
    )
    assert plan(offline).jobs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# to do", "is empty"),
        ("seed = 1", "Write seeds"),
        ("sedes = [1]", "Did you mean 'seeds'"),
        ("seeds = []", "seeds: the list is empty"),
        ("seeds = [0, true]", "seeds 2: must be a valid integer"),
        ("seeds = [", "not valid TOML"),
        ("title = 3", "title: must be a valid string"),
        ("preset = 'smok'", "Did you mean 'smoke'"),
        ("scheme_file = 'mine.py'", "never runs code"),
        ("[settings]\nscheme-file = 'mine.py'", "never runs code"),
        ("[settings]\nseeds = [1]", "above the first"),
        ("[settings]\nout = 'here'", "--out"),
        ("[settings]\nlayer = 2", "settings: unknown setting 'layer'"),
        ("[settings]\nlayers = [1, 2]", "move it to the grid"),
        ("[grid]\nlayers = [1, 'two']", "grid: --layers .* integer"),
        ("[grid]\nlayers = []", "layers is an empty list"),
        ("[grid]\nsave_every = [1, 2]", "does not change what a run learns"),
        ("settings.dim = 8\ngrid.dim = [16]", "both settings and grid"),
        ("[grid]\ndim = [96, 97]", "not divisible"),
        ("[grid]\npos = ['rope', 'ropey']", "unknown scheme 'ropey'"),
        ("[grid]\ndata = ['task:cpy']", "cpy"),
        ("evaluate = 3", "evaluate 1: must be a table"),
        ("[evaluate]\nout = 'here'", "out cannot be set"),
        ("[evaluate]\nlengths = ['4y']", "'4y' is not a length"),
        ("[evaluate]\nscalings = ['yarm']", "Did you mean 'yarn'"),
        ("[evaluate]\nprotocol = 'chunk'", "Did you mean 'chunks'"),
        ("[evaluate]\nstride = 999", "would skip tokens"),
        ("[evaluate]\nmax_tokens = 0", "max-tokens must be at least 1"),
        ("[evaluate]\nencoding = 'cp1252'", "describe --data"),
        ("grid.pos = ['rope', 'alibi']\nprobe.scalings = ['yarn']", 'probe 1: .*"alibi". Add where'),
        ("[probe]\nprobes = ['ordre']", "Did you mean 'order'"),
        ("[probe]\ndistances = [1, 2]", "that far apart"),
        ("[[group]]\n[[group]]\nprobe.where.pos = 't5'", "group 2: probe 1: `where` matches no run"),
        ("[fine_tune]\nsettings.dim = 48", "fine_tune 1: a fine-tune keeps its parent's shape"),
        ("[fine_tune]\nsettings.init_from = 'runs/rope'", "Leave out init_from"),
        ("[slurm]\nsetup = ['module load cuda']", "unknown key 'setup'"),
        ('[slurm]\npartition = "a\\nb"', "must be one word"),
    ],
)
def test_a_mistake_is_refused_before_any_work(text, message, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(UserError, match=f"study.toml.*{message}"):
        sweep(tmp_path / "study.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_things_is_refused(tmp_path):
    (tmp_path / "report.md").write_text("Mine")
    with pytest.raises(UserError, match="would be replaced: report"):
        sweep("smoke", out=tmp_path)
    (tmp_path / "sweep.json").write_text('{"format_version": 99, "runs": [], "failures": []}')
    with pytest.raises(UserError, match="Upgrade minigpt"):
        sweep("smoke", out=tmp_path)


def test_a_timing_runs_last_and_alone(plan, tmp_path):
    made = plan("seeds = [0, 1]\n[[probe]]\nprobes = ['decoding']\n[[evaluate]]\nwhere.seed = 0")
    state = SweepState(tmp_path, list(made.jobs.values()), "", "")
    first, second, evaluation, timing, _ = state.jobs
    assert next_job(state, [first]) == second and next_job(state, [first, second]) is None
    state.seconds |= {first.name: 1, second.name: 1}
    assert next_job(state, []) == evaluation and next_job(state, [evaluation]) is None
    state.seconds[evaluation.name] = 1
    assert next_job(state, []) == timing and next_job(state, [timing]) is None


def test_jobs_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert local.slots("auto", None) == ["cuda:0", "cuda:1"]
    assert local.slots("cuda", 3) == ["cuda:0", "cuda:1", "cuda:0"]
    assert local.slots("cuda:1", 2) == ["cuda:1", "cuda:1"]


@pytest.mark.parametrize(("quota", "count"), [("max", 8), ("350000", 3), ("50000", 1)])
def test_jobs_fill_the_cores_of_a_container(quota, count, monkeypatch, tmp_path):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(local, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    assert local.slots("cpu", None) == ["cpu"] * count
