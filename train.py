"""Train a run: grid features -> visual tokens -> the Transformer, in both directions -> the GAN.

python train.py --task both                        the built-in scenes
python train.py --task both --data flickr8k/       photos with captions
python train.py --init pretrained --data mine.csv  fine-tune a trained run
torchrun --nproc-per-node 8 train.py --data ...    many GPUs
"""

import copy
import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import gan
from borrowed.muon import Muon
from cli.training import parse_arguments, plan, tell_what_was_understood
from config import CELLS, Config, by_format
from console import RANK, InputError, command, mixed_precision, note
from data import Dataset, Photo, batch_indices, caption_batch
from evaluate import report
from features import Backbone, Codebook, cached, extract
from files.runs import locked, record_dataset
from model import captioning_loss, painting_loss, pca
from processes import exchanging, own_device, parallel, together, wait_for_all
from run_folder import (
    Checkpoint,
    Run,
    has_begun,
    load_run,
    require_empty,
    save_run,
    seed_step,
    write_config,
)
from start import inherit, learn_words, untrained_transformer
from tuning import end_with_best, save_if_best

_BETAS = (0.9, 0.98)  # Adam's usual ones for a Transformer
_GAN_BETAS = (0.0, 0.99)  # no momentum, since each player's target keeps moving
_WARMUP = 20  # the learning rate rises for one step in this many, as the authors' 10k of 200k
_MAX_GRADIENT_NORM = 1.0  # the authors'
_EMA_RATE = 0.002  # the generator's average spans about 500 steps ...
_EMA_START = 20  # ... or, early on, the last twentieth of the steps so far
_VALIDATIONS = 10  # in a run, and no fewer steps apart than this
_VALIDATION_PHOTOS = 200  # enough for a curve
_VALIDATION_BATCHES = 4
_VALIDATION_BATCH_SIZE = 32


@dataclass
class Examples:
    """A split, ready for batches."""

    files: list[Path]  # each photo's cached features and pixels
    captions: list[list[list[int]]]  # each photo's captions, as token ids
    cells: Tensor  # (photos, 64) visual tokens

    def features(self, indices: list[int]) -> Tensor:
        return cached([self.files[i] for i in indices], "features")


# 1 and 2. Photos -> grid features, and features and captions -> tokens


def prepare(
    folder: Path, config: Config, dataset: Dataset, device: torch.device
) -> tuple[Run, Examples, Examples]:
    """The run, and its training and validation examples."""
    if RANK == 0:
        write_config(folder, config)
    train_photos, train_files = extract(dataset["train"], config, device)
    val_photos, val_files = extract(dataset["val"][:_VALIDATION_PHOTOS], config, device)
    if not train_photos:
        raise InputError(f"{config.data}: no readable photo is in the training split")

    if RANK == 0 and not has_begun(folder):
        record_dataset(folder, dataset)
        start_run(folder, config, train_photos, train_files, device)
    wait_for_all()
    run = load_run(folder, str(device))
    return run, tokenize(run, train_photos, train_files), tokenize(run, val_photos, val_files)


def start_run(
    folder: Path, config: Config, photos: list[Photo], files: list[Path], device: torch.device
) -> None:
    """Save an untrained run: both vocabularies, and a Transformer. With --init, grow that run's."""
    torch.manual_seed(config.seed)
    parent = load_run(config.init, "cpu") if config.init else None
    captions = [caption for photo in photos for caption in photo.captions]

    vocabulary = learn_words(config, captions, parent)
    words = pca(vocabulary.embeddings(config.bert), config.width)
    codebook = parent.codebook if parent else Codebook.fit(files, config, device)
    codes = pca(codebook.centroids, config.width)

    encoded = [vocabulary.encode(caption) for caption in captions]
    model, counts = untrained_transformer(config, words, codes, encoded, files, parent)
    if parent:
        inherit(model, parent.transformer, words)
    generator = parent.generator if parent else None
    run = Run(folder, config, device, vocabulary, counts, codebook, model, generator)
    save_run(replace(run, untrained=True), folder)


def tokenize(run: Run, photos: list[Photo], files: list[Path]) -> Examples:
    captions = [[run.vocabulary.encode(text) for text in photo.captions] for photo in photos]
    cells = torch.empty(0, CELLS)
    if run.config.task != "i2t":
        cells = run.codebook.tokens(files, run.device)
    return Examples(files, captions, cells)


# 3. The Transformer


def task_losses(
    model: nn.Module, run: Run, examples: Examples, indices: list[int], task: str
) -> dict[str, Tensor]:
    """The losses of one batch in one direction, already weighted."""
    config = run.config
    text = caption_batch([examples.captions[i] for i in indices], config.length).to(run.device)
    with mixed_precision(run.device):
        if task == "t2i":
            cells = examples.cells[indices].to(run.device)
            return {"paint": painting_loss(model, cells, text, config)}
        features = examples.features(indices).to(run.device)
        likelihood, unlikelihood = captioning_loss(model, features, text, config)
        return {"caption": likelihood, "unlikelihood": config.unlikelihood * unlikelihood}


def train_transformer(
    run: Run,
    train: Examples,
    val: Examples,
    compile: bool = False,
    *,
    to_paint: Examples | None = None,
    keep_best: bool = False,
) -> None:
    """Both directions learn from `train`, unless painting has examples of its own."""
    config = run.config
    model = run.transformer
    optimizers = make_optimizers(model, config)
    checkpoint = Checkpoint(
        run, "transformer", config.transformer_steps, transformer=model, **optimizers
    )
    checkpoint.restore()
    network = parallel(model, compile, find_unused_parameters=True)  # a direction leaves some idle
    tasks = tasks_in_turn(config)
    interval = max(_VALIDATIONS, checkpoint.steps // _VALIDATIONS)

    for step in checkpoint.steps_left():
        seed_step(config.seed, step)
        model.train()
        task = tasks[step % len(tasks)]
        examples = (to_paint or train) if task == "t2i" else train
        batches = range(step * config.accumulate, (step + 1) * config.accumulate)
        for batch in batches:
            indices = batch_indices(len(examples.captions), config.batch_size, batch, config.seed)
            with exchanging(network, now=batch == batches[-1]):
                losses = task_losses(network, run, examples, indices, task)
                checkpoint.record(losses)
                loss = _total(losses) / config.accumulate
                loss.backward()

        nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        for optimizer in optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = config.learning_rate * warmup_then_cosine(step, checkpoint.steps)
            optimizer.step()
        model.zero_grad()

        done = step + 1
        if val.files and (done % interval == 0 or keep_best and done == checkpoint.steps):
            val_loss = _validate(run, val, sorted(set(tasks)), checkpoint.record)
            if keep_best:
                save_if_best(run, val_loss, done)
        checkpoint.end_step()
    if val.files and keep_best:
        end_with_best(run, checkpoint.steps, len(val.files))
    model.eval()
    run.untrained = False


def tasks_in_turn(config: Config) -> list[str]:
    """What each step trains, round and round. In the paper, that is ["i2t", "t2i"]."""
    if config.task != "both":
        return [config.task]
    return ["i2t"] * (config.paint_every - 1) + ["t2i"]


def warmup_then_cosine(step: int, steps: int) -> float:
    """The share of the peak learning rate."""
    warmup = max(1, steps // _WARMUP)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    return (1 + math.cos(math.pi * progress)) / 2


def make_optimizers(model: nn.Module, config: Config) -> dict[str, torch.optim.Optimizer]:
    """AdamW. Linear layers' matrices decay; embeddings, biases and norms do not."""
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for_muon: list[Tensor] = []  # not in the paper
    for name, parameter in model.named_parameters():
        if not name.endswith("weight") or parameter.dim() != 2:
            spared.append(parameter)
        elif config.optimizer == "muon" and name.startswith("blocks."):
            for_muon.append(parameter)
        else:
            decayed.append(parameter)
    groups = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, betas=_BETAS, fused=True)
    if not for_muon:
        return {"optimizer": adamw}
    return {"optimizer": adamw, "muon": Muon(for_muon, config.weight_decay)}


@torch.no_grad()
def _validate(run: Run, val: Examples, tasks: list[str], record: Callable[[dict], None]) -> float:
    """Record each direction's likelihood, and return the sum of every loss."""
    run.transformer.eval()
    total = 0.0
    torch.manual_seed(0)  # the same masks every time, so that the curve shows the model alone
    for task, batch in itertools.product(tasks, range(_VALIDATION_BATCHES)):
        indices = batch_indices(len(val.files), _VALIDATION_BATCH_SIZE, batch, seed=0)
        losses = task_losses(run.transformer, run, val, indices, task)
        total += float(_total(losses))
        losses.pop("unlikelihood", None)
        record({f"val_{name}": loss for name, loss in losses.items()})
    return total


# 4. The GAN


def train_gan(run: Run, train: Examples, compile: bool = False) -> None:
    config = run.config
    device = run.device
    torch.manual_seed(config.seed)
    if run.generator is None:
        codes = pca(run.codebook.centroids, config.width)
        run.generator = gan.Generator(config, codes, run.codebook.patches)
    # Not in the paper: sampling uses an EMA of the generator's weights, which paints more steadily.
    ema = run.generator.to(device).eval()
    generator = copy.deepcopy(ema).train()
    discriminator = new_discriminator(config, len(run.codebook.centroids)).to(device)
    weights = "random" if config.weights == "random" else "imagenet"
    resnet = Backbone("resnet18", weights, depth=3).to(device)  # for the perceptual loss

    adam = partial(torch.optim.Adam, betas=_GAN_BETAS, fused=True)
    g_adam = adam(generator.parameters(), config.generator_rate)
    d_adam = adam(discriminator.parameters(), config.discriminator_rate)
    parts = {"generator": ema, "g": generator, "d": discriminator}
    checkpoint = Checkpoint(
        run, "generator", config.gan_steps, **parts, g_adam=g_adam, d_adam=d_adam
    )
    checkpoint.restore()
    g_network = parallel(generator, compile)
    d_network = parallel(discriminator, compile)

    for step in checkpoint.steps_left():
        seed_step(config.seed, step)
        indices = batch_indices(len(train.files), config.gan_batch_size, step, config.seed)
        photos = cached([train.files[i] for i in indices], "pixels").to(device)
        cells = train.cells[indices].to(device)
        adversarial = step >= config.gan_warmup * checkpoint.steps

        discriminator.requires_grad_(False)
        with mixed_precision(device):
            painted = g_network(cells, torch.randn_like(photos[:, :1]))
            real = gan.views_of(photos, resnet, config.gan_view)
            fake = gan.views_of(painted, resnet, config.gan_view)
            losses = gan.generator_losses(discriminator if adversarial else None, real, fake, cells)
        checkpoint.record(losses)
        descend(g_adam, _total(losses))

        if adversarial:
            discriminator.requires_grad_(True)
            with mixed_precision(device):
                losses = gan.discriminator_losses(d_network, real, fake, cells)
            checkpoint.record(losses)
            descend(d_adam, _total(losses))

        update_ema(ema, generator, step)
        checkpoint.end_step()


def new_discriminator(config: Config, clusters: int) -> nn.Module:
    return gan.ProjectedDiscriminator(config, clusters)


def update_ema(ema: nn.Module, model: nn.Module, step: int) -> None:
    """An exponential moving average, which at first forgets quickly: early weights are poor."""
    rate = max(_EMA_RATE, _EMA_START / (step + _EMA_START))
    for old, new in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
        old.lerp_(new, rate)


def _total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack([loss.float() for loss in losses.values()]).sum()


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@command()
def main() -> None:
    args = parse_arguments(__doc__)
    device = own_device(args.device)
    folder, config, dataset = plan(args)
    sizes = ", ".join(f"{len(photos)} {split}" for split, photos in dataset.items())
    note(f"{folder}: {sizes} photos, on {device}")
    if RANK == 0:
        tell_what_was_understood(folder, config, dataset)

    with together(device), locked(folder) if RANK == 0 else nullcontext():
        if RANK == 0 and not args.resume:  # another training may have come and gone meanwhile
            require_empty(folder, "name another --out")
        # Each stage skips what the folder or the cache already holds.
        run, train, val = prepare(folder, config, dataset, device)
        is_tuning = bool(config.init) and not config.is_older
        train_transformer(run, train, val, args.compile, keep_best=is_tuning)
        if config.task != "i2t" and config.gan_steps:
            train_gan(run, train, args.compile)

    if RANK == 0 and dataset["val"]:
        report(run, dataset["val"], "held-out")
    elif RANK == 0:
        report(run, dataset["train"], "training")


# ---- Runs of formats 1 and 2 train on their own losses. ----

from older import training as _older  # noqa: E402

task_losses = by_format(task_losses, _older.task_losses)
tasks_in_turn = by_format(tasks_in_turn, _older.tasks_in_turn)
new_discriminator = by_format(new_discriminator, gan.Discriminator)

__all__ = [
    "Examples", "prepare", "start_run", "tokenize", "task_losses", "train_transformer",
    "tasks_in_turn", "warmup_then_cosine", "make_optimizers", "train_gan", "update_ema", "descend",
    "main", "Backbone", "mixed_precision", "parallel", "plan", "report",
]  # fmt: skip

if __name__ == "__main__":
    main()
