"""Files of tensors, which never hold a pickle."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor

from support.writes import write


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict | None = None, durable: bool = True
) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write(path, save(on_cpu, metadata), durable)


def read_tensors(path: Path, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Read whole, and not mapped: Windows cannot replace a file that is still mapped."""
    tensors = load(path.read_bytes())
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}
