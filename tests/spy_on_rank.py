"""train.py under torchrun, leaving behind what each process saw, learned, exchanged and wrote."""

import os
from collections import Counter
from unittest.mock import patch

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import train
from data import Examples
from support.devices import parallel

exchanges = Counter()  # of gradients, for each class of network
modules = []


def count_and_exchange(name, bucket):
    exchanges[name] += bucket.is_last()
    return allreduce_hook(None, bucket)


def counted(module, *args, **keywords):
    modules.append(module)
    network = parallel(module, *args, **keywords)
    network.register_comm_hook(type(module).__name__, count_and_exchange)
    return network


with (
    patch("train.parallel", counted),
    patch("support.devices.has_bfloat16", return_value=True),  # as on a GPU
    patch.object(Examples, "text", autospec=True, side_effect=Examples.text) as text,
    patch("os.replace", wraps=os.replace) as writes,
    patch("evaluate.report"),
):
    train.main()
seen = {
    "photos": [call.args[1] for call in text.call_args_list],
    "weights": [[weight.detach() for weight in module.parameters()] for module in modules],
    "exchanges": dict(exchanges),
    "writes": sum("runs" in call.args[1].parts for call in writes.call_args_list),
}
torch.save(seen, f"rank{os.environ['RANK']}.pt")
