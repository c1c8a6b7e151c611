"""One run on several processes, under torchrun. With one process, everything here does nothing.

Every process draws the same batch and the same views, and computes the same heads and loss, which
are cheap. Only the stacks of blocks, where nearly all of the arithmetic is, are shared out by rows.
So BatchNorm, correlation matrices, negatives and centres all see the whole batch, no method script
has a line about processes, and a run is the same on any number of them, up to rounding.

Why the gradient is right: with W processes, backward gives the sum of W copies of the loss, spread
over the processes. `average_gradients` adds the parts up and divides by W.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, wraps
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from small_data_ssl.cli import InputError
from small_data_ssl.machine import in_cache_sized_parts, pick_device

Value = TypeVar("Value")
RANK, PROCESSES = 0, 1  # until `join`


def join(name: str) -> torch.device:
    """Meet the other processes, if there are any. Returns this one's own device."""
    global RANK, PROCESSES
    if int(os.getenv("WORLD_SIZE", "1")) == 1:
        return pick_device(name)
    if name.startswith(("auto", "cuda")) and torch.cuda.is_available():
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if (device := pick_device(name)).type == "mps":
        raise InputError("several processes cannot share MPS; use one, or --device cpu")
    if not dist.is_initialized():  # the wait allows for a machine that is still decoding images
        dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timedelta(1))
    RANK, PROCESSES = dist.get_rank(), dist.get_world_size()
    return device


@contextmanager
def parting_after_success() -> Iterator[None]:
    """After one process fails, NCCL's farewell would wait for the others for ever."""
    atexit.unregister(dist.destroy_process_group)
    yield
    if PROCESSES > 1:
        atexit.register(dist.destroy_process_group)


def on_first(work: Callable[[], Value]) -> Value:
    """The first process works, and all get its result. Only it needs to see the run's folder."""
    if PROCESSES == 1:
        return work()
    box: list[Any] = [None]
    if RANK == 0:
        try:
            box = [work()]
        except (InputError, OSError) as error:
            box = [error]
    dist.broadcast_object_list(box)
    if isinstance(box[0], Exception):
        raise box[0]
    return box[0]


def shared_out(layers: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """layers(*inputs), with each process computing some of the rows."""
    if PROCESSES == 1 or len(inputs[0]) % PROCESSES:  # the monitor's last few images may not divide
        return layers(*inputs)
    return Gather.apply(layers(*(x.chunk(PROCESSES)[RANK] for x in inputs)))


def in_parts(stack: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a ViT's blocks: each process takes some of the images, in parts that fit its cache."""

    @wraps(stack)
    def spread(self: Any, rows: int | None, x: Tensor, gates: Tensor | None = None) -> Tensor:
        inputs = [x] if gates is None else [x, gates]
        return shared_out(partial(in_cache_sized_parts, partial(stack, self, rows)), *inputs)

    return spread


def each_view(encoder: nn.Module, *views: Tensor) -> tuple[Tensor, ...]:
    """encoder(view) for each view.

    Launching a small ViT's kernels takes about as long as running them, so the views go through
    as one batch. Not through convolutions, whose BatchNorm would mix them.
    """
    if any(isinstance(m, nn.BatchNorm2d) for m in encoder.modules()):
        return tuple(encoder(view) for view in views)
    return encoder(torch.cat(views)).chunk(len(views))


def total(x: Tensor) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


class Gather(torch.autograd.Function):
    """All processes' rows, in order. Each row's gradient goes back to where the row came from."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(PROCESSES)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return total(gradient).chunk(PROCESSES)[RANK]


class SharedBatchNorm(nn.BatchNorm2d):
    """With the whole batch's statistics. Unlike torch's SyncBatchNorm, it runs on CPUs too."""

    def forward(self, x: Tensor) -> Tensor:
        if PROCESSES == 1 or not self.training:
            return super().forward(x)
        own = torch.var_mean(x.float(), dim=(0, 2, 3), correction=0)
        variances, means = Gather.apply(torch.stack(own)[None]).unbind(dim=1)  # each (W, channels)
        mean, variance = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
        count, state = PROCESSES * x[:, 0].numel(), dict(self.named_buffers())
        state["running_mean"].lerp_(mean.detach(), 0.1)
        state["running_var"].lerp_(variance.detach() * count / (count - 1), 0.1)
        state["num_batches_tracked"] += 1
        gain = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * gain
        return torch.addcmul(shift[:, None, None], x, gain[:, None, None]).to(x.dtype)


def average_gradients(model: nn.Module) -> None:
    if PROCESSES == 1:
        return
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    mean = total(torch.cat([gradient.flatten() for gradient in gradients])) / PROCESSES
    for gradient, part in zip(gradients, mean.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view(gradient.shape))
