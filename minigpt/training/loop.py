"""The training loop."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from minigpt.data import Corpus
from minigpt.measure.scoring import held_out_examples, score_answers, validate
from minigpt.model.transformer import Transformer
from minigpt.runs.checkpoints import Checkpoint
from minigpt.runs.folder import resume_flags
from minigpt.settings import Settings
from minigpt.support.devices import compiles, seeded
from minigpt.support.errors import Interrupted, UserError, deferred_signals, warn
from minigpt.training.batches import Batches
from minigpt.training.distributed import Gradients, ProcessGroup
from minigpt.training.memory import micro_batch_size
from minigpt.training.optimizer import Optimizer, learning_rate
from minigpt.training.recorder import Recorder

SAMPLED_TARGETS = 16_384  # scored at each validation along the way
LOGGED = ("val_loss", "val_bpb", "val_accuracy")
METRICS = ("loss", "ppl", "bpb", "tokens")


def run_steps(
    s: Settings,
    model: Transformer,
    corpus: Corpus,
    group: ProcessGroup,
    recorder: Recorder,
    start: Checkpoint | None,
) -> float:
    """Train from `start`, which only the main process has, to the last step. Returns the seconds in steps."""
    optimizer, batches = Optimizer(model, s), Batches(s, corpus)
    if start:
        model.load_state_dict(start.weights)
        optimizer.load(start.optimizer)
    group.broadcast_tensors(model.state_dict() | optimizer.state)
    done, seconds = group.broadcast((start.step, start.seconds) if start else (0, 0.0))

    rows, bf16 = micro_batch_size(s, group.size), s.precision == "bf16"
    trainee = model.train()
    if compiles(s.compile, group.device):
        began, alone, batch = (
            time.perf_counter(),
            ProcessGroup(group.device),
            batches.at(done + 1, range(rows)),
        )
        with seeded(group.device):
            trainee = _compiled(model, lambda twin: Gradients(twin, alone, rows, bf16, True).compute(*batch))
        seconds += time.perf_counter() - began
    gradients = Gradients(trainee, group, rows, bf16, compiled=trainee is not model)

    with deferred_signals() as signals:
        for step in range(done + 1, s.steps + 1):
            began = time.perf_counter()
            samples = range((step - 1) * s.batch_size, step * s.batch_size)[group.rank :: group.size]
            weight = s.induction_weight if step <= s.induction_steps else 0.0
            with seeded(group.device, s.seed, step, group.rank):
                loss = gradients.compute(*batches.at(step, samples), weight)
            norm = gradients.clip(s.clip)
            require_finite(loss + norm, step, s)
            optimizer.step(step)
            seconds += time.perf_counter() - began

            row = {"step": step, "loss": loss, "lr": learning_rate(s, step), "grad_norm": norm}
            row |= {"tokens": step * s.batch_size * s.context, "seconds": seconds}
            row |= {"induction_loss": gradients.induction_loss} if weight else {}
            if group.is_main and s.eval_every and (step % s.eval_every == 0 or step == s.steps):
                metrics = validation_metrics(model, corpus, max_tokens=SAMPLED_TARGETS)
                row |= {name: metrics[name] for name in LOGGED if name in metrics}
            recorder.log(row)

            # Any process may have been signalled. All stop after the same step.
            signalled, signal_sum = group.all_reduce(len(signals[:1]), sum(signals[:1]))
            if signalled or step == s.steps or (s.save_every and step % s.save_every == 0):
                require_finite(sum(float(p.detach().norm()) for p in model.parameters()), step, s)
                recorder.save(Checkpoint(step, seconds, model.state_dict(), optimizer.state))
            if signalled:
                message = f"Saved at step {step}. To continue, train again with: {resume_flags(s.out)}"
                raise Interrupted(message, signal=int(signal_sum / signalled))
    return seconds


def _compiled(model: Transformer, trial: Callable[[Transformer], object]) -> Transformer:
    """Compilation happens in the first pass. The original is saved, since its weights keep their names."""
    try:
        trial(compiled := with_compiled_blocks(model))
    except Exception as error:  # if the compiler is not the cause, the first step meets it again
        reason = " ".join(str(error).split())[:200]
        warn(f"torch.compile failed ({type(error).__name__}: {reason}). Training without compilation.")
        return model
    return compiled


def with_compiled_blocks(model: Transformer) -> Transformer:
    blocks: list[Any] = [torch.compile(block, dynamic=False) for block in model.blocks]
    return model.with_modules(blocks=torch.nn.ModuleList(blocks))


def require_finite(value: float, step: int, s: Settings) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"training diverged at step {step}: the loss, its gradient or the weights are not finite. "
            f"Any earlier checkpoint in {s.out} is kept. "
            f"Start a new run, in another --out, with an --lr below {s.lr:g}."
        )


def validation_metrics(model: Transformer, corpus: Corpus, max_tokens: int | None = None) -> dict[str, Any]:
    """Without dropout. `max_tokens` caps the targets of a text; a task's examples are few enough."""
    was_training = model.training
    model.eval()
    try:
        if corpus.task:
            examples = held_out_examples(corpus.task, model.settings.context)
            metrics = score_answers(model, corpus.tokenizer, examples)
            return {f"val_{name}": metrics[name] for name in (*METRICS, "accuracy")}
        score = validate(model, corpus.val, corpus.tokenizer, max_tokens)
        return {f"val_{name}": getattr(score, name) for name in METRICS}
    finally:
        model.train(was_training)
