"""python -m benchmarks.speed --data FOLDER: the shipped model against yardsticks, on one thread."""

import os
import subprocess
import sys
from dataclasses import replace
from statistics import median
from timeit import repeat
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import sample
import train
from config import Config
from data import Examples, load_dataset
from support import devices, files, flags, photos


def seconds(repeats: int, function: Any, *args: object) -> float:
    return median(repeat(lambda: function(*args), number=1, repeat=repeats))


def report(work: str, ours: float, yardstick: str, theirs: float) -> None:
    print(f"{ours / theirs:.2f}  {work}: {ours:.3g} s; {yardstick}: {theirs:.3g} s", flush=True)


@patch("support.devices.has_bfloat16", lambda _: False)
def backbone_loop(backbone: Any, paths: list) -> None:
    for first in range(0, len(paths), 8):  # more at once would leave a CPU's cache
        batch = [photos.to_pixels(photos.open_photo(path), 224) for path in paths[first:][:8]]
        backbone.grid(torch.stack(batch))


@torch.no_grad()
@devices.decoding_precision(torch.device("cpu"))  # type: ignore[operator]
def autoregressive(model: Any, features: torch.Tensor, tokens: int) -> None:
    """The same blocks, a word a pass, with a key-value cache. Only its time means anything."""
    x = model.embed_features(features)
    cache: dict[int, torch.Tensor] = {}
    for _ in range(tokens):
        x = model.norm_in(x)
        for layer, block in enumerate(model.blocks):
            qkv = block.qkv(block.norm1(x)).unflatten(2, (3, block.heads, -1))
            qkv = qkv.permute(2, 0, 3, 1, 4)  # (3, B, heads, T, D / heads)
            cache[layer] = torch.cat([cache[layer], qkv[1:]], 3) if layer in cache else qkv[1:]
            attended = F.scaled_dot_product_attention(qkv[0], *cache[layer])
            x = x + block.mix(attended.transpose(1, 2).flatten(2))
            x = x + block.down(F.gelu(block.up(block.norm2(x))))
        logits = F.linear(model.norm_out(x[:, -1:]), model.words, model.word_bias)
        x = model.words[logits.argmax(2)]


def training_step(run: sample.Run, examples: Examples, optimizers: dict) -> None:
    torch.manual_seed(0)  # the batch that is timed is the one that was counted
    losses = train.batch_losses(run, run.transformer, "i2t", examples, len(examples.photos))
    train.total(losses).backward()
    torch.nn.utils.clip_grad_norm_(run.transformer.parameters(), 1.0)
    for optimizer in optimizers.values():
        optimizer.step()
        optimizer.zero_grad()


@files.command()
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("--data", required=True, help="photos with captions")
    parser.add_argument("--photos", type=flags.number(int, 1), default=400, help="(default: 400)")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the commands
    torch.set_num_threads(1)
    run: Any = sample.load_run(device="cpu")
    dataset = load_dataset(Config(data=args.data, limit=args.photos))["train"]
    paths = [photo.path for photo in dataset]
    features = run.read(photos.open_photo(paths[0]))

    command = [sys.executable, sample.__file__, "--device", "cpu", "--image"]
    ours = seconds(5, subprocess.check_output, [*command, paths[0]])
    theirs = seconds(5, subprocess.check_output, [sys.executable, "-c", "import torch"])
    report("sample.py on one photo", ours, "import torch", theirs)
    ours = seconds(1, subprocess.check_output, [*command, *paths])
    theirs = seconds(1, backbone_loop, run.backbone.float(), paths)
    report(f"sample.py on {len(paths)} photos", ours, "the backbone alone, in float32", theirs)

    run.config = replace(run.config, caption_steps=4)
    [captions] = sample.caption_all(run, features)
    tokens = sum(len(run.vocabulary.encode(text)) + 1 for text in captions)  # each has an end
    ours = seconds(21, sample.caption_all, run, features)
    theirs = seconds(21, autoregressive, run.transformer, features, tokens)
    report("five captions at 4 passes", ours, f"their {tokens} tokens, one a pass", theirs)

    examples = train.examples_of(run, dataset[: run.config.batch_size], views=1)
    optimizers = train.make_optimizers(run.transformer.train(), run.config)
    with FlopCounterMode(display=False) as counter:
        training_step(run, examples, optimizers)
    with devices.mixed_precision(run.device):  # a product comes out in the type that training uses
        matrix = torch.randn(2048, 2048) @ torch.eye(2048)
    rate = 2 * 2048**3 / seconds(7, torch.mm, matrix, matrix)
    ours = seconds(11, training_step, run, examples, optimizers)
    report("a training step", ours, "its multiplications", counter.get_total_flops() / rate)


if __name__ == "__main__":
    main()
