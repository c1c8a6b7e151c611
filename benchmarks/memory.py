"""The GPU memory that each method's forward pass needs in bf16, counted without a GPU.

    python -m benchmarks.memory

Fake CUDA tensors have shapes and no values, and choose the kernels that real ones would.
"""

import importlib
import weakref
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from small_data_ssl import machine

METHODS = "barlow moco dino mae ijepa extras.dinov2 extras.frugal".split()


class Peak(TorchDispatchMode):
    """The most bytes that the results of operations held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[Any] = weakref.WeakSet()
        self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.alive.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
        return result


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]


def on_gpu(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cuda", requires_grad=x.requires_grad)


def peak_gigabytes(method: str, **settings: int) -> float:
    """With the weights, but without the optimiser's state, the images and CUDA's own share."""
    script = importlib.import_module(method)
    cfg = script.Config(**settings)
    model = script.Model(cfg)
    views = model.views(torch.rand(cfg.batch_size, 3, cfg.image_size, cfg.image_size))
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch.object(machine.F, "scaled_dot_product_attention", fused),
        Peak() as peak,
    ):
        fakes, views = {name: on_gpu(x) for name, x in state.items()}, tuple(map(on_gpu, views))
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        torch.set_autocast_enabled("cuda", True)  # torch.autocast would ask for a real card
        torch.func.functional_call(model, fakes, views)
        torch.set_autocast_enabled("cuda", False)
    return peak.bytes / 1e9


if __name__ == "__main__":
    for name in METHODS:
        print(f"{name}: {peak_gigabytes(name):.1f} GB")
