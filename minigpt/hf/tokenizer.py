"""Read the tokenizer's files of a Hugging Face checkpoint, and write those of an export.

`backend` is a tokenizer of the `tokenizers` library, which our `Tokenizer` wraps. A tokenizer's `origin`
holds what else its checkpoint stated, and is None if it is not pretrained. data/tokenizer.py has both.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from minigpt.data.tokenizer import (
    NO_SUCH_TOKEN,
    START_TOKENS,
    Origin,
    Tokenizer,
    parsed,
    prepended_token,
    put_first,
)
from minigpt.hf.architecture import read_settings
from minigpt.hf.pretrained import SAFELY, using_transformers
from minigpt.hf.repository import MORE_TEMPLATES
from minigpt.hf.rope import write_rope
from minigpt.support.errors import Damaged, UserError
from minigpt.support.files import as_json, read_json

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
COMPANIONS = (  # the files that go unchanged from a checkpoint into an export
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class UnusableTokenizer(Tokenizer):
    """This stands in where a checkpoint has no tokenizer that fits, so that `model(ids)` still works."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.origin = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy, pickle and notebooks probe for these
            raise AttributeError(name)
        raise UserError(self.reason)


def read_tokenizer(source: str, folder: Path, config: Any) -> Tokenizer:
    """Read tokenizer.json as it stands. transformers rebuilds it, and loses SmolLM's rule for digits."""
    vocab_size = config.get_text_config().vocab_size
    if (folder / "tokenizer.json").is_file():
        spec = read_json(folder / "tokenizer.json")
    else:
        converted = getattr(_their_tokenizer(folder), "backend_tokenizer", None)
        if converted is None:
            return UnusableTokenizer(
                f"hf:{source} has no tokenizer.json, and no files that transformers can make one from, so it "
                "cannot read or write text. Save its tokenizer into the model's folder with save_pretrained."
            )
        spec = json.loads(converted.to_str())
    try:
        # Text-only Gemma 3 names an image token past its last embedding. Such a special token can be
        # dropped, since no text is encoded as one.
        added = spec.get("added_tokens", [])
        spec["added_tokens"] = [token for token in added if token["id"] < vocab_size or not token["special"]]
        backend = parsed(json.dumps(spec))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise Damaged(f"{folder / 'tokenizer.json'} is damaged ({error})") from error
    expects_start = prepended_token(backend) is not None
    tokenizer = Tokenizer(backend, _start_token(folder, backend, config))
    if tokenizer.vocab_size > vocab_size:
        return UnusableTokenizer(
            f"the tokenizer of hf:{source} has {tokenizer.vocab_size:,} tokens, its start token "
            f"{tokenizer.start_token} included, and the model only {vocab_size:,}. "
            "Use the model's own tokenizer.json, or resize_token_embeddings in transformers."
        )
    files = {}
    for pattern in (*COMPANIONS, MORE_TEMPLATES):
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            files[path.relative_to(folder).as_posix()] = path.read_text("utf-8-sig")
    tokenizer.origin = Origin(
        token_ids={key: getattr(config, key, None) for key in TOKEN_IDS},
        # If the start token is among them, it is the one that stands between documents.
        end_ids=sorted(_end_ids(config, files), key=lambda token: token != tokenizer.start_id),
        expects_start=expects_start,
        post_processor=spec.get("post_processor"),
        files=files,
        rope=_source_rope(config),
    )
    return tokenizer


def _source_rope(config: Any) -> dict[str, Any] | None:
    """Return the checkpoint's RoPE keys and lengths, or None if it is of a kind that we never export."""
    settings = read_settings(config)
    if settings is None:
        return None
    lengths = {"max_position_embeddings": config.max_position_embeddings, "context": settings.context}
    return write_rope(settings) | lengths


def _their_tokenizer(folder: Path) -> Any:
    """Return the tokenizer that transformers makes of a folder, or None."""
    import transformers

    with suppress(UserError), using_transformers():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **SAFELY)
        # With none of its files, it makes an empty one.
        for name in ["tokenizer.json", *tokenizer.vocab_files_names.values()]:
            if (folder / name).is_file():
                return tokenizer
    return None


def _start_token(folder: Path, backend: tokenizers.Tokenizer, config: Any) -> str | None:
    """Return the checkpoint's beginning-of-text token, or else its end-of-text token.

    None leaves the choice to `Tokenizer`, as when a special token has one of the names in START_TOKENS.
    """
    special = _special_tokens(backend)
    if not set(START_TOKENS).isdisjoint(special.values()):
        return None
    for token in _ids(config, "bos_token_id") + _ids(config, "eos_token_id"):
        if token in special:  # transformers writes the ids 1 and 2 by default, whatever they stand for
            return special[token]
    theirs = _their_tokenizer(folder)
    for role in ("bos_token", "eos_token"):
        if getattr(theirs, role, None) in backend.get_vocab():
            return getattr(theirs, role)
    return None


def _special_tokens(backend: tokenizers.Tokenizer) -> dict[int, str]:
    return {i: token.content for i, token in backend.get_added_tokens_decoder().items() if token.special}


def _end_ids(config: Any, files: dict[str, str]) -> list[int]:
    """Return the ids that end a text. As in transformers, generation_config.json overrules config.json."""
    stated = None
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        stated = json.loads(files["generation_config.json"])["eos_token_id"]
    return _as_list(stated) or _ids(config, "eos_token_id")


def _ids(config: Any, key: str) -> list[int]:
    """Return the ids under a key. A model that also reads images may state them in its text config."""
    return _as_list(getattr(config, key, None)) or _as_list(getattr(config.get_text_config(), key, None))


def _as_list(ids: Any) -> list[int]:
    if not isinstance(ids, list):
        ids = [ids]
    return [token for token in ids if isinstance(token, int)]


def token_files(tokenizer: Tokenizer, family: str, adds_start: bool) -> dict[str, str]:
    """Return the text of each of the tokenizer's files in an export. A pretrained one keeps its own.

    With `adds_start`, the exported tokenizer puts the start token before every text.
    """
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    files = {
        "tokenizer_config.json": _tokenizer_config(tokenizer, backend, family),
        "tokenizer.json": _tokenizer_json(backend, tokenizer, adds_start),
    }
    if tokenizer.origin:
        for name, text in tokenizer.origin.files.items():
            # The names may come from someone else's run, and must not lead out of the folder.
            if name in COMPANIONS or (len(Path(name).parts) == 2 and Path(name).match(MORE_TEMPLATES)):
                files[name] = text
    return files


def token_ids(tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    """Return the ids for an export's config.json, once the tokenizer's files are in the folder."""
    if tokenizer.origin is None:  # in our own models, one document ends where the next starts
        return dict.fromkeys(TOKEN_IDS, tokenizer.start_id)
    ids = {"pad_token_id": None} | tokenizer.origin.token_ids
    # A classifier finds the end of each padded text by this id, so it must be the one that pads.
    pad = getattr(_their_tokenizer(folder), "pad_token_id", None)
    if pad is not None and pad < tokenizer.vocab_size:
        ids["pad_token_id"] = pad
    return ids


def _tokenizer_json(backend: tokenizers.Tokenizer, tokenizer: Tokenizer, adds_start: bool) -> str:
    """Return a tokenizer.json that does by itself what `Tokenizer` does around it."""
    origin = tokenizer.origin
    if adds_start:
        put_first(backend, tokenizer.start_token)
    if not origin and backend.decode(backend.encode(" a", add_special_tokens=False).ids) == "a":
        # A first space would be lost, so it is doubled.
        steps = [normalizers.Replace(tokenizers.Regex(r"\A "), "  ")]
        if backend.normalizer:
            steps.append(backend.normalizer)
        backend.normalizer = normalizers.Sequence(steps)
    spec = json.loads(backend.to_str())
    model = spec["model"]
    has_bytes = model.get("byte_fallback") or "ByteLevel" in json.dumps(spec["pre_tokenizer"])
    if model["type"] == "BPE" and not has_bytes and model["unk_token"] is None:
        model["unk_token"] = NO_SUCH_TOKEN
    if origin and (origin.expects_start or not adds_start):
        spec["post_processor"] = origin.post_processor
    return json.dumps(spec)


def _tokenizer_config(tokenizer: Tokenizer, backend: tokenizers.Tokenizer, family: str) -> str:
    """Return a tokenizer_config.json under which transformers takes tokenizer.json as it stands."""
    origin = tokenizer.origin
    ids: dict[str, Any] = dict.fromkeys(TOKEN_IDS, tokenizer.start_id)
    if origin:
        ids = origin.token_ids | {"eos_token_id": next(iter(origin.end_ids), None)}
    special = _special_tokens(backend)
    config: dict[str, Any] = {}
    for key, token in ids.items():
        if isinstance(token, int) and token in special:
            config[key.removesuffix("_id")] = special[token]
    config.update(
        tokenizer_class="PreTrainedTokenizerFast",  # a family's own class would rebuild the pipeline
        split_special_tokens=not origin,  # as in minigpt, a "<|start|>" in a text is ordinary text
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
    # For Qwen2, transformers puts Qwen's pipeline in the place of any class that is not named here.
    if family == "qwen2":
        config["auto_map"] = {"AutoTokenizer": [None, "PreTrainedTokenizerFast"]}
    return as_json(config)
