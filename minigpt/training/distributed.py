"""The processes that train one model together: this one alone, or all those that torchrun started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from minigpt.support.devices import pick_device


class ProcessGroup(NamedTuple):
    """This process's place in the group. Every process must call the same methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process touches the run folder, so the machines need share no disk."""
        return self.rank == 0

    def all_reduce(self, *numbers: float) -> Sequence[float]:
        """Sum each number over the processes."""
        if self.size == 1:
            return numbers
        sums = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(sums)
        return sums.tolist()

    def broadcast(self, value: Any) -> Any:
        """Return the value that the main process gave."""
        message = [value]
        if self.size > 1:
            dist.broadcast_object_list(message, src=0)
        return message[0]

    def broadcast_tensors(self, tensors: dict[str, torch.Tensor]) -> None:
        """Overwrite these tensors with the main process's."""
        if self.size > 1:
            for tensor in tensors.values():
                dist.broadcast(tensor, src=0)


@contextmanager
def process_group(device_name: str) -> Iterator[ProcessGroup]:
    """Join the other processes, if torchrun started any. A group that the caller has made stays open."""
    device = pick_device(device_name, int(os.getenv("LOCAL_RANK", 0)))
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "nccl"
    if "RANK" not in os.environ or os.getenv("WORLD_SIZE", "1") == "1":
        yield ProcessGroup(device)
        return
    if device.type == "mps":  # Processes cannot exchange tensors that are on MPS.
        device = torch.device("cpu")
    with ExitStack() as cleanup:
        if not dist.is_initialized():
            # The others wait while the main process prepares the text, which can take hours.
            dist.init_process_group(backend, timeout=timedelta(hours=24))
            cleanup.callback(dist.destroy_process_group)
        yield ProcessGroup(device, dist.get_rank(), dist.get_world_size())
