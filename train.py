"""One Transformer learns both directions, in turn. Then a GAN learns to draw its visual tokens.

python train.py --task both                        the built-in scenes
python train.py --task both --data flickr8k/       photos with captions
python train.py --init pretrained --data mine.csv  fine-tune a trained run
torchrun --nproc-per-node 8 train.py --data ...    many GPUs
"""

import copy
import itertools
import math
from collections import Counter
from pathlib import Path

from config import CELLS, Config

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

import data
import evaluate
import gan
from data import Examples, Vocabulary
from extras import fine_tuning
from extras.muon import Muon
from features import Backbone, Codebook, extract
from model import Transformer, captioning_loss, painting_loss, pca
from run_folder import Run, has_begun, load_run, save_untrained, seen_by, word_frequency
from support import fingerprints, train_cli
from support.cache import cached
from support.checkpoints import Checkpoint
from support.console import RANK, InputError, command
from support.copies import Dataset
from support.dataset_record import write_record
from support.devices import barrier, gradient_sync, mixed_precision, parallel, process_group
from support.readers.records import Photo

_BETAS = (0.9, 0.98)  # Adam's usual ones for a Transformer
_GAN_BETAS = (0.0, 0.99)  # no momentum, since each player's target keeps moving
_WARMUP = 20  # the learning rate rises for one step in this many, as the authors' 10k of 200k
_MAX_GRADIENT_NORM = 1.0  # the authors'
_EMA_RATE = 0.002  # the generator's average spans about 500 steps ...
_EMA_START = 20  # ... or, early on, the last twentieth of the steps so far
_STANDARDISING_PHOTOS = 200  # enough for each feature's mean and standard deviation
_VALIDATIONS = 10  # in a stage, and no fewer steps apart than this
_VALIDATION_PHOTOS = 200  # enough for a curve
_VALIDATION_BATCHES = 4
_VALIDATION_BATCH_SIZE = 32


# The Transformer


def train_transformer(
    run: Run, examples: dict[str, Examples], val: Examples, compile: bool = False
) -> None:
    """`examples` holds what "i2t" learns from, and what "t2i" does."""
    config = run.config
    model = run.transformer
    optimizers = make_optimizers(model, config)
    checkpoint = Checkpoint(run.folder, config, "transformer", {"transformer": model, **optimizers})
    network = parallel(model, compile, find_unused_parameters=True)  # a direction leaves some idle
    numbers = range(checkpoint.step * config.accumulate, checkpoint.steps * config.accumulate)
    schedule = [(number, task_at(number // config.accumulate, config)) for number in numbers]
    batches = data.batches(examples, schedule, config.batch_size, config.seed, run.device)
    run.untrained = False

    for step in checkpoint.steps_left():
        model.train()
        task = task_at(step, config)
        for part in range(1, config.accumulate + 1):
            indices, image = next(batches)
            text = examples[task].text(indices, config.length).to(run.device)
            with gradient_sync(network, now=part == config.accumulate):
                losses = task_losses(network, task, image, text, config)
                checkpoint.record(losses)
                loss = _total(losses) / config.accumulate
                loss.backward()

        nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        for optimizer in optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = config.learning_rate * warmup_then_cosine(step, checkpoint.steps)
            optimizer.step()
        model.zero_grad()

        model.eval()
        if val.files and _is_time_to_validate(step, checkpoint.steps):
            checkpoint.record(validation_losses(run, val))
            evaluate.draw_progress(run, val.photos, val.files, checkpoint)


def task_at(step: int, config: Config) -> str:
    """The directions take turns. In the paper, every second step paints."""
    if config.task != "both":
        return config.task
    paints = (step + 1) // config.paint_every > step // config.paint_every
    return "t2i" if paints else "i2t"


def task_losses(
    model: nn.Module, task: str, image: Tensor, text: Tensor, config: Config
) -> dict[str, Tensor]:
    """The losses of one batch in one direction, already weighted."""
    with mixed_precision(image.device):
        if task == "t2i":
            return {"paint": painting_loss(model, image, text, config)}
        likelihood, unlikelihood = captioning_loss(model, image.float(), text, config)
        return {"caption": likelihood, "unlikelihood": config.unlikelihood * unlikelihood}


def warmup_then_cosine(step: int, steps: int) -> float:
    """The fraction of the peak learning rate."""
    warmup = max(1, steps // _WARMUP)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    return (1 + math.cos(math.pi * progress)) / 2


def make_optimizers(model: nn.Module, config: Config) -> dict[str, Optimizer]:
    """AdamW. Linear layers' matrices decay; embeddings, biases and norms do not."""
    decay: list[Tensor] = []
    no_decay: list[Tensor] = []
    for_muon: list[Tensor] = []  # not in the paper
    for name, parameter in model.named_parameters():
        if not name.endswith("weight") or parameter.dim() != 2:
            no_decay.append(parameter)
        elif config.optimizer == "muon" and name.startswith("blocks."):
            for_muon.append(parameter)
        else:
            decay.append(parameter)
    groups = [
        {"params": decay, "weight_decay": config.weight_decay},
        {"params": no_decay, "weight_decay": 0.0},
    ]
    adamw = AdamW(groups, betas=_BETAS, fused=True)
    if not for_muon:
        return {"optimizer": adamw}
    return {"optimizer": adamw, "muon": Muon(for_muon, config.weight_decay)}


def _is_time_to_validate(step: int, steps: int) -> bool:
    return (step + 1) % max(_VALIDATIONS, steps // _VALIDATIONS) == 0


@torch.no_grad()
def validation_losses(run: Run, val: Examples) -> dict[str, Tensor]:
    """Each direction's likelihood, on photos that it does not train on."""
    config = run.config
    tasks = ["i2t", "t2i"] if config.task == "both" else [config.task]
    means: dict[str, Tensor] = {}
    torch.manual_seed(0)  # the same masks every time, so that the curve shows the model alone
    for task, number in itertools.product(tasks, range(_VALIDATION_BATCHES)):
        indices = data.batch_indices(len(val.files), _VALIDATION_BATCH_SIZE, number, seed=0)
        image = val.image(task, indices).to(run.device)
        text = val.text(indices, config.length).to(run.device)
        name = "caption" if task == "i2t" else "paint"
        loss = task_losses(run.transformer, task, image, text, config)[name]
        means[f"val_{name}"] = means.get(f"val_{name}", 0) + loss / _VALIDATION_BATCHES
    return means


# The GAN


def train_gan(run: Run, train: Examples, val: Examples, compile: bool = False) -> None:
    config = run.config
    device = run.device
    torch.manual_seed(config.seed)
    if run.generator is None:
        codes = pca(run.codebook.centroids, config.width)
        run.generator = gan.Generator(config, codes, run.codebook.patches)
    # Not in the paper: sampling uses an EMA of the generator's weights, which paints more steadily.
    ema = run.generator.to(device).eval()
    generator = copy.deepcopy(ema).train()
    discriminator = gan.Discriminator(config, len(run.codebook.centroids)).to(device)
    weights = "random" if config.weights == "random" else "imagenet"
    resnet = Backbone("resnet18", weights, depth=3).to(device)  # for the perceptual loss

    g_adam = Adam(generator.parameters(), config.generator_rate, _GAN_BETAS, fused=True)
    d_adam = Adam(discriminator.parameters(), config.discriminator_rate, _GAN_BETAS, fused=True)
    parts: dict = {"generator": ema, "g": generator, "d": discriminator}
    parts |= {"g_adam": g_adam, "d_adam": d_adam}
    checkpoint = Checkpoint(run.folder, config, "generator", parts)
    g_network = parallel(generator, compile)
    d_network = parallel(discriminator, compile)
    schedule = [(number, "gan") for number in range(checkpoint.step, checkpoint.steps)]
    batches = data.batches({"gan": train}, schedule, config.gan_batch_size, config.seed, device)

    for step in checkpoint.steps_left():
        indices, pixels = next(batches)
        photos = pixels / 255
        cells = train.cells[indices].to(device)
        adversarial = step >= config.gan_warmup * checkpoint.steps

        discriminator.requires_grad_(False)
        with mixed_precision(device):
            painted = g_network(cells, torch.randn_like(photos[:, :1]))
            real = gan.with_features(photos, resnet, config.gan_view)
            fake = gan.with_features(painted, resnet, config.gan_view)
            losses = gan.generator_losses(discriminator if adversarial else None, real, fake, cells)
        checkpoint.record(losses)
        g_adam.zero_grad()
        _total(losses).backward()
        g_adam.step()

        if adversarial:
            discriminator.requires_grad_(True)
            with mixed_precision(device):
                losses = gan.discriminator_losses(d_network, real, fake, cells)
            checkpoint.record(losses)
            d_adam.zero_grad()
            _total(losses).backward()
            d_adam.step()

        update_ema(ema, generator, step)
        if val.files and _is_time_to_validate(step, checkpoint.steps):
            evaluate.draw_progress(run, val.photos, val.files, checkpoint)


def update_ema(ema: nn.Module, model: nn.Module, step: int) -> None:
    """An exponential moving average, which at first forgets quickly: early weights are poor."""
    rate = max(_EMA_RATE, _EMA_START / (step + _EMA_START))
    for old, new in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
        old.lerp_(new, rate)


def _total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack([loss.float() for loss in losses.values()]).sum()


# Before either: photos -> grid features -> visual tokens, and captions -> words


def prepare(
    folder: Path, config: Config, dataset: Dataset, device: torch.device
) -> tuple[Run, Examples, Examples]:
    """The run, with its training and validation examples. What is on disk is not done again."""
    mirrored = [data.mirror_image(photo) for photo in dataset["train"] if config.mirror]
    photos, files = extract(dataset["train"] + mirrored, config, device)
    val_photos, val_files = extract(dataset["val"][:_VALIDATION_PHOTOS], config, device)
    if not photos:
        raise InputError(f"{config.data}: no readable photo is in the training split")

    if RANK == 0 and not has_begun(folder):
        write_record(folder, dataset)
        seen = fingerprints.of_photos(dataset["train"])
        seen |= seen_by(Path(config.init)) if config.init else set()
        save_untrained(new_run(folder, config, photos, files, device), seen)
    barrier()
    run = load_run(folder, str(device))
    return run, tokenize(run, photos, files), tokenize(run, val_photos, val_files)


def new_run(
    folder: Path, config: Config, photos: list[Photo], files: list[Path], device: torch.device
) -> Run:
    """Both vocabularies, and an untrained Transformer. With --init, they grow from that run's."""
    torch.manual_seed(config.seed)
    parent = load_run(config.init, "cpu", to_train=True) if config.init else None
    captions = [caption for photo in photos for caption in photo.captions]
    vocabulary = (parent.vocabulary if parent else Vocabulary()).extended(captions, config.words)
    words = pca(vocabulary.embeddings(config.bert), config.width)
    codebook = parent.codebook if parent else Codebook.fit(files, config, device)
    codes = pca(codebook.centroids, config.width)

    # It need not learn what can be counted: features' means, captions' lengths, common words.
    features = cached(files[:: math.ceil(len(files) / _STANDARDISING_PHOTOS)], "features")
    encoded = [vocabulary.encode(caption) for caption in captions]
    lengths = data.likely_lengths(Counter(map(len, encoded)), config.length)
    counts = torch.tensor(list(itertools.chain(*encoded))).bincount(minlength=len(words))
    frequency = word_frequency(counts)
    model = Transformer(config, words, codes, features, lengths)
    model.word_bias.data = (frequency / frequency.mean()).float().log()

    run = Run(folder, config, device, vocabulary, counts, codebook, model, generator=None)
    if parent:
        fine_tuning.inherit(run, parent)
        fine_tuning.imprint_new_words(run, len(parent.counts), photos, files)
    return run


def tokenize(run: Run, photos: list[Photo], files: list[Path]) -> Examples:
    captions = [[run.vocabulary.encode(text) for text in photo.captions] for photo in photos]
    paints = run.config.task != "i2t"
    cells = run.codebook.tokens(files, run.device) if paints else torch.empty(0, CELLS)
    return Examples(photos, files, captions, cells)


@command()
def main() -> None:
    args = train_cli.parse_arguments(__doc__)
    plans = train_cli.plan(args)  # one for each seed
    with process_group(args.device) as device, train_cli.claim(plans, args.resume):
        for folder, config, dataset in plans:
            run, train, val = prepare(folder, config, dataset, device)
            train_transformer(run, {"i2t": train, "t2i": train}, val, args.compile)
            if config.task != "i2t" and config.gan_steps:
                train_gan(run, train, val, args.compile)
            if RANK == 0:
                evaluate.report(run, dataset)


if __name__ == "__main__":
    main()
