"""train.py under torchrun, leaving behind what each process saw, learned, exchanged and wrote."""

import os
import sys
from collections import Counter
from importlib import import_module
from unittest.mock import patch

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

sys.path.insert(0, sys.argv.pop(1))
bfloat16 = sys.argv.pop(1) == "bfloat16"
train = import_module("train")
parallel = train.parallel
exchanges = Counter()  # of gradients, for each class of network


def count_and_exchange(name, bucket):
    exchanges[name] += bucket.is_last()
    return allreduce_hook(None, bucket)


def counted(module, *args, **keywords):
    network = parallel(module, *args, **keywords)
    network.register_comm_hook(type(module).__name__, count_and_exchange)
    return network


with (
    patch("train.parallel", counted),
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
    "exchanges": dict(exchanges),
    "writes": writes.call_count,
}
torch.save(seen, f"rank{os.environ['RANK']}.pt")
