"""Getting the most from one machine: the device, the precision, the CPU's memory and the compiler.

Nothing here changes the mathematics. docs/speed.md has what each part is worth.
"""

import ctypes
import math
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import torch
import torch._functorch.config as autograd_settings
import torch.nn.functional as F
from torch import Tensor

from small_data_ssl.cli import InputError, note

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COMPILE_MODES = ("auto", "off", "on", "graphs")
NUMBERS_FOR_A_THREAD = 300_000  # in the tokens of one part of a batch, on a CPU

smaller_batch = "a smaller --batch-size"  # what to try if the memory runs out; a run updates it


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        if (wanted := torch.device(name)).type == "cuda" and wanted.index is not None:
            torch.cuda.set_device(wanted)  # or GPU 0 would be asked what this one can do
        device = (torch.ones(1, device=name) + 1).device  # zeros would need no kernel
    except (RuntimeError, AssertionError, AttributeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"--device {name} is not usable: {cause}. Try --device cpu") from error
    if device.type == "cpu":
        keep_freed_memory()
    return device


def seed_torch(*keys: int) -> None:
    """Seed torch from several numbers. Neighbouring keys give unrelated streams."""
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0]))


def keep_freed_memory() -> None:
    """glibc returns a step's gigabytes to the system, which must zero them again for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def pick_precision(device: torch.device, name: str = "auto") -> str:
    """bf16 where the hardware has it. Emulated bf16 is far slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    if device.type == "cuda":  # without tensor cores, fp16 is the slower: pytorch issue 121957
        is_cut_down = re.search(r"GTX|MX\d|\bT\d{3}", torch.cuda.get_device_name(device))
        is_old = torch.cuda.get_device_capability(device) < (7, 0)
        return "fp32" if is_cut_down or is_old else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, PRECISIONS[precision])


def room_for_images(device: torch.device) -> int:
    """How many bytes a set of images may take on the device. A larger set stays memory-mapped."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 5
    return torch.mps.recommended_max_memory() // 5 if device.type == "mps" else 0


def send(x: Tensor, device: torch.device) -> Tensor:
    """x.to(device), without waiting for a GPU to finish the work that it already has."""
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def with_free_length(x: Tensor, device: torch.device) -> Tensor:
    """Send a tensor whose last axis changes from step to step. One graph serves every length."""
    x = send(x.contiguous(), device)
    torch._dynamo.maybe_mark_dynamic(x, x.ndim - 1)
    return x


def fused_where_faster(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps attention's formula. torch's kernel for it is faster, except on a CPU in bf16."""

    @wraps(attend)
    def fastest(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cpu and q.dtype == torch.bfloat16:
            return attend(q, k, v)
        if q.is_mps:  # from torch 2.8 to 2.11 it misreads permuted inputs: pytorch issue 181133
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return F.scaled_dot_product_attention(q, k, v)

    return fastest


def in_cache_sized_parts(layers: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """layers(*inputs), where rows do not interact. A CPU is fastest on as many as fit its cache."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not inputs[0].is_cpu:
        return layers(*inputs)
    count = math.ceil(inputs[0].numel() / (NUMBERS_FOR_A_THREAD * torch.get_num_threads()))
    if (count := min(count, len(inputs[0]))) <= 1:
        return layers(*inputs)
    parts = zip(*(x.chunk(count) for x in inputs), strict=True)
    return torch.cat([layers(*part) for part in parts])


@contextmanager
def one_thread() -> Iterator[int]:
    """For many small operations. Yields how many threads there were.

    torch shares each operation among its threads, and all wait for the slowest. When another
    program has taken one's core, that wait is far longer than the operation.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def each_part(work: Callable[[Any], Tensor], parts: list[Any], device: str) -> Iterator[Tensor]:
    """map(work, parts). On a CPU each thread takes whole parts, so that none waits for another."""
    if device != "cpu":
        yield from map(work, parts)
        return
    with one_thread() as threads, ThreadPool(threads, torch.set_num_threads, (1,)) as pool:
        yield from pool.imap(work, parts)


def pick_compile(
    device: torch.device, steps: int, processes: int, mode: str = "auto", arch: str = "tiny"
) -> str:
    """`auto` compiles where that works, and where the run is long enough to repay the wait."""
    if mode == "graphs" and device.type != "cuda":
        raise InputError(f"--compile graphs needs a CUDA device, not {device}")
    if mode != "auto":
        return mode
    # On a CPU, a larger encoder's time goes to matrix products, which compiling leaves as they are.
    pays = device.type == "cpu" and arch == "micro" and steps >= 4000
    pays |= device.type == "cuda" and steps >= 1000
    if not pays or processes > 1 or platform.system() != "Linux":
        return "off"
    is_recent = device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)
    is_recent &= hasattr(autograd_settings, "backward_pass_autocast")  # see compile_options
    if not (is_recent and can_compile(device)):
        return "off"
    return "graphs" if device.type == "cuda" else "on"  # or a GPU waits for Python half the time


def can_compile(device: torch.device) -> bool:
    """It takes a compiler, Python's headers and, for a GPU, Triton. Trying is the one sure test."""
    note("trying the compiler")
    try:
        compiled(lambda x: x.sin() + 1, "on")(torch.zeros(2, device=device))
    except Exception as error:  # each missing part raises a kind of its own
        note(f"not compiling, which is slower: {str(error).strip().splitlines()[0]}")
        return False
    return True


def compile_options(mode: str) -> dict[str, Any]:
    """For torch.compile. fallback_random keeps the random numbers those of the plain path."""
    # Or backward is compiled under forward's autocast, and the fp32 losses get bf16 gradients.
    if hasattr(autograd_settings, "backward_pass_autocast"):
        autograd_settings.backward_pass_autocast = "off"
    options: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": mode == "graphs"}
    # From torch 2.9 to 2.12, these two passes would reorder the random draws.
    options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    options["triton.cudagraph_dynamic_shape_warn_limit"] = None  # see `with_free_length`
    # A user can act on neither of these warnings. TF32 is off so that the losses stay in fp32.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    warnings.filterwarnings("ignore", ".*torch._prims_common.check")
    return {"dynamic": False, "options": options}


def compiled(function: Any, mode: str) -> Any:
    """A function or a module, fused into fewer kernels. Under `graphs` they also launch as one.

    Whatever moves during a run (learning rate, weight decay, momentum) must stay outside it: a new
    float compiles again.
    """
    return function if mode == "off" else torch.compile(function, **compile_options(mode))
