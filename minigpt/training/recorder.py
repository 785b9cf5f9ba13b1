"""What the main process writes down and shows as a run goes: in its folder, on stderr and in wandb."""

import json
import os
from collections.abc import Callable
from contextlib import suppress

import torch
from tqdm import tqdm

from minigpt.runs.checkpoints import Checkpoint, save_checkpoint, save_weights
from minigpt.runs.folder import read_metrics
from minigpt.runs.records import Json
from minigpt.support.errors import note, warn
from minigpt.support.figures import COLOURS, as_png, new_figure
from minigpt.support.files import finite, write_atomically, write_json
from minigpt.training.distributed import ProcessGroup
from minigpt.training.start import Start

BAR = "{percentage:3.0f}%|{bar}| {n}/{total} steps, {remaining} left{postfix}"
CURVES: dict[str, Json] = {
    "loss": {"label": "training batch", "color": COLOURS[0], "linewidth": 0.7, "alpha": 0.7},
    "val_loss": {"label": "validation sample", "color": COLOURS[1], "marker": "o"},
}


class Recorder:
    """A recorder announces a run and keeps its record. Close it, whether or not the run finishes."""

    def __init__(self, start: Start, group: ProcessGroup) -> None:
        self.run = start.run
        self.settings = s = start.settings
        self.group = group
        folder, steps_done = start.run.folder, start.checkpoint.step
        self.parameters = sum(weight.numel() for weight in start.model.parameters())
        self.tokens = s.steps * s.batch_size * s.context
        seen = "fresh examples"
        if not start.corpus.task:
            seen = f"{self.tokens / len(start.corpus.train.tokens):.2f} epochs"
        note(
            f"Training {folder}: {s.pos} positions, {self.parameters:,} parameters, {self.tokens:,} tokens "
            f"({seen}), on {group.device} in {s.precision}."
        )

        # The folder is put back as it was at the checkpoint, since any later steps are taken again.
        if steps_done:
            save_weights(folder, start.checkpoint)
        if steps_done < s.steps:
            (folder / "summary.json").unlink(missing_ok=True)
        path = folder / "metrics.jsonl"
        lines = [json.dumps(row) + "\n" for row in read_metrics(folder) if row["step"] <= steps_done]
        if len(lines) < steps_done:
            warn(f"{path} has lost {steps_done - len(lines)} of its steps. The weights are not affected.")
        write_atomically(path, "".join(lines))
        self.metrics = path.open("a", buffering=1, encoding="utf-8", newline="\n")

        self.uses_wandb = s.wandb
        self._try_wandb(self._open_wandb)
        self.bar = tqdm(total=s.steps, initial=steps_done, bar_format=BAR, mininterval=1, smoothing=0.1)

    def log(self, row: Json) -> None:
        """Record one step."""
        self.metrics.write(json.dumps(finite(row)) + "\n")
        # wandb drops a step that is behind its own, as ours may be if the caller opened the wandb run.
        self._try_wandb(lambda: self.wandb.log(row, step=row["step"] if self.owns_wandb else None))
        speed = row["tokens"] / row["seconds"]
        self.bar.set_postfix_str(f"loss {row['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()

    def save(self, checkpoint: Checkpoint) -> None:
        os.fsync(self.metrics.fileno())  # so that the record is never behind a checkpoint
        save_checkpoint(self.run.folder, checkpoint)

    def finish(self, metrics: Json, seconds: float) -> None:
        """Draw the loss, and then write summary.json, which marks the run as finished."""
        self.draw_loss()
        summary = metrics | {
            "parameters": self.parameters,
            "train_tokens": self.tokens,
            "train_seconds": seconds,
            "tokens_per_s": self.tokens / seconds,
        }
        machine = {
            "device": str(self.group.device),
            "precision": self.settings.precision,
            "processes": self.group.size,
            "threads": torch.get_num_threads(),
        }
        write_json(self.run.folder / "summary.json", summary | machine)
        self._try_wandb(lambda: self.wandb.summary.update(summary))

    def draw_loss(self) -> None:
        """Write loss.png, with the steps from before any resumption too."""
        folder = self.run.folder
        rows = read_metrics(folder)
        figure, [axes] = new_figure()
        for metric, style in CURVES.items():
            logged = [row for row in rows if row.get(metric) is not None]
            if logged:
                axes.plot([row["step"] for row in logged], [row[metric] for row in logged], **style)
        axes.set(xlabel="step", ylabel="loss (nats per token)")
        axes.legend()
        write_atomically(folder / "loss.png", as_png(figure, f"{folder.name}: {self.settings.pos} positions"))

    def close(self) -> None:
        self.bar.close()
        if self.uses_wandb and self.owns_wandb:
            self._try_wandb(lambda: self.wandb.finish(exit_code=int(not self.run.finished)))
        with suppress(OSError):  # A full disk has been reported by the write that met it.
            self.metrics.close()

    def _open_wandb(self) -> None:
        """Open the run in wandb, under the same id each time that it is resumed."""
        import wandb

        s = self.settings
        self.owns_wandb = wandb.run is None  # The caller may have opened one, as under wandb.agent.
        self.wandb = wandb.run or wandb.init(
            project=s.wandb_project,
            group=s.wandb_group,
            name=self.run.folder.name,
            id=self.run.record.id,
            resume="allow",
            config=s.model_dump(),
            dir=self.run.folder,
            settings=wandb.Settings(console="off", login_timeout=60),
        )
        if not self.owns_wandb:
            self.wandb.config.setdefaults(s.model_dump())

    def _try_wandb(self, action: Callable[[], object]) -> None:
        """metrics.jsonl is the record, so no trouble with wandb may stop a run."""
        try:
            if self.uses_wandb:
                action()
        except Exception as error:
            self.uses_wandb = False
            warn(f"wandb is off for the rest of this run ({error}). metrics.jsonl has every step.")
