"""Have transformers load a checkpoint's config and its model, the network. No code in the folder is run.

An error here says "it" of the checkpoint, since importing.py puts the checkpoint's name before the message.
"""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from minigpt.hf.repository import ADAPTER, in_brief
from minigpt.support.devices import require_memory
from minigpt.support.errors import UserError, warn
from minigpt.support.files import read_json

SAFELY = {"trust_remote_code": False, "local_files_only": True}
GENERATIVE = ("ForCausalLM", "ForConditionalGeneration")
CHOOSE_ANOTHER = "Choose another model, such as hf:HuggingFaceTB/SmolLM-135M."
CHOOSE_SMALLER = "Choose a smaller model, or a larger machine."
MISMATCH = "config.json does not describe these weights: download or save the model again."
CPU = torch.device("cpu")


def load_config(folder: Path) -> Any:
    """Return the config of a causal model. What can be refused without the weights is refused here."""
    family = _check_files(folder)
    import transformers

    if family not in transformers.CONFIG_MAPPING:
        raise UserError(f"transformers has no {family}, and a model's own code is never run. Upgrade it.")
    config = transformers.AutoConfig.from_pretrained(folder, **SAFELY)
    # config.json may name kernels on the hub, which are code too.
    config._attn_implementation = config._experts_implementation = None

    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type", "default") not in ("default", *transformers.ROPE_INIT_FUNCTIONS):
        raise UserError(
            f"its RoPE type is {rope['rope_type']}, which transformers does not have. {CHOOSE_ANOTHER}"
        )
    theta = rope.get("rope_theta")
    if theta is not None and not theta > 0:  # attention would turn the angles' NaNs into zeros
        raise UserError(f"rope_theta in config.json is {theta}. Correct the file.")

    other_tasks = [
        name for name in config.architectures or [] if "For" in name and not name.endswith(GENERATIVE)
    ]
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if other_tasks or not is_causal:
        raise UserError(f"{', '.join(other_tasks) or family} is not a causal language model. Choose one.")
    return config


def _check_files(folder: Path) -> str:
    """Refuse what transformers would explain badly, or not at all. Return the `model_type`."""
    if (folder / ADAPTER).is_file():
        raise UserError(
            f"it holds a LoRA or other adapter ({ADAPTER}). Merge that into its base with peft's "
            "merge_and_unload, and save the result to a new folder with save_pretrained."
        )
    if not (folder / "config.json").is_file():
        raise UserError("it has no config.json. Name a model as transformers' save_pretrained writes it.")
    values = read_json(folder / "config.json")
    if not values.get("model_type"):
        if "format_version" in values:
            raise UserError("it is a minigpt run folder. Name it without hf:.")
        raise UserError(f"its architecture is not stated in config.json. {CHOOSE_ANOTHER}")
    if values.get("quantization_config"):
        raise UserError(f"its weights are quantised (quantization_config). {CHOOSE_ANOTHER}")
    if values.get("is_causal") is False:
        raise UserError(f"it attends in both directions (is_causal). {CHOOSE_ANOTHER}")
    for key in ("num_hidden_layers", "num_attention_heads", "hidden_size"):
        if isinstance(values.get(key), int) and values[key] < 1:
            raise UserError(f"{key} in config.json is {values[key]}. Correct the file.")
    layers = values.get("num_hidden_layers")
    if isinstance(layers, int):  # `require_room` builds every layer, which takes room even with no weights
        require_memory(1e5 * layers, CPU, f"a model of {layers:,} layers", CHOOSE_SMALLER)
    return values["model_type"]


def require_room(config: Any) -> None:
    """Refuse a model too large for the memory. It is counted on the meta device, where it takes none."""
    import transformers

    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=False
        )
    parameters = network.num_parameters()
    purpose = f"holding its {parameters / 1e6:,.0f} million parameters in float32"
    require_memory(4 * parameters, CPU, purpose, CHOOSE_SMALLER)


def load_network(folder: Path, config: Any) -> Any:
    """Return the network, if every weight is in the checkpoint: transformers would draw others at random."""
    import transformers

    # Load in this thread. Memory from the library's loading threads is not reused by ours, so converting
    # the network to our own model would leave two models' worth allocated.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    network, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        output_loading_info=True,
        **SAFELY,
    )
    if report["missing_keys"]:
        raise UserError(f"the tensor {min(report['missing_keys'])} is missing. {MISMATCH}")
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise UserError(f"{name} has the shape {list(stored)}, not {list(wanted)}. {MISMATCH}")
    # Older files also store RoPE's tables, which follow from config.json.
    unused = [name for name in report["unexpected_keys"] if "rotary_emb" not in name]
    if unused:
        warn(f"config.json has no place for {len(unused):,} of the stored tensors, such as {min(unused)}.")
    return network.eval()


@contextmanager
def using_transformers() -> Iterator[None]:
    """Within this block, the library's logs and progress bars are held back, and its errors become ours."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    shows_progress = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with redirect_stdout(sys.stderr):
            yield
    except UserError:
        raise
    except Exception as error:  # transformers raises nothing narrower
        raise UserError(f"transformers cannot run it ({in_brief(error)}). Check its files.") from error
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()
