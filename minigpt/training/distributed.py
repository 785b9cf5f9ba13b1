"""A batch's gradient, however the batch is divided among micro-batches and torchrun's processes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minigpt.kernels.products import precision
from minigpt.model.loss import IGNORE, summed_loss
from minigpt.model.transformer import Transformer
from minigpt.support.devices import pick_device
from minigpt.support.errors import UserError
from minigpt.training.induction import count_queries, summed_induction_loss


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train one model: one, or all those that torchrun started."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process touches the run folder, so the machines need share no disk."""
        return self.rank == 0

    def all_reduce(self, *numbers: float) -> list[float]:
        """The sum of each over the processes."""
        if self.size == 1:
            return list(numbers)
        summed = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(summed)
        return summed.tolist()

    def broadcast(self, value: Any) -> Any:
        """The main process's value, sent as JSON."""
        if self.size == 1:
            return value
        message = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self.device)
        (length,) = self.all_reduce(len(message) if self.is_main else 0)
        message = message if self.is_main else message.new_empty(int(length))
        dist.broadcast(message, src=0)
        return json.loads(message.cpu().numpy().tobytes())

    @contextmanager
    def main_may_refuse(self) -> Iterator[None]:
        """A mistake that only the main process can find ends every process with the same message."""
        try:
            yield
        except UserError as error:
            self.broadcast(str(error))
            raise
        if refusal := self.broadcast(None):
            raise UserError(refusal)

    def broadcast_tensors(self, tensors: dict[str, Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors.values():
                dist.broadcast(tensor, src=0)


@contextmanager
def process_group(device_name: str) -> Iterator[ProcessGroup]:
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    device = pick_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield ProcessGroup(device)
        return
    if device.type == "mps":  # it has no collective operations
        device = torch.device("cpu")
    ours = not dist.is_initialized()
    if ours:
        # The others wait while the main process prepares the text, which can take hours.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=24))
    try:
        yield ProcessGroup(device, dist.get_rank(), size)
    finally:
        if ours:
            dist.destroy_process_group()


class SummedLoss(nn.Module):
    """DDP follows what `forward` computes, so the loss has to be inside it."""

    def __init__(self, model: Transformer, compiled: bool = False) -> None:
        super().__init__()
        self.model, self.compiled = model, compiled

    def forward(self, inputs: Tensor, targets: Tensor, induction: bool) -> Tensor:
        """The language-model loss, and the induction loss."""
        given: list[Any] = []
        last = self.model.blocks[-1]
        with last.register_forward_pre_hook(lambda block, arguments: given.extend(arguments[:2])):
            loss = summed_loss(self.model.hidden(inputs), self.model.output_weight, targets, self.compiled)
        extra = (
            summed_induction_loss(last, given[0], given[1], inputs, targets)
            if induction
            else torch.zeros_like(loss)
        )
        return torch.stack([loss, extra])


class Gradients:
    def __init__(
        self,
        model: Transformer,
        group: ProcessGroup,
        micro_batch_size: int,
        bf16: bool = False,
        compiled: bool = False,
    ) -> None:
        self.group, self.micro_batch_size, self.bf16 = group, micro_batch_size, bf16
        self.parameters = list(model.parameters())
        self.loss: nn.Module = SummedLoss(model, compiled)
        self.without_sync = nullcontext
        self.induction_loss = 0.0  # of the last batch
        if group.size > 1:
            self.loss = nn.parallel.DistributedDataParallel(self.loss)
            self.without_sync = self.loss.no_sync  # type: ignore[assignment]

    def compute(self, inputs: Tensor, targets: Tensor, induction_weight: float = 0.0) -> float:
        """Set each parameter's `grad` from this process's rows. Returns the batch's language-model loss."""
        for parameter in self.parameters:
            parameter.grad = None
        rows, device = self.micro_batch_size, self.group.device
        passes = list(zip(inputs.split(rows), targets.split(rows), strict=True))
        # A mean of the passes' means would be wrong when they have unequal numbers of targets.
        queries = sum(count_queries(*part) for part in passes) if induction_weight else 0
        count, queries = map(int, self.group.all_reduce(int((targets != IGNORE).sum()), queries))
        size, queries = self.group.size, max(1, queries)  # DDP divides by the number of processes
        shares = torch.tensor([size / count, size * induction_weight / queries], device=device)
        totals = torch.zeros(2, device=device)
        for done, part in enumerate(passes, start=1):
            with nullcontext() if done == len(passes) else self.without_sync():
                with precision(device, self.bf16):
                    losses = self.loss(*(x.to(device) for x in part), induction_weight > 0)
                losses.backward(shares)
            totals += losses.detach()
        loss, induction_loss = self.group.all_reduce(*totals.tolist())
        self.induction_loss = induction_loss / queries
        return loss / count

    def clip(self, limit: float) -> float:
        """Returns the norm before clipping. A limit of 0 is none."""
        grads = [p.grad for p in self.parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(grads, foreach=None if grads[0].is_mps else True)
        if limit and norm > limit:
            nn.utils.clip_grads_with_norm_(self.parameters, limit, norm)
        return float(norm)
