"""`train`: from settings to a finished run folder."""

import errno
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from minigpt.presets import read_config
from minigpt.runs.checkpoints import save_weights
from minigpt.runs.folder import Run, resume_flags
from minigpt.settings import SESSION, Settings
from minigpt.support.devices import reuse_freed_memory
from minigpt.support.errors import UserError, note, surviving_closed_pipes
from minigpt.support.files import write_json
from minigpt.training.distributed import ProcessGroup, process_group
from minigpt.training.loop import require_finite, run_steps, validation_metrics
from minigpt.training.recorder import FolderRecorder, Recorder
from minigpt.training.resolve import spelt_out
from minigpt.training.start import Start, broadcast_start, new_run, resumed_run


@surviving_closed_pipes()
def train(config: str | os.PathLike[str] | None = None, *, resume: bool = False, **settings: Any) -> Run:
    """Train a model. `config` is a preset or a TOML file, and keywords such as `pos="rope"` override it."""
    flags = Settings.typed(settings)
    given = spelt_out(read_config(config, flags.get("pos")) | flags, keeps_auto=True)
    if resume and not given.get("out"):
        raise UserError("--resume needs the run's folder. Add --out FOLDER.")
    earlier = Run.open(given["out"]) if resume and Run.exists(Path(given["out"])) else None
    if earlier and "pos" not in flags:
        given = spelt_out(read_config(config, earlier.settings.pos) | flags, keeps_auto=True)
    # A job that is always launched with --resume must be able to start. A bare one has a wrong path.
    describes_a_run = config is not None or not given.keys() <= SESSION
    reuse_freed_memory()

    device = given.get("device", earlier.settings.device if earlier else "auto")
    with process_group(device) as group, ExitStack() as held:
        with group.main_may_refuse():
            begun = (
                _begin(given, earlier, resume and not describes_a_run, group, held) if group.is_main else None
            )
        start = broadcast_start(begun, group)
        if start.whole:
            return start.run
        start.model.to(group.device)
        if not group.is_main:
            run_steps(start.settings, start.model, start.corpus, group, Recorder(), None)
            return start.run
        try:
            _train_on_main(start, group)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"the disk is full ({error.strerror}). The last checkpoint is kept. Free some space, "
                f"then train again with: {resume_flags(start.run.folder)}"
            ) from error
        return start.run


def _begin(
    given: dict[str, Any], earlier: Run | None, must_exist: bool, group: ProcessGroup, held: ExitStack
) -> Start:
    if earlier:
        return resumed_run(given, earlier, group, held)
    if must_exist:
        raise UserError(
            f"there is no run in {given['out']} to resume. Check the path, or leave out --resume."
        )
    return new_run(given, group, held)


def _train_on_main(start: Start, group: ProcessGroup) -> None:
    s, corpus, model, folder = start.settings, start.corpus, start.model, start.run.folder
    parameters, tokens = sum(p.numel() for p in model.parameters()), s.steps * s.batch_size * s.context
    seen = "fresh examples" if corpus.task else f"{tokens / len(corpus.train.tokens):.2f} epochs"
    note(
        f"Training {folder}: {s.pos} positions, {parameters:,} parameters, {tokens:,} tokens "
        f"({seen}), on {group.device} in {s.precision}."
    )
    done = start.checkpoint.step if start.checkpoint else 0
    if start.checkpoint:  # a kill may have fallen between a checkpoint and its copy of the weights
        save_weights(folder, start.checkpoint)
    if done < s.steps:
        (folder / "summary.json").unlink(missing_ok=True)

    with closing(FolderRecorder(start.run, s, done)) as recorder:
        seconds = run_steps(s, model, corpus, group, recorder, start.checkpoint)
        recorder.bar.close()
        summary = validation_metrics(model, corpus) | {"parameters": parameters, "train_tokens": tokens}
        require_finite(summary["val_loss"], s.steps, s)
        summary |= {"train_seconds": seconds, "tokens_per_s": tokens / seconds}
        machine = {"device": str(group.device), "precision": s.precision, "processes": group.size}
        recorder.draw_loss(s.pos)
        write_json(folder / "summary.json", summary | machine | {"threads": torch.get_num_threads()})
        recorder.wandb.summarize(summary)
