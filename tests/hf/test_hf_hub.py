"""Loading by hub id, with a folder in the place of the hub."""

import shutil
from unittest.mock import MagicMock

import pytest
from hf_reference import TOLERANCE, edit_config, gap, logits, our_model, their_model
from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import filter_repo_objects

from minigpt import hf
from minigpt.data.vocabularies import byte_tokenizer
from minigpt.support.errors import UserError

COMMIT = "a" * 40


class FakeHub:
    def __init__(self, folder, cache):
        self.folder, self.cache, self.downloads = folder, cache / "models--lab--tiny", []

    def snapshot(self, repo_id, revision, allow_patterns):
        snapshot = self.cache / "snapshots" / COMMIT
        for folder in (snapshot, self.cache / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.cache / "refs" / "main").write_text(COMMIT)
        names = sorted(path.name for path in self.folder.iterdir())
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            if not (snapshot / name).exists():
                self.downloads.append((name, revision))
                shutil.copy(self.folder / name, snapshot)
        return str(snapshot)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub.snapshot)
    return hub


def test_only_the_files_needed_are_fetched_once_and_from_one_commit(hub):
    reference = their_model()
    reference.save_pretrained(hub.folder, max_shard_size="100KB")
    shards = sorted(path.name for path in hub.folder.glob("*.safetensors"))
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors"):
        (hub.folder / unwanted).touch()
    for _ in range(2):
        assert gap(hf.load("lab/tiny")[0], logits(reference)) < TOLERANCE
    first = ["config.json", "generation_config.json", "model.safetensors.index.json"]
    assert hub.downloads == [(name, None) for name in first] + [(name, COMMIT) for name in shards]


@pytest.mark.parametrize("client", [snapshot_download, MagicMock(side_effect=ConnectionError)])
def test_a_cached_model_loads_with_no_network(hub, monkeypatch, client):
    their_model().save_pretrained(hub.folder)
    hf.load("lab/tiny")
    monkeypatch.setattr("huggingface_hub.snapshot_download", client)  # the real one is offline in tests
    assert gap(hf.load("lab/tiny")[0], logits(their_model())) < TOLERANCE


@pytest.mark.parametrize(
    "changes", [{"model_type": "t5"}, {"num_hidden_layers": 10**9}, {"vocab_size": 10**12}]
)
def test_a_refusal_fetches_no_weights(hub, changes):
    their_model().save_pretrained(hub.folder)
    edit_config(hub.folder, **changes)
    with pytest.raises(UserError):
        hf.load("lab/tiny")
    assert hub.downloads == [("config.json", None), ("generation_config.json", None)]


def test_a_whole_cached_model_never_asks_the_hub(hub, monkeypatch):
    hf.export(our_model(), byte_tokenizer(), hub.folder)
    hf.load("lab/tiny")
    client = MagicMock()
    monkeypatch.setattr("huggingface_hub.snapshot_download", client)
    assert hf.load("lab/tiny")[1].encode("a") == [97]
    client.assert_not_called()


def test_a_local_folder_never_asks_the_hub(hub, tmp_path, monkeypatch):
    their_model().save_pretrained(tmp_path / "lab" / "tiny")
    monkeypatch.chdir(tmp_path)
    hf.load("lab/tiny")
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (errors.GatedRepoError("403", response=MagicMock()), "gated.*hf auth login"),
        (errors.RepositoryNotFoundError("404", response=MagicMock()), "no such model"),
        (ConnectionError(), "network"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_is_explained(hub, monkeypatch, error, reason):
    monkeypatch.setattr("huggingface_hub.snapshot_download", MagicMock(side_effect=error))
    with pytest.raises(UserError, match=f"hf:lab/tiny.*{reason}"):
        hf.load("lab/tiny")


def test_offline_and_not_in_the_cache():
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        hf.load("lab/tiny")
