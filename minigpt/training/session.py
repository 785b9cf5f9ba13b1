"""`train`: from settings to a finished run folder."""

import errno
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from minigpt.presets import read_config
from minigpt.runs.folder import Run, resume_flags
from minigpt.settings import SESSION, Settings
from minigpt.support.devices import reuse_freed_memory
from minigpt.support.errors import UserError, surviving_closed_pipes
from minigpt.support.files import PathLike
from minigpt.training.distributed import ProcessGroup, process_group
from minigpt.training.loop import require_finite, run_steps, validation_metrics
from minigpt.training.recorder import Recorder
from minigpt.training.resolve import normalised
from minigpt.training.start import Start, joined_run, new_run, resumed_run


@surviving_closed_pipes()
def train(config: PathLike | None = None, *, resume: bool = False, **settings: Any) -> Run:
    """Train a model. `config` is a preset or a TOML file, and keywords such as `pos="rope"` override it."""
    flags = Settings.typed(settings)
    given = normalised(read_config(config, flags.get("pos")) | flags, keeps_auto=True)
    if resume and not given.get("out"):
        raise UserError("--resume needs the run's folder. Add --out FOLDER.")
    earlier = None
    if resume and Run.exists(Path(given["out"])):
        # Unless flags say otherwise, a run keeps its own device, and its own scheme's part of the config.
        earlier = Run.open(given["out"])
        from_config = read_config(config, flags.get("pos", earlier.settings.pos))
        given = normalised({"device": earlier.settings.device} | from_config | flags, keeps_auto=True)
    reuse_freed_memory()

    with process_group(given.get("device", "auto")) as group, ExitStack() as locks:
        if not group.is_main:
            start = joined_run(group)
            if not start.is_finished:
                run_steps(start, group, recorder=None)
            return start.run

        try:
            if earlier:
                start = resumed_run(earlier, given, group, locks)
            elif resume and config is None and given.keys() <= SESSION:
                # A job that is always launched with --resume must be able to start. But this call
                # gives no settings for a new run, so its path is probably wrong.
                raise UserError(
                    f"there is no run in {given['out']} to resume. Check the path, or leave out --resume."
                )
            else:
                start = new_run(given, group, locks)
        except UserError as error:
            group.broadcast(error)  # so that every process ends with the same message
            raise
        group.broadcast((start.run, start.settings, start.corpus.tokenizer, start.is_finished))
        if not start.is_finished:
            _train_and_record(start, group)
        return start.run


def _train_and_record(start: Start, group: ProcessGroup) -> None:
    """The main process takes the steps with the others, and then validates on the whole split."""
    try:
        with closing(Recorder(start, group)) as recorder:
            seconds = run_steps(start, group, recorder)
            recorder.bar.close()
            metrics = validation_metrics(start)
            require_finite(metrics["val_loss"], start.settings.steps, start.settings)
            recorder.finish(metrics, seconds)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"the disk is full ({error.strerror}). The last checkpoint is kept. Free some space, "
            f"then train again with: {resume_flags(start.run.folder)}"
        ) from error
