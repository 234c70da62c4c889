"""Train a run: grid features -> visual tokens -> the Transformer, in both directions -> the GAN.

python train.py --task both                        the built-in scenes
python train.py --task both --data flickr8k/       photos with captions
python train.py --init pretrained --data mine.csv  fine-tune a trained run
torchrun --nproc-per-node 8 train.py --data ...    many GPUs
"""

import argparse
import copy
import itertools
import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gan
from borrowed.muon import Muon
from config import CELLS, INHERITED, Config, add_settings, chosen_settings
from console import (
    RANK,
    WORLD_SIZE,
    InputError,
    Parser,
    choose_device,
    command,
    mixed_precision,
    note,
)
from data import Dataset, Photo, batch_indices, caption_batch, load_dataset
from evaluate import report
from features import Backbone, Codebook, cached, extract
from files import runs as _runs
from model import (
    Transformer,
    _next_word_losses,
    _shared_paint_loss,
    caption_losses,
    paint_loss,
    pca,
)
from phrases import Phrases, count_triples
from run_folder import (
    Checkpoint,
    Run,
    find_run,
    load_run,
    newest_run,
    read_config,
    require_checkpoints,
    require_empty,
    save_run,
    seed_step,
    write_config,
)
from text import Vocabulary

_BETAS = (0.9, 0.98)  # Adam's usual ones for a Transformer
_GAN_BETAS = (0.0, 0.99)  # no momentum, since each player's target keeps moving
_WARMUP = 20  # the learning rate rises for one step in this many, as the authors' 10k of 200k
_MAX_GRADIENT_NORM = 1.0  # the authors'
_EMA_RATE = 0.002  # the generator's average spans about 500 steps ...
_EMA_START = 20  # ... or, early on, the last twentieth of the steps so far
_STANDARDISING_PHOTOS = 200  # enough for each channel's mean and spread
# With causal attention, two captioning steps in three predict next words (not in the paper).
_CAUSAL_TASKS = ["i2t", "next words", "next words"]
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


def _train(
    folder: Path, config: Config, dataset: Dataset, device: torch.device, compile: bool
) -> Run:
    """The recipe. Each stage skips what the folder or the cache already holds."""
    run, train, val = prepare(folder, config, dataset, device)
    train_transformer(run, train, val, compile)
    if config.task != "i2t" and config.gan_steps:
        train_gan(run, train, compile)
    return run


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

    if RANK == 0 and not _has_begun(folder):
        _runs.record_dataset(folder, dataset)
        start_run(folder, config, train_photos, train_files, device)
    _wait_for_all()
    run = load_run(folder, str(device))
    return run, _tokenize(run, train_photos, train_files), _tokenize(run, val_photos, val_files)


def start_run(
    folder: Path, config: Config, photos: list[Photo], files: list[Path], device: torch.device
) -> None:
    """Save an untrained run: both vocabularies, and a Transformer. With --init, grow that run's."""
    torch.manual_seed(config.seed)
    parent = load_run(config.init, "cpu") if config.init else None
    captions = [caption for photo in photos for caption in photo.captions]

    vocabulary = _vocabulary(config, captions, parent)
    words = pca(vocabulary.embeddings(config.bert), config.width)
    codebook = parent.codebook if parent else Codebook.fit(files, config, device)
    codes = pca(codebook.centroids, config.width)

    triples = count_triples([vocabulary.encode(caption) for caption in captions])
    if parent:
        triples = torch.cat([triples, parent.phrases.triples])
    phrases = Phrases(triples, len(words))

    feature_size = cached(files[:1], "features").shape[2]
    model = Transformer(config, words, codes, feature_size)
    commonness = torch.from_numpy(phrases.frequency / phrases.frequency.mean())
    model.word_bias.data = commonness.float().log()  # it need not learn which words are common
    if model.standardise:
        spaced = files[:: math.ceil(len(files) / _STANDARDISING_PHOTOS)]
        model.standardise.fit(cached(spaced, "features"))
    if parent:
        _inherit(model, parent.transformer, words)
    generator = parent.generator if parent else None
    run = Run(folder, config, device, vocabulary, phrases, codebook, model, generator)
    save_run(replace(run, untrained=True), folder)


def _vocabulary(config: Config, captions: list[str], parent: Run | None) -> Vocabulary:
    known = Vocabulary(parent.vocabulary.spelling if parent else {}, config.format_1)
    return known.extended(captions, config.words, config.bert)


def _tokenize(run: Run, photos: list[Photo], files: list[Path]) -> Examples:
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
    predict = partial(model, task=task)
    with mixed_precision(run.device):
        if task == "t2i":
            cells = examples.cells[indices].to(run.device)
            if config.cell_sharing:  # not in the paper
                codes = run.transformer.codes
                return {"paint": _shared_paint_loss(predict, cells, text, config, codes)}
            return {"paint": paint_loss(predict, cells, text, config)}

        features = cached([examples.files[i] for i in indices], "features").to(run.device)
        if task == "next words":  # not in the paper
            likelihood, unlikelihood = _next_word_losses(predict, features, text, config)
            return {"next_word": likelihood, "unlikelihood": config.unlikelihood * unlikelihood}
        likelihood, unlikelihood = caption_losses(predict, features, text, config)
        return {"caption": likelihood, "unlikelihood": config.unlikelihood * unlikelihood}


def train_transformer(run: Run, train: Examples, val: Examples, compile: bool = False) -> None:
    config = run.config
    model = run.transformer
    optimizers = _optimizers(model, config)
    checkpoint = Checkpoint(
        run, "transformer", config.transformer_steps, transformer=model, **optimizers
    )
    checkpoint.restore()
    network = parallel(model, compile, find_unused_parameters=True)  # a direction leaves some idle
    tasks = _tasks_in_turn(config)

    for step in checkpoint.steps_left():
        seed_step(config.seed, step)
        model.train()
        task = tasks[step % len(tasks)]
        for batch in range(step * config.accumulate, (step + 1) * config.accumulate):
            indices = batch_indices(len(train.files), config.batch_size, batch, config.seed)
            losses = task_losses(network, run, train, indices, task)
            checkpoint.record(losses)
            loss = _total(losses) / config.accumulate
            loss.backward()

        nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        for optimizer in optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = config.learning_rate * _warmup_then_cosine(step, checkpoint.steps)
            optimizer.step()
        model.zero_grad()

        if val.files and (step + 1) % max(_VALIDATIONS, checkpoint.steps // _VALIDATIONS) == 0:
            _validate(run, val, sorted(set(tasks)), checkpoint.record)
        checkpoint.end_step()
    model.eval()
    run.untrained = False


def _tasks_in_turn(config: Config) -> list[str]:
    """What each step trains, round and round. In the paper, that is ["i2t", "t2i"]."""
    if config.task == "t2i":
        return ["t2i"]
    captioning = _CAUSAL_TASKS if config.attention == "causal" else ["i2t"]
    if config.task == "i2t":
        return captioning
    tasks = []
    for task in captioning:
        tasks += [task] * (config.paint_every - 1) + ["t2i"]
    return tasks


def _warmup_then_cosine(step: int, steps: int) -> float:
    """The share of the peak learning rate."""
    warmup = max(1, steps // _WARMUP)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    return (1 + math.cos(math.pi * progress)) / 2


def _optimizers(model: Transformer, config: Config) -> dict[str, torch.optim.Optimizer]:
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
def _validate(run: Run, val: Examples, tasks: list[str], record: Callable[[dict], None]) -> None:
    run.transformer.eval()
    torch.manual_seed(0)  # the same masks every time, so that the curve shows the model alone
    for task, batch in itertools.product(tasks, range(_VALIDATION_BATCHES)):
        indices = batch_indices(len(val.files), _VALIDATION_BATCH_SIZE, batch, seed=0)
        losses = task_losses(run.transformer, run, val, indices, task)
        losses.pop("unlikelihood", None)
        record({f"val_{name}": loss for name, loss in losses.items()})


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
    discriminator = gan.Discriminator(config, len(run.codebook.centroids)).to(device)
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
            real = [photos, *resnet(photos)]
            fake = [painted, *resnet(painted)]
            losses = gan.generator_losses(discriminator if adversarial else None, real, fake, cells)
        checkpoint.record(losses)
        descend(g_adam, _total(losses))

        if adversarial:
            discriminator.requires_grad_(True)
            with mixed_precision(device):
                losses = gan.discriminator_losses(d_network, real, fake, cells)
            checkpoint.record(losses)
            descend(d_adam, _total(losses))

        _update_ema(ema, generator, step)
        checkpoint.end_step()


def _update_ema(ema: nn.Module, model: nn.Module, step: int) -> None:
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


# ---- The recipe ends here. The rest is fine-tuning, many processes, and the command line. ----

_FULL_DATASET = 6000  # photos that the presets' schedules suit; fewer shrink them in proportion
_LEAST_SCHEDULE = 1 / 30  # of a preset's steps, however few the photos
_TUNING_RATE = 1 / 4  # of the parent's learning rate, so that what it knows is not washed out
_WEAK_DIRECTION = 0.05  # of the strongest: fitting weaker ones would only fit noise
_PATIENCE = timedelta(hours=12)  # of processes that wait for the first one's k-means
_EXAMPLES = 3  # captions shown before training
_LENGTHS = ("transformer_steps", "gan_steps")
_RATES = ("learning_rate", "generator_rate", "discriminator_rate")
_FREE_ON_RESUME = {"data", "more_data", "images", "steps", *_LENGTHS, *_RATES}


def _inherit(model: Transformer, parent: Transformer, bert: Tensor) -> None:
    """Take the parent's weights. A linear map from BERT's vectors to its own starts new words."""
    state = parent.state_dict()
    old = len(parent.words)
    bert_to_trained = torch.linalg.pinv(bert[:old], rtol=_WEAK_DIRECTION) @ state["words"]
    state["words"] = torch.cat([state["words"], bert[old:] @ bert_to_trained])
    state["word_bias"] = torch.cat([state["word_bias"], model.word_bias.data[old:]])
    model.load_state_dict(state)


def parallel(module: nn.Module, compile: bool, find_unused_parameters: bool = False) -> nn.Module:
    """What training calls. Checkpoints hold the plain module, so they load anywhere."""
    if WORLD_SIZE > 1:
        module = nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=find_unused_parameters
        )
    return torch.compile(module) if compile else module  # type: ignore[return-value]


def _own_device(name: str | None) -> torch.device:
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


def _wait_for_all() -> None:
    if WORLD_SIZE > 1 and dist.is_initialized():
        dist.barrier()


def _has_begun(folder: Path) -> bool:
    return (folder / "transformer.safetensors").exists()


def plan(args: argparse.Namespace) -> tuple[Path, Config, Dataset]:
    """The run's folder, settings and photos. What can be refused is, before any long work."""
    if args.init:
        args.init = str(find_run(args.init))
    preset, given = chosen_settings(args)
    if args.resume:
        return _plan_resume(args.out, given)

    folder = args.out or _free_folder(Path(given.get("data", "scenes")))
    require_empty(folder, "go on with --resume, or name another --out")
    config = replace(preset, **given)
    lengths = {name: getattr(preset, name) for name in _LENGTHS}
    if args.init:
        parent = load_run(args.init, "cpu")
        parent.require_trained()
        _require_kept(parent.folder, parent.config, given, set(INHERITED))
        config = replace(_to_fine_tune(parent.config), **given)
        if (config.attention == "causal") != (parent.config.attention == "causal"):
            note(f"{parent.folder} has {parent.config.attention} attention, and must relearn words")
        if parent.generator:  # its visual tokens stay, so it still paints them
            lengths["gan_steps"] = 0
            config = replace(config, gan_steps=given.get("gan_steps", 0))
    if config.task != "i2t" and not config.gan_steps and lengths["gan_steps"]:
        raise InputError("--gan-steps 0 leaves nothing to paint with; use --task i2t")

    dataset = load_dataset(config)
    if config.data and args.preset != "paper":
        share = min(max(len(dataset["train"]) / _FULL_DATASET, _LEAST_SCHEDULE), 1)
        shortened = {name: math.ceil(share * steps) for name, steps in lengths.items()}
        config = replace(config, **(shortened | given))
    return folder, config, dataset


def _plan_resume(out: Path | None, given: dict) -> tuple[Path, Config, Dataset]:
    folder = out or newest_run(given.get("data"))
    if not folder:
        of_data = f"of {given['data']} " if "data" in given else ""
        raise InputError(f"runs/: no run {of_data}to resume; name its folder with --out")
    saved = read_config(folder)
    if _has_begun(folder):
        require_checkpoints(folder)
        _require_kept(folder, saved, given, set(given) - _FREE_ON_RESUME)
    config = replace(saved, **given)
    dataset = load_dataset(config)
    if _has_begun(folder):
        _runs.require_same_dataset(folder, dataset)
    return folder, config, dataset


def _to_fine_tune(parent: Config) -> Config:
    rate = parent.learning_rate * _TUNING_RATE
    fresh = replace(parent, data="", more_data=(), images="", limit=0, steps=0)
    return replace(fresh, learning_rate=rate, format_1=False)


def _require_kept(folder: Path, saved: Config, given: dict, names: set[str]) -> None:
    for name in sorted(names & set(given)):
        if given[name] != getattr(saved, name):
            flag = f"--{name.replace('_', '-')} {getattr(saved, name)}"
            raise InputError(f"{folder}: trained with {flag}, which cannot change")


def _free_folder(data: Path) -> Path:
    """runs/<dataset>, or else runs/<dataset>-2, and so on."""
    name = data.name if data.is_dir() else data.stem
    folder = Path("runs", name)
    count = 1
    while folder.exists():
        count += 1
        folder = Path("runs", f"{name}-{count}")
    return folder


def _tell_what_was_understood(folder: Path, config: Config, dataset: Dataset) -> None:
    """A misread dataset should show now, and not after an hour."""
    photos = [photo for split in dataset.values() for photo in split]
    for source in dict.fromkeys(photo.source for photo in photos if photo.source):
        note(source)
    for split, its_photos in dataset.items():
        count = sum(len(photo.captions) for photo in its_photos)
        note(f"{split}: {len(its_photos)} photos, {count} captions")

    train = dataset["train"]
    captions = [caption for photo in train for caption in photo.captions]
    if _has_begun(folder):
        vocabulary = load_run(folder, "cpu").vocabulary
    else:
        parent = load_run(config.init, "cpu") if config.init else None
        vocabulary = _vocabulary(config, captions, parent)
    cut = sum(len(vocabulary.encode(caption)) > config.length for caption in captions)
    if cut:
        note(
            f"{cut} of {len(captions)} captions are longer than {config.length} tokens, and are cut"
        )
    note("captions as the model will see them:")
    spread = train[:: max(1, len(train) // _EXAMPLES)]
    for photo in spread[:_EXAMPLES]:
        ids = vocabulary.encode(photo.captions[0])[: config.length]
        note(f"  {photo.name}: {' '.join(vocabulary.tokens[i] for i in ids)}")


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.usage = "%(prog)s [--task {both,i2t,t2i}] [--data PATH ...] [--out RUN] [more options]"
    add_settings(parser)
    parser.add_argument("--out", type=Path, metavar="RUN", help="(default: runs/<dataset>)")
    parser.add_argument("--resume", action="store_true", help="go on with --out, or the newest run")
    speed = parser.add_argument_group("speed")
    speed.add_argument("--compile", action="store_true", help="use torch.compile (default: off)")
    args = parser.parse_args()

    device = _own_device(args.device)
    folder, config, dataset = plan(args)
    sizes = ", ".join(f"{len(photos)} {split}" for split, photos in dataset.items())
    note(f"{folder}: {sizes} photos, on {device}")
    if RANK == 0:
        _tell_what_was_understood(folder, config, dataset)
    if WORLD_SIZE > 1:
        dist.init_process_group(_backend(device), timeout=_PATIENCE)
    _wait_for_all()  # every process must have chosen the folder before the first one makes it

    with _runs.locked(folder) if RANK == 0 else nullcontext():
        if RANK == 0 and not args.resume:  # another training may have come and gone meanwhile
            require_empty(folder, "name another --out")
        run = _train(folder, config, dataset, device, args.compile)
    if WORLD_SIZE > 1:
        dist.destroy_process_group()
    if RANK == 0 and dataset["val"]:
        report(run, dataset["val"], "held-out")
    elif RANK == 0:
        report(run, dataset["train"], "training")


if __name__ == "__main__":
    main()
