"""Train a run: grid features -> k-means -> the Transformer in both directions -> the GAN.

python train.py --task both                        the built-in scenes
python train.py --task both --data flickr8k/       photos with captions
python train.py --init pretrained --data mine.csv  fine-tune a trained run
torchrun --nproc-per-node 8 train.py --data ...    many GPUs
"""

import copy
import itertools
import math
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import figures
import gan
from config import CAPTIONS, add_settings
from console import RANK, WORLD_SIZE, Parser, choose_device, command, note
from data import Photo, batch_indices, caption_batch
from evaluate import LABELS, evaluate
from features import Backbone, cached, extract
from files import open_photo, write_image
from metrics import print_scores
from model import caption_losses, paint_loss, reduce
from prepare import Examples, plan, prepare
from run_folder import Run
from sample import caption, paint
from stage import Stage
from text import split_words


def task_losses(model: nn.Module, run: Run, examples: Examples, indices: list[int], task: str) -> dict[str, Tensor]:
    config = run.config
    text = caption_batch([examples.captions[i] for i in indices], config.length).to(run.device)
    with mixed_precision(run.device):
        if task == "t2i":
            return {"paint": paint_loss(model, examples.cells[indices].to(run.device), text, config)}
        features = cached([examples.files[i] for i in indices], "features").to(run.device)
        likelihood, unlikelihood = caption_losses(model, features, text, config)
        return {"caption": likelihood, "unlikelihood": config.unlikelihood * unlikelihood}


def train_transformer(run: Run, train: Examples, val: Examples, compile: bool = False) -> None:
    config, model = run.config, run.transformer
    matrices = [p for name, p in model.named_parameters() if name.endswith("weight") and p.dim() == 2]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    steps = min(config.transformer_steps, config.steps or config.transformer_steps)
    stage = Stage(run.folder, "transformer", steps, config.seed, {"transformer": model, "optimizer": optimizer})
    network = parallel(model, compile, find_unused_parameters=True)  # each direction leaves some weights idle
    tasks = ["i2t"] * (config.paint_every - 1) + ["t2i"] if config.task == "both" else [config.task]

    for step in stage:
        model.train()
        set_rate(optimizer, config.learning_rate * schedule(step, steps))
        task = tasks[step % len(tasks)]
        for batch in range(step * config.accumulate, (step + 1) * config.accumulate):
            indices = batch_indices(len(train.files), config.batch_size, batch, config.seed)
            losses = task_losses(network, run, train, indices, task)
            (total(losses) / config.accumulate).backward()
            stage.log(losses)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if val.files and (step + 1) % max(10, steps // 10) == 0:
            model.eval()
            torch.manual_seed(0)  # the same masks every time, so that the curve shows the model alone
            for task, batch in itertools.product(sorted(set(tasks)), range(4)):
                with torch.no_grad():
                    losses = task_losses(model, run, val, batch_indices(len(val.files), 32, batch, 0), task)
                stage.log({f"val_{name}": loss for name, loss in losses.items() if name != "unlikelihood"})
    model.eval()


def train_gan(run: Run, train: Examples, compile: bool = False) -> None:
    config, device = run.config, run.device
    torch.manual_seed(config.seed)
    # Sampling uses a running average of the generator's weights, which paints more steadily.
    average = run.generator or gan.Generator(config, reduce(run.codebook.centroids, config.width), run.codebook.patches)
    run.generator = average.to(device).eval()
    generator = copy.deepcopy(average).train()
    discriminator = gan.Discriminator(config, len(run.codebook.centroids)).to(device)
    resnet = Backbone("resnet18", "random" if config.weights == "random" else "imagenet", depth=3).to(device)
    g_optimizer = torch.optim.Adam(generator.parameters(), config.generator_rate, betas=(0.0, 0.99), fused=True)
    d_optimizer = torch.optim.Adam(discriminator.parameters(), config.discriminator_rate, betas=(0.0, 0.99), fused=True)
    steps = min(config.gan_steps, config.steps or config.gan_steps)
    parts: dict[str, nn.Module | torch.optim.Optimizer] = {"generator": average, "g": generator, "d": discriminator}
    stage = Stage(run.folder, "generator", steps, config.seed, parts | {"g_adam": g_optimizer, "d_adam": d_optimizer})
    g_network, d_network = parallel(generator, compile), parallel(discriminator, compile)

    for step in stage:
        indices = batch_indices(len(train.files), config.gan_batch_size, step, config.seed)
        real, cells = cached([train.files[i] for i in indices], "pixels").to(device), train.cells[indices].to(device)
        adversarial = step >= config.gan_warmup * steps

        discriminator.requires_grad_(False)
        with mixed_precision(device):
            fake = g_network(cells, torch.randn_like(real[:, :1]))
            losses = gan.generator_losses(discriminator if adversarial else None, resnet, real, fake, cells)
        descend(g_optimizer, losses, stage)

        if adversarial:
            discriminator.requires_grad_(True)
            with mixed_precision(device):
                losses = gan.discriminator_losses(d_network, real, fake, cells)
            descend(d_optimizer, losses, stage)

        for old, new in zip(average.state_dict().values(), generator.state_dict().values(), strict=True):
            old.lerp_(new, max(0.002, 20 / (step + 20)))


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate: a warm-up over the first 5% of the steps, then a cosine."""
    warmup = max(1, steps // 20)
    return (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack([loss.float() for loss in losses.values()]).sum()


def descend(optimizer: torch.optim.Optimizer, losses: dict[str, Tensor], stage: Stage) -> None:
    stage.log(losses)
    optimizer.zero_grad()
    total(losses).backward()
    optimizer.step()


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it. It has float32's range, so no loss scaling is needed."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.bfloat16, torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.autocast("cpu", torch.bfloat16, device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def parallel(module: nn.Module, compile: bool, find_unused_parameters: bool = False) -> nn.Module:
    """What training calls. Checkpoints hold the plain module, so they load anywhere."""
    if WORLD_SIZE > 1:
        module = nn.parallel.DistributedDataParallel(module, find_unused_parameters=find_unused_parameters)
    return torch.compile(module) if compile else module  # type: ignore[return-value]


def report(run: Run, photos: list[Photo]) -> None:
    """Show what was learned, on held-out photos, and what to try next."""
    config, photos = run.config, extract(photos[:100], run.config, run.device)[0]
    image = open_photo(photos[0].path)
    captions = photos[0].captions[:CAPTIONS] if config.task == "t2i" else caption(run, image)
    figure = figures.paper_figure(image, captions, None if config.task == "i2t" else paint(run, captions))
    write_image(run.folder / "figure.png", figures.row([figure, *map(figures.curves, run.folder.glob("*.log.jsonl"))]))
    print(f"Saved {run.folder}. Its scores on {len(photos)} held-out photos:")
    print_scores(evaluate(run, photos), as_json=False, labels=LABELS)
    if config.task != "t2i":
        print(f"\nIts captions for {photos[0].path}:", *captions, sep="\n  ")
    print(f"\nLook at {run.folder / 'figure.png'}, then try:")
    sample = ["thousand-words-sample"] if "thousand-words" in Path(sys.argv[0]).name else ["python", "sample.py"]
    if config.task != "t2i":
        print(" ", shlex.join([*sample, "--run", str(run.folder), "--image", str(photos[0].path)]))
    if config.task != "i2t":
        prompts = [" ".join(split_words(text)) for text in photos[0].captions[:3]]
        print(" ", shlex.join([*sample, "--run", str(run.folder), "--text", *prompts, "--out", "painting.png"]))


@contextmanager
def first_process_first() -> Iterator[None]:
    """Under torchrun the other processes wait here, and then find the work done."""
    if RANK > 0:
        dist.barrier()
    yield
    if RANK == 0 and WORLD_SIZE > 1:
        dist.barrier()


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/<dataset>)")
    parser.add_argument("--resume", action="store_true", help="go on with --out or the newest run (default: start one)")
    parser.add_argument("--device", help="cpu, cuda or mps (default: the best one here)")
    parser.add_argument("--compile", action="store_true", help="use torch.compile (default: off)")
    add_settings(parser)
    args = parser.parse_args()
    if WORLD_SIZE > 1 and args.device in (None, "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = choose_device(args.device)
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))

    folder, config, dataset = plan(args)
    if WORLD_SIZE > 1:
        dist.barrier()  # every process must have chosen the folder before one of them makes it
    note(f"{folder}: {', '.join(f'{len(photos)} {split}' for split, photos in dataset.items())} photos, on {device}")
    with first_process_first():
        run, train, val = prepare(folder, config, dataset, device)
    train_transformer(run, train, val, args.compile)
    if config.task != "i2t":
        train_gan(run, train, args.compile)
    if WORLD_SIZE > 1:
        dist.destroy_process_group()
    if RANK == 0:
        report(run, dataset["val"] or dataset["train"])


if __name__ == "__main__":
    main()
