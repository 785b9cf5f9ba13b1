"""Sweeps of tiny models, carried out for real."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import loky
import psutil
import pytest
from filelock import FileLock
from support import undo_last_save, weights_file

import minigpt
from minigpt import sweep
from minigpt.cli import main
from minigpt.report.writing import write_report
from minigpt.runs.checkpoints import latest_checkpoint
from minigpt.runs.folder import read_metrics
from minigpt.sweep import jobs, local, session, slurm
from minigpt.sweep import plan as sweep_plan
from minigpt.training.defaults import todays_defaults
from minigpt.training.recorder import Recorder

STUDY = """
seeds = [0]
[settings]
steps = 120
save_every = 0
eval_every = 0
dropout = 0.1
[evaluate]
lengths = ["1x", "2x"]
scalings = ["none"]
[fine_tune]
settings = { context = 32, steps = 4, rope_scaling = "linear", save_every = 2 }
"""


@pytest.fixture(scope="module", autouse=True)
def quick():
    """Drawing a plot and writing a report each take longer than these sweeps do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "write_report", lambda folders, _: (folders[0] / "report.html", [], ""))
        patch.setattr(Recorder, "draw_loss", lambda self: None)
        yield


def write(folder, tiny, text, **settings):
    """A sweep file whose preset is the tiny model."""
    preset = "".join(f"{name} = {json.dumps(value)}\n" for name, value in (tiny | settings).items())
    (folder / "tiny.toml").write_text(preset)
    (folder / "study.toml").write_text(f"preset = '{folder / 'tiny.toml'}'\n{text}")
    return folder / "study.toml"


def failing_sweep(file, **options):
    with pytest.raises(minigpt.UserError, match="jobs failed") as raised:
        sweep(file, **options)
    return raised.value.result


def states(file, out):
    return [run["state"] for run in sweep(file, out=out, dry_run=True)["runs"]]


def stamps(out):
    return {path: path.stat().st_mtime_ns for path in (out / "runs").rglob("*") if path.is_file()}


def figures(out):
    runs = json.loads((out / "sweep.json").read_bytes())["runs"]
    results = [json.loads((out / path).read_bytes())["rows"] for run in runs for path in run["results"]]
    return {run["folder"]: weights_file(out / run["folder"]) for run in runs}, results


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    file = write(folder, tiny, STUDY)
    assert not sweep(file, out=folder / "out")["failures"]
    return file, folder / "out"


@pytest.fixture
def moved(unbroken, tmp_path):
    return shutil.copytree(unbroken[1], tmp_path / "moved")


@contextmanager
def in_training(file, out):
    """A script with no main guard, once its first run has taken a new step."""
    script, here = out.with_name("script.py"), out.with_name("here")
    script.write_text("import sys, minigpt.cli\nsys.exit(minigpt.cli.main(sys.argv[1:]))")
    here.mkdir(exist_ok=True)
    (here / "tokenize.py").write_text("raise RuntimeError('This is no part of Python.')")
    steps = sum(len(read_metrics(folder)) for folder in out.glob("runs/*"))
    command = [sys.executable, script, "sweep", file, "--out", out, "--jobs", "2"]
    with subprocess.Popen(
        command, cwd=here, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            while sum(len(read_metrics(folder)) for folder in out.glob("runs/*")) <= steps:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.005)
            yield process
        finally:
            process.kill()


def test_a_sweep_that_is_stopped_and_killed_ends_with_the_same_results(unbroken, workers, tmp_path):
    file, out = unbroken[0], tmp_path / "out"
    with in_training(file, out) as process:
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert process.wait() == 130 and "Traceback" not in process.stderr.read()
    [run] = out.glob("runs/*")
    stopped_at = len(read_metrics(run))
    assert [int(path.stem[5:]) for path in run.glob("checkpoints/*")] == [stopped_at]
    assert not json.loads((out / "sweep.json").read_bytes())["failures"]

    with in_training(file, out) as process:
        children = psutil.Process(process.pid).children()
        [worker] = [child for child in children if "popen_loky" in " ".join(child.cmdline())]
        worker.suspend()  # so that the training is still under way at the kill
        with pytest.raises(minigpt.UserError, match="another sweep is running"):
            sweep(file, out=out)
        process.kill()
        process.wait()
        assert states(file, out) == ["cut off", "new"]
        worker.resume()
        assert not sweep(file, out=out, jobs=1)["failures"]
    assert not [child for child in children if child.is_running() and child.status() != "zombie"]
    assert figures(out) == figures(unbroken[1])
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 121))

    before, index = stamps(out), (out / "sweep.json").read_bytes()
    sweep(file, out=out)
    assert stamps(out) == before and (out / "sweep.json").read_bytes() == index


def test_a_moved_sweep_resumes_its_fine_tune_and_runs_only_what_was_added(unbroken, moved, tiny, tmp_path):
    [tune] = moved.glob("runs/*tuned*")
    undo_last_save(tune)
    before = {path: stamp for path, stamp in stamps(moved).items() if tune not in path.parents}
    file = write(tmp_path, tiny, STUDY.replace("[0]", "[0, 1]") + "where.seed = 0")
    assert states(file, moved) == ["finished", "new", "cut off"]

    outcome = sweep(file, out=moved, jobs=1)
    assert [(run["finished"], len(run["results"])) for run in outcome["runs"]] == [(True, 1)] * 2 + [
        (True, 0)
    ]
    assert before.items() <= stamps(moved).items()
    assert weights_file(tune) == weights_file(unbroken[1] / "runs" / tune.name)


def test_nothing_made_another_way_is_reused(moved, tiny, documents, tmp_path):
    text = shutil.copytree(documents, tmp_path / "text")

    def after(study=STUDY, **settings):
        return states(write(tmp_path, tiny, study, data=str(text), **settings), moved)

    before = stamps(moved)
    assert after() == ["finished", "finished"]
    assert after(lr=0.01) == ["new", "new"]
    assert after(STUDY.replace("2x", "3x")) == ["trained", "finished"]
    assert stamps(moved) == before

    [config] = moved.glob("runs/rope-layers*/config.json")
    record = json.loads(config.read_bytes())
    config.write_text(json.dumps(record | {"id": "trained-again"}))
    assert after() == ["trained", "new"]  # the evaluation and the fine-tune are of other weights
    config.write_text(json.dumps(record | {"settings": record["settings"] | {"lr": 0.5}}))
    assert after() == ["new", "new"]
    config.write_text(json.dumps(record))
    (text / "07.txt").write_text("The owl fed the dog. " * 30)
    assert after() == ["new", "new"]


def test_a_run_that_is_copied_in_is_adopted_if_it_is_the_same(rope_run, tiny, tmp_path):
    file, out = write(tmp_path, tiny, "", steps=150), tmp_path / "out"
    preview = sweep(file, out=out, dry_run=True)
    assert preview["seconds_left"] > 0 and not out.exists()
    config = shutil.copytree(rope_run, out / preview["runs"][0]["folder"]) / "config.json"
    record = json.loads(config.read_bytes())
    del record["settings"]["rope_values"]  # as an earlier release wrote it
    config.write_text(json.dumps(record))
    before = stamps(out)
    assert sweep(file, out=out)["seconds"] == rope_run.summary["train_seconds"]
    assert stamps(out) == before

    config.write_text(json.dumps(record | {"hashes": record["hashes"] | {"train": "of another text"}}))
    [run] = sweep(file, out=out, dry_run=True)["runs"]
    assert (run["state"], run["folder"]) == ("new", f"runs/{config.parent.name}-2")


def test_a_failure_spares_the_rest_and_the_report(workers, tiny, documents, tmp_path, capsys):
    missing, out = tmp_path / "late.txt", tmp_path / "out"
    study = f"grid.data = ['{missing}', '{documents}']\nevaluate.lengths = ['1x']\nprobe.probes = ['order']"
    file = write(tmp_path, tiny, study, steps=1)
    with pytest.raises(SystemExit) as stop:
        main(["sweep", str(file), "--out", str(out), "--jobs", "2"])
    index, printed = json.loads((out / "sweep.json").read_bytes()), capsys.readouterr()
    failed, *skipped = index["failures"]
    assert stop.value.code == 1 and f"Report: {out / 'report.html'}" in printed.out
    assert [(run["finished"], len(run["results"])) for run in index["runs"]] == [(False, 0), (True, 2)]
    assert "late.txt" in failed["cause"] and failed["cause"] in (out / failed["log"]).read_text()
    assert [job["cause"] for job in skipped] == [f"skipped, since {failed['job']} did not finish"] * 2
    assert f"{failed['cause']}\n  Log: {out / failed['log']}" in printed.err
    assert states(file, out) == ["new", "finished"]


def test_own_schemes_and_wandb_reach_the_jobs_and_a_dead_job_is_tried_again(
    workers, jobs_in_this_process, tiny, tmp_path, monkeypatch
):
    code = tmp_path / "mine.py"
    code.write_text(
        "import os, minigpt\n"
        "minigpt.register_scheme('mine', minigpt.Scheme)\n"
        "@minigpt.register_scheme('fatal')\n"
        "class Fatal(minigpt.Scheme):\n"
        "    def __init__(self, layout):\n"
        "        print('My last words')\n"
        "        os.kill(os.getpid(), 9) if os.getenv('FATAL') else super().__init__(layout)\n"
    )
    file, out = write(tmp_path, tiny, "grid.pos = ['fatal', 'mine']", steps=2), tmp_path / "my-study"
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("FATAL", "1")
    outcome = failing_sweep(file, out=out, jobs=1, scheme_file=code, wandb=True)
    [failure], run = outcome["failures"], out / outcome["runs"][1]["folder"]
    assert failure["job"].startswith("fatal") and "was killed" in failure["cause"]
    assert "My last words" in (out / failure["log"]).read_text()
    assert outcome["report"]
    [mirror] = run.glob("wandb/offline-run-*/*.wandb")
    assert b"my-study" in mirror.read_bytes()
    assert json.loads((run / "config.json").read_bytes())["settings"]["wandb_group"] == "my-study"

    monkeypatch.delenv("FATAL")
    monkeypatch.setattr(session, "run_locally", jobs_in_this_process)
    assert [run["finished"] for run in sweep(file, out=out, scheme_file=code)["runs"]] == [True, True]
    with pytest.raises(minigpt.UserError, match="Give its --scheme-file"):
        sweep(file, out=out)


def test_an_idle_worker_ends_with_its_sweep_and_needs_no_signal(tmp_path):
    """Windows cannot catch SIGTERM, and loky's workers outlive a parent that is killed."""
    with loky.ProcessPoolExecutor(1) as pool:
        with FileLock(tmp_path / "lock") as lock:
            pool.submit(local._watch_the_sweep, lock.lock_file).result()
            worker = psutil.Process(pool.submit(os.getpid).result())
        deadline = time.monotonic() + 60
        while worker.is_running():
            assert time.monotonic() < deadline
            time.sleep(0.01)


class Cluster:
    """Takes submitit's real batch scripts. Once `open`, it runs one of them at each look at the queue."""

    def __init__(self, folder):
        self.folder, self.open, self.status = folder, False, {}
        folder.mkdir()
        programs = {
            "sbatch": f'n=$(ls {folder} | grep -c job); cp "$1" {folder}/$n.job; echo Submitted batch job $n',
            "srun": 'while [ "${1#/}" = "$1" ] || [ ! -x "$1" ]; do shift; done; exec "$@"',
            "squeue": "",
        }
        for name, script in programs.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)

    def submitted(self):
        jobs = {}
        for path in sorted(self.folder.glob("*.job")):
            lines = [line[10:] for line in path.read_text().splitlines() if line.startswith("#SBATCH --")]
            jobs[path.stem] = dict(line.partition("=")[::2] for line in lines)
        return jobs

    def queue(self):
        waiting = {number: flags for number, flags in self.submitted().items() if number not in self.status}
        if waiting and self.open:
            number, flags = next(iter(waiting.items()))
            blocked = self.status.get(flags.get("dependency", "").removeprefix("afterok:"))
            command, env = ["bash", self.folder / f"{number}.job"], os.environ | {"SLURM_JOB_ID": number}
            self.status[number] = blocked or subprocess.run(command, env=env, capture_output=True).returncode
        elif waiting:
            signal.raise_signal(signal.SIGINT)  # the user is tired of waiting
        return {flags["job-name"]: number for number, flags in waiting.items()}


def test_slurm_gets_each_job_once_with_its_dependency(tiny, documents, tmp_path, monkeypatch):
    cluster = Cluster(tmp_path / "cluster")
    monkeypatch.setenv("PATH", f"{cluster.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_queue", cluster.queue)
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    study = f"grid.data = ['{documents}', 'missing.txt']\nevaluate.lengths = ['1x']\n"
    file = write(
        tmp_path, tiny, study + "slurm = { partition = 'short', timeout_min = 9, gpus = 1 }", steps=1
    )
    with pytest.raises(KeyboardInterrupt, match="scancel 0 1 2 3"):
        sweep(file, out=tmp_path / "out", executor="slurm")

    cluster.open = True
    outcome = failing_sweep(file, out=tmp_path / "out", executor="slurm")
    jobs = cluster.submitted().values()
    assert [job.get("dependency") for job in jobs] == [None, None, "afterok:0", "afterok:1"]
    assert {(job["partition"], job["time"], job["gpus-per-node"]) for job in jobs} == {("short", "9", "1")}
    assert [(run["finished"], len(run["results"])) for run in outcome["runs"]] == [(True, 1), (False, 0)]
    assert [failure["cause"][:7] for failure in outcome["failures"]] == ["no file", "skipped"]


def test_slurm_waits_for_a_controller_that_restarts_and_for_files_that_show_late(
    tiny, tmp_path, monkeypatch, capsys
):
    submitted, polls = [], iter(range(99))

    def queue():
        poll = next(polls)
        if poll in (1, 2):
            raise minigpt.UserError("squeue failed")
        if poll == 8:
            jobs.do_work(*submitted, "cpu")
        return {}

    monkeypatch.setattr(session, "require_slurm", lambda: None)
    monkeypatch.setattr(slurm, "_submit", lambda job, *others: submitted.append(job))
    monkeypatch.setattr(slurm, "_queue", queue)
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    [run] = sweep(write(tmp_path, tiny, "", steps=1), out=tmp_path / "out", executor="slurm")["runs"]
    assert run["finished"] and capsys.readouterr().err.count("squeue failed") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR2")
def test_at_the_time_limit_a_job_saves_before_submitit_queues_it_again(tiny, tmp_path, monkeypatch):
    saved, log, out = [], Recorder.log, tmp_path / "out"

    def log_then_signal(recorder, row):
        log(recorder, row)
        if row["step"] == 7:
            signal.raise_signal(signal.SIGUSR2)

    monkeypatch.setattr(Recorder, "log", log_then_signal)
    monkeypatch.setattr(os, "dup2", lambda *streams: None)
    monkeypatch.setattr(session, "run_locally", lambda state, devices: jobs.run_job(*state.left(), "cpu"))
    before = signal.signal(
        signal.SIGUSR2, lambda *_: saved.append(latest_checkpoint(*out.glob("runs/*")).step)
    )
    with pytest.raises(SystemExit):
        sweep(write(tmp_path, tiny, ""), out=out)
    signal.signal(signal.SIGUSR2, before)
    assert saved == [7]


@pytest.mark.parametrize("trouble", ["moved", "moved, by a relative path", "unreadable"])
def test_a_finished_sweep_loses_nothing_while_its_text_is_away(
    trouble, tiny, documents, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    text = Path(shutil.copy(documents / "00.txt", "text.txt"))
    name = str(text if "relative" in trouble else text.absolute())
    file, out = write(tmp_path, tiny, "", steps=1, data=name), tmp_path / "out"
    sweep(file, out=out)
    index = (out / "sweep.json").read_bytes()
    text.rename("elsewhere")
    if trouble == "unreadable":
        text.write_bytes(b"\0\0")
    with pytest.raises(minigpt.UserError, match=r"text\.txt"):
        sweep(file, out=out)
    assert (out / "sweep.json").read_bytes() == index


def test_a_missing_tokenizer_is_not_taken_for_a_hub_id(tiny, rope_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = Path(shutil.copy(rope_run.folder / "tokenizer.json", "mine.json"))
    file = write(tmp_path, tiny, "", steps=1, tokenizer="mine.json")
    sweep(file, out="out")
    tokenizer.unlink()
    with pytest.raises(minigpt.UserError, match=r"cannot read mine\.json"):
        sweep(file, out="out")


def test_a_missing_data_set_folder_is_not_taken_for_a_hub_id(tiny, documents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    Path("set/train.txt").write_bytes(b"\n".join(path.read_bytes() for path in sorted(documents.iterdir())))
    file = write(tmp_path, tiny, f"grid.data = ['{documents}', 'hf:set']", steps=1)
    sweep(file, out="out", jobs=1)
    Path("set").rename("elsewhere")
    with pytest.raises(minigpt.UserError, match="cannot read hf:set"):
        sweep(file, out="out")


def test_a_folder_keeps_the_defaults_that_it_began_with(tiny, tmp_path, monkeypatch):
    settings = {name: tiny[name] for name in ("data", "tokenizer", "context")}
    spec = {"preset": "smoke", "settings": settings, "fine_tune": {"settings": {"context": 32}}}
    first = sweep(spec, out=tmp_path / "old", jobs=1)["runs"]

    later = todays_defaults()
    later.settings["lr"], later.presets["smoke"]["steps"], later.fine_tune["warmup"] = 0.5, 7, 0.9
    monkeypatch.setattr(sweep_plan, "todays_defaults", lambda: later)
    old, new = (
        sweep(spec, out=tmp_path / name, seeds=[0, 1], dry_run=True)["runs"] for name in ("old", "new")
    )
    assert [run["folder"] for run in old if run["state"] == "finished"] == [run["folder"] for run in first]
    assert [run["settings"]["steps"] for run in (*old[:2], *new[:2])] == [40, 40, 7, 7]


def test_a_sweep_from_flags_evaluates_trains_no_twin_and_prints_its_report(
    tiny, rope_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(session, "write_report", write_report)
    write(tmp_path, tiny, "", steps=2)
    flags = [
        "--config",
        str(tmp_path / "tiny.toml"),
        "--out",
        str(tmp_path / "out"),
        "--models",
        str(rope_run),
    ]
    grid = ["--grid", "pos=NoPE,rope", "rope_theta=1e2", "--grid", "rope-theta=500", "--baseline", "pos=none"]
    assert main(["sweep", *flags, *grid]) == 0
    printed = capsys.readouterr()
    assert "3 of 3 runs are trained" in printed.out and " left" in printed.err
    assert re.search(r"\| none.*baseline", printed.out) and "16 times" in printed.out
    assert "steps 150" in (tmp_path / "out" / "report.md").read_text("utf-8")
    monkeypatch.undo()
    assert main(["sweep", *flags, *grid]) == 0
    assert "with 0 of 7 jobs to do" in capsys.readouterr().err


def test_twins_that_an_earlier_release_trained_are_kept(tiny, tmp_path, monkeypatch):
    spec = {"settings": {k: v for k, v in tiny.items() if k != "device"} | {"pos": "none", "steps": 1}}
    spec |= {"grid": {"rope_theta": [50, 500]}, "evaluate": {"lengths": "1x"}}
    with monkeypatch.context() as earlier:
        earlier.setattr(sweep_plan, "ignored_settings", lambda pos: set())
        minigpt.sweep(spec, out=tmp_path / "old", jobs=1)
    runs = minigpt.sweep(spec, out=tmp_path / "old", dry_run=True)["runs"]
    assert [run["state"] for run in runs] == ["finished", "finished"]
    assert len(minigpt.sweep(spec, out=tmp_path / "new", dry_run=True)["runs"]) == 1


def test_a_daemonic_process_may_start_workers(workers, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)  # as in a multiprocessing.Pool
    settings = {name: value for name, value in tiny.items() if name != "device"}
    assert (
        sweep({"settings": settings, "evaluate": {"lengths": "1x"}}, out=tmp_path, jobs=1)["failures"] == []
    )
    assert multiprocessing.current_process().daemon
