"""What the main process writes down and shows as a run goes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from minigpt.runs.checkpoints import Checkpoint, save_checkpoint
from minigpt.runs.folder import Run, read_metrics
from minigpt.settings import Settings
from minigpt.support.errors import warn
from minigpt.support.figures import COLOURS, as_png, new_figure
from minigpt.support.files import finite, write_atomically


class Recorder:
    """Records nothing: the part of every process but the main one."""

    def log(self, row: dict[str, Any]) -> None:
        pass

    def save(self, checkpoint: Checkpoint) -> None:
        pass


class FolderRecorder(Recorder):
    def __init__(self, run: Run, settings: Settings, step: int) -> None:
        self.folder = run.folder
        path = run.folder / "metrics.jsonl"  # later steps are dropped, since they are about to be taken again
        earlier = [row for row in read_metrics(run.folder) if row["step"] <= step]
        if len(earlier) < step:
            warn(f"{path} has lost {step - len(earlier)} of its steps. The weights are not affected.")
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in earlier))
        self.metrics = path.open("a", buffering=1, encoding="utf-8", newline="\n")
        self.wandb = WandbLogger(run, settings)
        shape = "{percentage:3.0f}%|{bar}| {n}/{total} steps, {remaining} left{postfix}"
        self.bar = tqdm(total=settings.steps, initial=step, bar_format=shape, mininterval=1, smoothing=0.1)

    def log(self, row: dict[str, Any]) -> None:
        self.metrics.write(json.dumps(finite(row)) + "\n")
        self.wandb.log(row)
        speed = row["tokens"] / row["seconds"]
        self.bar.set_postfix_str(f"loss {row['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()

    def save(self, checkpoint: Checkpoint) -> None:
        os.fsync(self.metrics.fileno())  # so that the record is never behind a checkpoint
        save_checkpoint(self.folder, checkpoint)

    def draw_loss(self, pos: str) -> None:
        rows = read_metrics(self.folder)
        figure, [axes] = new_figure()
        points = [row["step"] for row in rows], [row["loss"] for row in rows]
        axes.plot(*points, color=COLOURS[0], linewidth=0.7, alpha=0.7, label="training batch")
        if checked := [row for row in rows if row.get("val_loss") is not None]:
            points = [row["step"] for row in checked], [row["val_loss"] for row in checked]
            axes.plot(*points, "o-", color=COLOURS[1], label="validation sample")
        axes.set(
            xlabel="step",
            ylabel="loss (nats per token)",
        )
        axes.legend()
        write_atomically(self.folder / "loss.png", as_png(figure, f"{self.folder.name}: {pos} positions"))

    def close(self) -> None:
        self.bar.close()
        self.wandb.finish()
        with suppress(OSError):  # a full disk has been reported by the write that met it
            self.metrics.close()


class WandbLogger:
    """metrics.jsonl is the record, so no trouble here may stop a run."""

    def __init__(self, run: Run, settings: Settings) -> None:
        self.remote: Any = None
        self.is_ours = True
        self.exit_code = 1  # until there is a summary
        if not settings.wandb:
            return
        with self._optional():
            import wandb

            if wandb.run is not None:  # the caller's own, as under wandb.agent
                self.remote, self.is_ours = wandb.run, False
                self.remote.config.setdefaults(settings.model_dump())
                return
            self.remote = wandb.init(
                project=settings.wandb_project,
                group=settings.wandb_group,
                name=run.folder.name,
                id=run.record.id,
                resume="allow",
                config=settings.model_dump(),
                dir=run.folder,
                settings=wandb.Settings(console="off", login_timeout=60),
            )

    def log(self, row: dict[str, Any]) -> None:
        if self.remote:
            with self._optional():
                # wandb drops a step that is behind its own, as ours may be in the caller's run.
                self.remote.log(row, step=row["step"] if self.is_ours else None)

    def summarize(self, summary: dict[str, Any]) -> None:
        self.exit_code = 0
        if self.remote:
            with self._optional():
                self.remote.summary.update(summary)

    def finish(self) -> None:
        if self.remote and self.is_ours:
            with self._optional():
                self.remote.finish(exit_code=self.exit_code)

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.remote = None
            warn(f"wandb is off for the rest of this run ({error}). metrics.jsonl has every step.")
