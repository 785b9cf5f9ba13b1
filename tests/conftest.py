import gc
import os
import random
from contextlib import contextmanager

import pytest
from hypothesis import settings

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the machine may be shared
gc.set_threshold(100_000)  # with torch and transformers loaded, each collection is slow

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--scheme-file", help="also run the conformance tests on what this file registers")
    parser.addoption("--device", default="cpu", help="run the model, conformance and training tests there")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: says nothing about another --device")
    os.environ["MINIGPT_TEST_DEVICE"] = config.getoption("--device")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") != "cpu":
        kept = [item for item in items if item.path.parent.name in ("model", "positions", "training")]
        items[:] = [item for item in kept if not item.get_closest_marker("cpu_only")]


def pytest_sessionstart(session):
    from minigpt.support.devices import pick_device
    from minigpt.support.errors import UserError

    try:
        pick_device(session.config.getoption("--device"))
    except UserError as error:
        raise pytest.UsageError(str(error)) from error


def pytest_generate_tests(metafunc):
    """`pos` is every scheme, and `own_scaling` every scaling of a user's. The examples count as a user's."""
    if {"pos", "own_scaling"} & set(metafunc.fixturenames):
        with _registries_restored() as (schemes, scalings):
            _load_own_code(metafunc.config)
            own = [name for name, method in scalings.items() if not method.is_built_in]
            for fixture, names in (("pos", list(schemes)), ("own_scaling", own)):
                if fixture in metafunc.fixturenames:
                    metafunc.parametrize(fixture, names)


def _load_own_code(config):
    from minigpt.positions.own_code import run_scheme_file

    for path in filter(
        None, [*sorted(config.rootpath.glob("examples/*.py")), config.getoption("--scheme-file")]
    ):
        run_scheme_file(path)


@contextmanager
def _registries_restored():
    from minigpt.positions.registry import SCHEMES
    from minigpt.positions.scalings import SCALINGS

    before = [(registry, dict(registry)) for registry in (SCHEMES, SCALINGS)]
    yield SCHEMES, SCALINGS
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Tests never touch the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["MINIGPT_CACHE"] = str(folder)
    return folder


@pytest.fixture(autouse=True)
def own_code(request):
    """What a test registers is forgotten after it."""
    with _registries_restored():
        if {"pos", "own_scaling"} & set(request.fixturenames):
            _load_own_code(request.config)
        yield


@pytest.fixture(params=["kernels", "plain"])
def either_path(request, monkeypatch):
    monkeypatch.setattr("minigpt.kernels.ENABLED", request.param == "kernels")


@pytest.fixture
def blank_figures(monkeypatch):
    """Drawing takes most of a command's time, so tests that read only its text do without."""
    from minigpt.report.document import Picture

    monkeypatch.setattr(Picture, "files", {"svg": b"<svg/>", "pdf": b""})
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **options: None)


@pytest.fixture(scope="session", autouse=True)
def jobs_in_this_process():
    """A worker takes longer to start than a tiny sweep to run. A test of workers asks for `workers`."""
    from minigpt import UserError
    from minigpt.sweep import jobs, local, session

    def run_here(state, devices):
        while job := local.next_job(state):
            try:
                jobs.do_work(job, devices[0])
                state.end(job, "")
            except UserError as error:
                state.end(job, str(error))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "run_locally", run_here)
        yield run_here


@pytest.fixture
def workers(monkeypatch):
    from minigpt.sweep import local, session

    monkeypatch.setattr(session, "run_locally", local.run_locally)


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    """A folder of 40 made-up documents, each of about 600 bytes."""
    folder, choose = tmp_path_factory.mktemp("documents"), random.Random(0).choice
    animals, verbs = ["dog", "man", "cat", "owl", "räv"], ["bit", "saw", "fed", "chased"]
    for number in range(40):
        sentences = (f"The {choose(animals)} {choose(verbs)} the {choose(animals)}." for _ in range(27))
        (folder / f"{number:02}.txt").write_text(" ".join(sentences), encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def tiny(documents):
    """Settings that train in a fraction of a second."""
    shape = {"layers": 2, "heads": 2, "dim": 16, "context": 16, "batch_size": 4, "steps": 20}
    if (device := os.environ["MINIGPT_TEST_DEVICE"]) != "cpu":
        shape |= {"precision": "fp32", "compile": "off"}
    return shape | {"data": str(documents), "tokenizer": "byte", "device": device}


@pytest.fixture(scope="session")
def rope_run(tiny, tmp_path_factory):
    import minigpt

    return minigpt.train(**tiny | {"steps": 150}, out=tmp_path_factory.mktemp("runs") / "rope")


@pytest.fixture(scope="session")
def learned_run(tiny, tmp_path_factory):
    import minigpt

    return minigpt.train(**tiny, pos="learned", out=tmp_path_factory.mktemp("runs") / "learned")
