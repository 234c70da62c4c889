"""Training in many processes, under torchrun. With one process, all of this does nothing."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from console import WORLD_SIZE, InputError, choose_device

_PATIENCE = timedelta(hours=12)  # of processes that wait for the first one's k-means


@contextmanager
def together(device: torch.device) -> Iterator[None]:
    """Join the other processes, and wait until all have come this far."""
    if WORLD_SIZE > 1:
        dist.init_process_group(_backend(device), timeout=_PATIENCE)
    wait_for_all()
    yield
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


def exchanging(network: nn.Module, now: bool) -> AbstractContextManager:
    """Processes exchange their gradients once a step, in the last of its batches."""
    return nullcontext() if now or WORLD_SIZE == 1 else network.no_sync()  # type: ignore[operator]


def parallel(module: nn.Module, compile: bool, find_unused_parameters: bool = False) -> nn.Module:
    """What training calls. Checkpoints hold the plain module, so they load anywhere."""
    if WORLD_SIZE > 1:
        module = nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=find_unused_parameters
        )
    return torch.compile(module) if compile else module  # type: ignore[return-value]


def own_device(name: str | None) -> torch.device:
    """Under torchrun, each process takes a GPU of its own."""
    if WORLD_SIZE > 1 and name and name.startswith("cuda:"):
        raise InputError(
            f"--device {name} would put every process on one GPU; "
            "use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if WORLD_SIZE > 1 and name in (None, "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if WORLD_SIZE > 1 and name is None and not torch.cuda.is_available():
        name = "cpu"  # processes cannot exchange tensors on Apple's GPU
    return choose_device(name)


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def wait_for_all() -> None:
    if WORLD_SIZE > 1 and dist.is_initialized():
        dist.barrier()
