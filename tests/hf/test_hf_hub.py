"""Loading by hub id, with a folder in the place of the hub."""

import shutil
from unittest.mock import MagicMock

import pytest
from hf_reference import TOLERANCE, edit_config, gap, logits, their_model
from huggingface_hub import errors

from minigpt import hf
from minigpt.errors import UserError

COMMIT = "a" * 40


class FakeHub:
    def __init__(self, folder, cache):
        self.folder, self.cache, self.requests = folder, cache / "models--lab--tiny", []

    def download(self, repo_id, name, revision):
        self.requests.append((name, revision))
        exists = (self.folder / name).exists()
        kept = self.cache / ("snapshots" if exists else ".no_exist") / COMMIT / name
        for folder in (kept.parent, self.cache / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.cache / "refs" / "main").write_text(COMMIT)
        if not exists:
            kept.touch()
            raise errors.RemoteEntryNotFoundError("404", response=MagicMock())
        return str(shutil.copy(self.folder / name, kept))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hub.download)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", MagicMock())
    return hub


def test_only_the_files_needed_are_fetched_once_and_from_one_commit(hub):
    reference = their_model()
    reference.save_pretrained(hub.folder, max_shard_size="100KB")
    shards = sorted(path.name for path in hub.folder.glob("*.safetensors"))
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors"):
        (hub.folder / unwanted).touch()
    for _ in range(2):
        assert gap(hf.load("lab/tiny")[0], logits(reference)) < TOLERANCE
    later = ["tokenizer.json", "model.safetensors", "model.safetensors.index.json", *shards]
    assert hub.requests == [("config.json", None)] + [(name, COMMIT) for name in later]


def test_a_mirror_may_answer_a_missing_file_with_a_plain_404(hub, monkeypatch):
    def download(repo_id, name, revision):
        if not (hub.folder / name).exists():
            not_found = errors.HfHubHTTPError("404", response=MagicMock(status_code=404))
            raise errors.LocalEntryNotFoundError("check your connection") from not_found
        return hub.download(repo_id, name, revision)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    reference = their_model()
    reference.save_pretrained(hub.folder, max_shard_size="100KB")
    assert gap(hf.load("lab/tiny")[0], logits(reference)) < TOLERANCE


@pytest.mark.parametrize("changes", [{"model_type": "t5"}, {"num_hidden_layers": 10**9}])
def test_a_refusal_fetches_no_weights(hub, changes):
    their_model().save_pretrained(hub.folder)
    edit_config(hub.folder, **changes)
    with pytest.raises(UserError):
        hf.load("lab/tiny")
    assert hub.requests == [("config.json", None)]


def test_a_local_folder_never_asks_the_hub(hub, tmp_path, monkeypatch):
    their_model().save_pretrained(tmp_path / "lab" / "tiny")
    monkeypatch.chdir(tmp_path)
    hf.load("lab/tiny")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (errors.GatedRepoError("403", response=MagicMock()), "gated.*hf auth login"),
        (errors.RepositoryNotFoundError("404", response=MagicMock()), "no such model"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_is_explained(hub, monkeypatch, error, reason):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", MagicMock(side_effect=error))
    with pytest.raises(UserError, match=f"hf:lab/tiny.*{reason}"):
        hf.load("lab/tiny")


def test_with_no_network_no_download_is_tried(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", MagicMock(side_effect=ConnectionError))
    with pytest.raises(UserError, match="network"):
        hf.load("lab/tiny")
    assert hub.requests == []


def test_offline_and_not_in_the_cache():
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        hf.load("lab/tiny")
