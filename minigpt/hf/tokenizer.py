"""The tokenizer's files in a checkpoint."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from minigpt.data.tokenizer import START_TOKENS, Origin, Tokenizer, prepended_token
from minigpt.errors import UserError
from minigpt.hf.repository import Repository, read_json

COMPANIONS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
MORE_TEMPLATES = "additional_chat_templates/*.jinja"


class UnusableTokenizer(Tokenizer):
    """Stands in where a checkpoint has no tokenizer that fits, so that `model(ids)` still works."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy, pickle and notebooks probe for these
            raise AttributeError(name)
        raise UserError(self.reason)


def read_tokenizer(repository: Repository, config: dict[str, Any], vocab_size: int) -> Tokenizer:
    name = f"hf:{repository.source}"
    path = repository.find("tokenizer.json")
    if path is None:
        return UnusableTokenizer(
            f"{name} has no tokenizer.json, so it cannot read or write text. "
            "Save its tokenizer into the model's folder with transformers' save_pretrained."
        )
    tokenizer = Tokenizer.load(path, _start_token(path, config))
    if tokenizer.vocab_size > vocab_size:
        return UnusableTokenizer(
            f"the tokenizer of {name} has {tokenizer.vocab_size:,} tokens, its start token "
            f"{tokenizer.start_token} included, and the model only {vocab_size:,}. "
            "Use the model's own tokenizer.json, or resize_token_embeddings in transformers."
        )
    tokenizer.origin = read_origin(repository, config)
    return tokenizer


def read_origin(repository: Repository, config: dict[str, Any]) -> Origin | None:
    """As in transformers, generation_config.json overrules config.json on where a text ends."""
    if (path := repository.find("tokenizer.json")) is None:
        return None
    more = sorted(repository.folder.glob(MORE_TEMPLATES)) if repository.is_local else []
    files = repository.texts(*COMPANIONS, *(file.relative_to(repository.folder).as_posix() for file in more))
    ends = config.get("eos_token_id", 2 if config.get("model_type") in ("llama", "mistral") else None)
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        stated = json.loads(files["generation_config.json"])["eos_token_id"]
        ends = ends if stated is None else stated
    return Origin(
        token_ids={
            key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config
        },
        end_ids=[i for i in (ends if isinstance(ends, list) else [ends]) if isinstance(i, int)],
        expects_start=prepended_token(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))) is not None,
        post_processor=read_json(path).get("post_processor"),
        files=files,
    )


def token_files(tokenizer: Tokenizer) -> tuple[dict[str, Any], dict[str, str]]:
    """For an export: the token ids in config.json, and each file's text. A checkpoint keeps its own."""
    start, origin = tokenizer.start_id, tokenizer.origin
    # In our own models, one document ends where the next starts.
    ids = origin.token_ids if origin else {"bos_token_id": start, "eos_token_id": start}
    files = {
        "tokenizer.json": _tokenizer_json(tokenizer),
        "tokenizer_config.json": _tokenizer_config(tokenizer),
    }
    for name, text in origin.files.items() if origin else ():
        if name in COMPANIONS or (
            Path(name).parts[1:] == (Path(name).name,) and Path(name).match(MORE_TEMPLATES)
        ):
            files[name] = text
    return ids, files


def _tokenizer_json(tokenizer: Tokenizer) -> str:
    if tokenizer.origin:
        return json.dumps(
            json.loads(tokenizer.to_json()) | {"post_processor": tokenizer.origin.post_processor}
        )
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    if backend.decode(backend.encode(" a", add_special_tokens=False).ids) == "a":
        # `Tokenizer` doubles a first space that would be lost. Elsewhere, the file itself must do so.
        doubling = normalizers.Replace(tokenizers.Regex(r"\A "), "  ")
        others = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([doubling, *others])
    return backend.to_str()


def _tokenizer_config(tokenizer: Tokenizer) -> str:
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token"), tokenizer.start_token)
    if origin := tokenizer.origin:
        special = {
            t["id"]: t["content"] for t in json.loads(tokenizer.to_json())["added_tokens"] if t["special"]
        }
        ids = origin.token_ids | {"eos_token_id": next(iter(origin.end_ids), None)}
        named = {
            name: special[i] for name in named if isinstance(i := ids.get(f"{name}_id"), int) and i in special
        }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a family's own class would rebuild the pipeline
        "split_special_tokens": not origin,  # as in minigpt, their spelling in a text is ordinary text
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return json.dumps(named | config, indent=2) + "\n"


def _start_token(path: Path, config: dict[str, Any]) -> str | None:
    """Where no token has a usual name: the one that config.json puts before a document, or else after one.

    It must be special: transformers writes the ids 1 and 2 by default, whatever they stand for.
    """
    try:
        added = read_json(path)["added_tokens"]
        special = {token["id"]: token["content"] for token in added if token["special"]}
    except (KeyError, TypeError):
        return None  # `Tokenizer.load` says what is wrong with the file
    if not set(START_TOKENS).isdisjoint(special.values()):
        return None
    named = (
        ids if isinstance(ids, list) else [ids] for ids in map(config.get, ("bos_token_id", "eos_token_id"))
    )
    return next((special[i] for ids in named for i in ids if isinstance(i, int) and i in special), None)
