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
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

import evaluate
import features
import gan
from config import Config
from data import Dataset, Examples, Photo, Vocabulary, whole_captions
from extras import fine_tuning, muon
from model import Transformer, captioning_losses, coarser, painting_losses, pca
from run_folder import Run, Seen, open_run, save_untrained
from support import devices, files, train_cli
from support.checkpoints import Checkpoint, step_seed


def train_transformer(run: Run, train: Examples, val: Examples) -> None:
    config = run.config
    model = run.transformer
    network = devices.parallel(model, some_idle=True)  # the other direction's weights
    optimizers = make_optimizers(model, config)
    checkpoint = Checkpoint(run.folder, "transformer", {"transformer": model, **optimizers})
    steps = config.stages["transformer"]

    for step in checkpoint.steps_until(steps):
        torch.manual_seed(step_seed(config.seed, step))
        model.train()
        task = task_at(step, config)
        for _ in range(config.accumulate):
            losses = batch_losses(run, network, task, train, config.batch_size)
            (total(losses) / config.accumulate).backward()
            checkpoint.record(losses)

        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # as the authors do
        for optimizer in optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = config.learning_rate * warmup_then_cosine(step, steps)
            optimizer.step()
        model.zero_grad()

        model.eval()
        validates = _is_due(step, steps, times=10) and bool(val.photos)
        if validates:
            checkpoint.record(validation_losses(run, val))
        if validates or _is_due(step, steps, times=100):
            checkpoint.log(step)
        if validates or step == steps or checkpoint.is_due():
            checkpoint.save(step)
        if validates and files.RANK == 0:
            evaluate.draw_progress(run, val)


def task_at(step: int, config: Config) -> str:
    """The directions take turns. In the paper, every second step paints."""
    if config.task != "both":
        return config.task
    paints = step // config.paint_every > (step - 1) // config.paint_every  # once in so many
    return "t2i" if paints else "i2t"


def batch_losses(
    run: Run, network: nn.Module, task: str, examples: Examples, size: int
) -> dict[str, Tensor]:
    """Draw a batch for one direction. Its losses are already weighted."""
    image, text = examples.batch(task, size)
    losses = captioning_losses if task == "i2t" else painting_losses
    with devices.mixed_precision(run.device):
        return losses(network, image.to(run.device), text.to(run.device), run.config)


def total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack([loss.float() for loss in losses.values()]).sum()


def warmup_then_cosine(step: int, steps: int) -> float:
    """The authors' schedule, as a ratio of the peak learning rate."""
    warmup = max(1, steps // 20)
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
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
    adamw = AdamW(groups, betas=(0.9, 0.98), fused=True)
    if not for_muon:
        return {"optimizer": adamw}
    return {"optimizer": adamw, "muon": muon.Muon(for_muon, config.weight_decay)}


@torch.no_grad()
def validation_losses(run: Run, val: Examples, batches: int = 4) -> dict[str, Tensor]:
    """Each direction's likelihood, on photos that it does not train on."""
    torch.manual_seed(0)  # the same masks every time, so that the curve shows the model alone
    means = {}
    for task, name in [("i2t", "caption"), ("t2i", "paint")]:
        if run.config.task in (task, "both"):
            draws = [batch_losses(run, run.transformer, task, val, 32) for _ in range(batches)]
            means[f"val_{name}"] = torch.stack([losses[name] for losses in draws]).mean()
    return means


def _is_due(step: int, steps: int, times: int) -> bool:
    """True so many `times` in a stage, at least ten steps apart, and at its last step."""
    return step % max(10, steps // times) == 0 or step == steps


def train_gan(run: Run, train: Examples, val: Examples) -> None:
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
    resnet = features.ResNet("resnet18", weights, depth=3).to(device)  # for the perceptual loss

    betas = (0.0, 0.99)  # no momentum, since each player's target keeps moving
    g_adam = Adam(generator.parameters(), config.generator_rate, betas, fused=True)
    d_adam = Adam(discriminator.parameters(), config.discriminator_rate, betas, fused=True)
    parts: dict = {"generator": ema, "g": generator, "d": discriminator}
    checkpoint = Checkpoint(run.folder, "generator", parts | {"g_adam": g_adam, "d_adam": d_adam})
    g_network = devices.parallel(generator)
    d_network = devices.parallel(discriminator)
    steps = config.stages["generator"]

    for step in checkpoint.steps_until(steps):
        torch.manual_seed(step_seed(config.seed, step))
        batch = train.gan_batch(config.gan_batch_size, config.picture_size)
        cells, photos = (x.to(device) for x in batch)
        adversarial = step > config.gan_warmup * steps

        discriminator.requires_grad_(False)
        with devices.mixed_precision(device):
            painted = g_network(cells, torch.randn_like(photos[:, :1]))
            real, fake = gan.with_features(photos, painted, resnet, config.gan_view)
            losses = gan.generator_losses(discriminator if adversarial else None, real, fake, cells)
        g_adam.zero_grad()
        total(losses).backward()
        g_adam.step()
        checkpoint.record(losses)
        update_ema(ema, generator, step)

        if adversarial:
            discriminator.requires_grad_(True)
            with devices.mixed_precision(device):
                losses = gan.discriminator_losses(d_network, real, fake, cells)
            d_adam.zero_grad()
            total(losses).backward()
            d_adam.step()
            checkpoint.record(losses)

        draws = _is_due(step, steps, times=10)
        if _is_due(step, steps, times=100):
            checkpoint.log(step)
        if draws or checkpoint.is_due():
            checkpoint.save(step)
        if draws and val.photos and files.RANK == 0:
            evaluate.draw_progress(run, val)


def update_ema(ema: nn.Module, model: nn.Module, step: int) -> None:
    """An average over about 500 steps, or early on, over the last twentieth of the steps so far."""
    rate = max(1 / 500, 20 / (step + 19))  # 1 at the first step
    for old, new in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
        old.lerp_(new, rate)


# Before either loop: photos -> grid features -> visual tokens, and captions -> words


def new_run(folder: Path, config: Config, photos: list[Photo], device: torch.device) -> Run:
    """Both vocabularies, and an untrained Transformer. With --init, they grow from that run's."""
    parent = open_run(Path(config.init), device, to_train=True) if config.init else None
    torch.manual_seed(0)  # so that runs of all seeds share their visual tokens, and the cache
    count = 200 if parent else max(200, 2 * config.clusters)  # to cluster and to standardise
    grids, patches = features.sample_cells(photos, count, config, device)
    codebook = parent.codebook if parent else features.Codebook.fit(grids, patches, config, device)

    torch.manual_seed(config.seed)
    captions = [caption for photo in photos for caption in photo.captions]
    vocabulary = (parent.vocabulary if parent else Vocabulary()).extended(captions, config.words)
    model = Transformer(config, len(vocabulary.tokens), len(codebook.centroids))
    model.start_from(vocabulary.embeddings(config.bert), codebook.centroids)

    # Set from the data's statistics: features' means, captions' lengths, and the words' bias.
    encoded = [vocabulary.encode(caption) for caption in captions]
    counts = torch.tensor(list(itertools.chain(*encoded))).bincount(minlength=len(model.words))
    run = Run(folder, config, device, vocabulary, counts, codebook, model, generator=None)
    model.standardise.fit(coarser(grids[:1000].float(), model.side))
    model.lengths[:] = likely_lengths(whole_captions([encoded], config.length)[0], config.length)
    model.word_bias.data = (run.word_frequency / run.word_frequency.mean()).log()
    model.to(device)
    if parent:
        fine_tuning.inherit(run, parent, photos)
    return run


def likely_lengths(captions: list[list[int]], longest: int) -> Tensor:
    """The lengths to write at: only those that many captions have, and rather short than long.

    Every mask must be filled, so longer captions invent more: each word costs 5% of true ones.
    """
    lengths = sorted(min(len(ids), longest) for ids in captions if ids)
    short = lengths[len(lengths) // 5]
    counts = Counter(lengths)
    usual = [length for length in counts if counts[length] >= len(lengths) / 100]
    ranked = sorted(usual, key=lambda length: (abs(length - short), -counts[length]))
    return torch.tensor((ranked * longest)[:longest])  # repeated, to fill the model's buffer


def examples_of(run: Run, photos: list[Photo], views: int) -> Examples:
    config = replace(run.config, views=views)
    readable, cached = features.extract(photos, config, run.codebook, run.device)
    return Examples(readable, cached, run.vocabulary, config.length)


def prepare(
    folder: Path, config: Config, dataset: Dataset, device: torch.device
) -> tuple[Run, Examples, Examples]:
    """The run, with its training and validation examples. What is on disk is not done again."""
    if files.RANK == 0 and not (folder / "transformer.safetensors").exists():
        (Seen(Path(config.init)) if config.init else Seen()).save(folder)
        save_untrained(new_run(folder, config, dataset["train"], device))
    devices.barrier()
    run = open_run(folder, device)
    train = examples_of(run, dataset["train"], config.views)
    stride = len(dataset["val"]) // 256 + 1  # so many are enough for a curve
    val = examples_of(run, dataset["val"][::stride], views=1)
    if files.RANK == 0:
        seen = Seen(folder)
        for photo, thumbnail in zip(train.photos, train.cached["thumbnails"], strict=True):
            seen.add(photo, thumbnail)
        seen.save(folder)
    return run, train, val


@files.command()
def main() -> None:
    args = train_cli.parse_arguments(__doc__)
    with devices.process_group(args.device) as device:
        for folder, config, dataset in train_cli.runs_to_train(args, device):  # one for each seed
            run, train, val = prepare(folder, config, dataset, device)
            if args.compile:
                devices.compile_for_training(run.transformer.blocks)
            train_transformer(run, train, val)
            if config.stages["generator"]:
                train_gan(run, train, val)
            if files.RANK == 0:
                train_cli.report(run, dataset)


if __name__ == "__main__":
    main()
