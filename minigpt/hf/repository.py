"""A checkpoint's files as a folder on this machine: the user's own, or a snapshot of the hub."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from minigpt.support.errors import UserError, warn

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
SMALL_FILES = [
    *("config.json", "generation_config.json", ADAPTER, INDEX),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
]
FLOATS = ("F64", "F32", "F16", "BF16")


def find_folder(source: str) -> Path:
    """The checkpoint's folder, with every file but the weights. A folder wins over a hub id."""
    from huggingface_hub import try_to_load_from_cache

    if re.search("[\ud800-\udfff]", source):  # how Python holds such bytes
        raise UserError("safetensors cannot open a path that is not UTF-8. Rename the folder.")
    if _is_local(source):
        return Path(source).expanduser()
    if Path(source).is_file() or not HUB_ID.fullmatch(source):
        raise UserError(
            "it is neither a folder nor a hub id. "
            "Name the folder that holds config.json, or an id such as hf:HuggingFaceTB/SmolLM-135M."
        )
    cached = try_to_load_from_cache(source, "config.json")
    if not isinstance(cached, str):
        return _download(source, SMALL_FILES, commit=None)
    folder = Path(cached).parent
    if (folder / "tokenizer_config.json").is_file() and any(folder.glob("*.safetensors")):
        return folder  # it was loaded before. With no network, asking the hub would take half a minute
    try:  # at the cached commit, so that a model does not change under the runs that began from it
        _download(source, SMALL_FILES, commit=folder.name)
    except UserError:
        warn(f"the hub is out of reach, so hf:{source} has only the files that are in the cache.")
    return folder


def fetch_weights(source: str, folder: Path, name: str | None) -> None:
    """Download the weights, and see that all are safetensors: transformers unpickles any other file."""
    names = _weight_files(folder, name)
    absent = [name for name in names if not (folder / name).is_file()]
    if absent and not _is_local(source):
        _download(source, absent, commit=folder.name)
    for name in names:
        if not name.endswith(".safetensors") or (name == WEIGHTS and not (folder / name).is_file()):
            raise UserError(
                f"it has no {WEIGHTS}. minigpt reads neither GGUF nor pickles such as pytorch_model.bin, "
                "which can run code. Load the model in transformers and call save_pretrained to convert it."
            )
        if not (folder / name).is_file():
            raise UserError(f"the shard {name} is missing. Download or save the model again.")
        _require_floats(folder / name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def _is_local(source: str) -> bool:
    return bool(source) and Path(source).expanduser().is_dir()


def _weight_files(folder: Path, name: str | None) -> list[str]:
    """The files that transformers will open. `name` is the one that config.json asks for, if any."""
    is_sharded = (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file()
    if name is None and is_sharded:
        name = INDEX
    if name is None or not name.endswith(".index.json"):
        return [name or WEIGHTS]
    weight_map = read_json(folder / name).get("weight_map")
    if not isinstance(weight_map, dict):
        raise damaged(folder / name, "it has no weight_map")
    shards = sorted(set(map(str, weight_map.values())))
    for shard in shards:
        if Path(shard).name != shard:
            raise damaged(folder / name, f"it names {shard}, which is not beside it")
    return shards


def _require_floats(path: Path) -> None:
    """transformers would cast quantised weights to floats, without their scales."""
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            types = {name: file.get_slice(name).get_dtype() for name in names if name.endswith(".weight")}
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from error
    for name, dtype in types.items():
        if dtype not in FLOATS:
            raise UserError(f"{name} is quantised ({dtype}). Choose the model's unquantised version.")


def damaged(path: Path, reason: object) -> UserError:
    return UserError(f"{path} is unreadable ({reason}). Delete it, then download or save the model again.")


def _download(source: str, patterns: list[str], commit: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(source, revision=commit, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise UserError(
            "the model is gated. Accept its terms on its hub page, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            "there is no such folder, and the hub has no such model. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise UserError(
            "there is no such folder or complete download, and the hub is out of reach or refuses it. "
            "Check the spelling, the network and HF_HUB_OFFLINE."
        ) from error
    except Exception as error:  # the hub's client passes on those of the network and the disk
        raise UserError(
            f"the download failed ({in_brief(error)}). Check the id, the network and the free disk space."
        ) from error


def in_brief(error: Exception) -> str:
    """A library's error on one line."""
    message = " ".join(str(error).split())[:300].rstrip(".")
    return f"{type(error).__name__}: {message}"
