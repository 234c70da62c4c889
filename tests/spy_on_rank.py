"""train.py under torchrun, leaving behind what each process saw, learned and wrote."""

import os
import sys
from importlib import import_module
from unittest.mock import patch

import torch

sys.path.insert(0, sys.argv.pop(1))
bfloat16 = sys.argv.pop(1) == "bfloat16"
train = import_module("train")
with (
    patch("console.has_bfloat16", return_value=bfloat16),
    patch("train.task_losses", wraps=train.task_losses) as losses,
    patch("os.fsync") as writes,
    patch("train.report"),
):
    train.main()
run = losses.call_args.args[1]
seen = {
    "photos": [call.args[3] for call in losses.call_args_list],
    "weights": [run.transformer.state_dict(), run.generator.state_dict()],
    "writes": writes.call_count,
}
torch.save(seen, f"rank{os.environ['RANK']}.pt")
