"""The choice of device and precision, and training in many processes under torchrun."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from support.console import WORLD_SIZE, InputError, failing_as

_FIRST_TORCH_FOR_MPS = "2.13"  # before it, some operations crash or are wrong on Apple's GPU
_PATIENCE = timedelta(hours=12)  # of processes that wait for the first one's k-means


def choose_device(name: str | None = None) -> torch.device:
    """The device asked for, else CUDA, else Apple's GPU, else the CPU."""
    has_mps = torch.backends.mps.is_available() and torch.__version__ >= _FIRST_TORCH_FOR_MPS
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu")
    with failing_as(f"--device {name} cannot be used ({{cause}}); try --device cpu"):
        return torch.empty(0, device=name).device


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it. It has float32's range, so no loss scaling is needed."""
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(kind, torch.bfloat16, enabled=has_bfloat16(device))


@contextmanager
def process_group(name: str | None) -> Iterator[torch.device]:
    """Join the other processes, if there are any. Each takes a GPU of its own, or the CPU."""
    if WORLD_SIZE == 1:
        yield choose_device(name)
        return
    if name and name.startswith("cuda:"):
        raise InputError(
            f"--device {name} would put every process on one GPU; "
            "use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    device = choose_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=_PATIENCE)
    yield device
    dist.destroy_process_group()


def barrier() -> None:
    """Wait until all processes have come this far."""
    if dist.is_initialized():
        dist.barrier()


def parallel(module: nn.Module, compile: bool, find_unused_parameters: bool = False) -> nn.Module:
    """What training calls. Checkpoints hold the plain module, so they load anywhere."""
    if WORLD_SIZE > 1:
        module = nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=find_unused_parameters
        )
    return torch.compile(module) if compile else module  # type: ignore[return-value]


def gradient_sync(network: nn.Module, now: bool) -> AbstractContextManager:
    """Processes exchange their gradients once a step, in the last of its batches."""
    return nullcontext() if now or WORLD_SIZE == 1 else network.no_sync()  # type: ignore[operator]
