"""A checkpoint's files as a folder on this machine: the user's own, or a snapshot of the hub.

`source` is what follows hf: in a model's name, so it is a folder or a hub id.
"""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from minigpt.support.errors import Damaged, UserError, warn
from minigpt.support.files import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
MORE_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.jinja",
    MORE_TEMPLATES,
    ADAPTER,
    INDEX,
]


def find_folder(source: str) -> Path:
    """Return the checkpoint's folder, with every file but the weights. A folder wins over a hub id."""
    from huggingface_hub import try_to_load_from_cache

    if re.search("[\ud800-\udfff]", source):  # Python holds a path's bytes that are not UTF-8 as these
        raise UserError("safetensors cannot open a path that is not UTF-8. Rename the folder.")
    if _is_local(source):
        return Path(source).expanduser()
    if Path(source).is_file() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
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


def fetch_weights(source: str, folder: Path, named_in_config: str | None) -> None:
    """Download the weights, and see that all are safetensors: transformers unpickles any other file."""
    names = _weight_files(folder, named_in_config)
    absent = [name for name in names if not (folder / name).is_file()]
    if absent and not _is_local(source):
        _download(source, absent, commit=folder.name)
    for name in names:
        path = folder / name
        if path.suffix == ".safetensors" and path.is_file():
            _require_floats(path)
        elif path.suffix == ".safetensors" and name != WEIGHTS:
            raise UserError(f"the shard {name} is missing. Download or save the model again.")
        else:
            raise UserError(
                f"it has no {WEIGHTS}. minigpt reads neither GGUF nor pickles such as pytorch_model.bin, "
                "which can run code. Load the model in transformers and call save_pretrained to convert it."
            )


def in_brief(error: Exception) -> str:
    """Return a library's error on one line."""
    message = " ".join(str(error).split())[:300].rstrip(".")
    return f"{type(error).__name__}: {message}"


def _is_local(source: str) -> bool:
    return bool(source) and Path(source).expanduser().is_dir()


def _weight_files(folder: Path, named_in_config: str | None) -> list[str]:
    """Return the files that transformers will open: one, or the shards that an index lists."""
    usual = WEIGHTS
    if (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file():
        usual = INDEX
    name = named_in_config or usual
    if not name.endswith(".index.json"):
        return [name]
    weight_map = read_json(folder / name).get("weight_map")
    if not isinstance(weight_map, dict):
        raise Damaged(f"{folder / name} is damaged (it has no weight_map)")
    shards = sorted(set(map(str, weight_map.values())))
    for shard in shards:
        if Path(shard).name != shard:
            raise Damaged(f"{folder / name} is damaged (it names {shard}, which is not beside it)")
    return shards


def _require_floats(path: Path) -> None:
    """Refuse quantised weights, which transformers would cast to floats without their scales."""
    try:
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118
                dtype = file.get_slice(name).get_dtype()
                if name.endswith(".weight") and dtype not in ("F64", "F32", "F16", "BF16"):
                    raise UserError(f"{name} is quantised ({dtype}). Choose the model's unquantised version.")
    except (OSError, SafetensorError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error


def _download(source: str, patterns: list[str], commit: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(source, revision=commit, allow_patterns=patterns))
    except errors.GatedRepoError:
        reason = "the model is gated. Accept its terms on its hub page, then run `hf auth login`."
    except errors.RepositoryNotFoundError:
        reason = (
            "there is no such folder, and the hub has no such model. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        reason = (
            "there is no such folder or complete download, and the hub is out of reach or refuses it. "
            "Check the spelling, the network and HF_HUB_OFFLINE."
        )
    except Exception as error:  # the hub's client passes on those of the network and the disk
        reason = (
            f"the download failed ({in_brief(error)}). Check the id, the network and the free disk space."
        )
    raise UserError(reason)
