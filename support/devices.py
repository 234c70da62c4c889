"""The choice of device and precision, and training in many processes under torchrun."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from support.files import InputError

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))  # torchrun's number of processes


def choose_device(name: str | None = None) -> torch.device:
    """The device asked for, else CUDA, else Apple's GPU (wrong before torch 2.13), else the CPU."""
    has_mps = torch.backends.mps.is_available() and torch.__version__ >= "2.13"
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name}: {str(error).splitlines()[0]}") from None


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it. It has float32's range, so no loss scaling is needed."""
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(kind, torch.bfloat16, enabled=has_bfloat16(device))


def decoding_precision(device: torch.device) -> AbstractContextManager:
    """bfloat16 halves a CPU's time. On a GPU its rounding would depend on the rest of the batch."""
    return mixed_precision(device) if device.type == "cpu" else nullcontext()


def photos_at_once(device: torch.device) -> int:
    """For a backbone: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return 4 if device.type == "cpu" else 64


@contextmanager
def process_group(name: str | None) -> Iterator[torch.device]:
    """Join the other processes, if there are any. Each takes a GPU of its own, or the CPU."""
    if WORLD_SIZE == 1:
        yield choose_device(name)
        return
    device = choose_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=12))  # they wait for one's k-means
    yield device
    dist.destroy_process_group()


def barrier() -> None:
    """Wait until all processes have come this far."""
    if WORLD_SIZE > 1:
        dist.barrier()


def parallel(module: nn.Module, some_idle: bool = False) -> nn.Module:
    """What training calls. Checkpoints hold the plain module, so they load anywhere."""
    if WORLD_SIZE == 1:
        return module
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=some_idle)


def compile_for_training(blocks: nn.ModuleList) -> None:
    """On CUDA, Inductor fails on the whole model. Decoding's many shapes are not compiled."""
    for block in blocks:
        forwards = {True: torch.compile(block.forward, dynamic=True), False: block.forward}
        block.forward = lambda *x, block=block, forwards=forwards: forwards[block.training](*x)
