"""Train a run: grid features -> k-means -> the Transformer in both directions -> the GAN.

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
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gan
from config import CELLS, INHERITED, Config, add_settings, chosen_settings
from console import RANK, WORLD_SIZE, InputError, Parser, choose_device, command, note
from data import Dataset, Photo, batch_indices, caption_batch, load_dataset
from evaluate import report
from features import Backbone, Codebook, cached, extract
from model import Transformer, caption_losses, paint_loss, reduce
from phrases import Phrases, count_triples
from run_folder import Run, Stage, load_run, newest_run, read_config, require_empty, save_run, write_config
from text import Vocabulary


@dataclass
class Examples:  # a split, ready for batches
    files: list[Path]  # each photo's cached features and pixels
    captions: list[list[list[int]]]  # each photo's captions, as token ids
    cells: Tensor  # (photos, 64) visual tokens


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
    stage = Stage(run, "transformer", config.transformer_steps, transformer=model, optimizer=optimizer)
    network = parallel(model, compile, find_unused_parameters=True)  # each direction leaves some weights idle
    tasks = ["i2t"] * (config.paint_every - 1) + ["t2i"] if config.task == "both" else [config.task]
    warmup = max(1, stage.steps // 20)  # the learning rate rises for 5% of the steps, then falls along a cosine

    for step in stage:
        model.train()
        cosine = (1 + math.cos(math.pi * (step - warmup) / max(1, stage.steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = config.learning_rate * ((step + 1) / warmup if step < warmup else cosine)
        task = tasks[step % len(tasks)]
        for batch in range(step * config.accumulate, (step + 1) * config.accumulate):
            indices = batch_indices(len(train.files), config.batch_size, batch, config.seed)
            (stage.total(task_losses(network, run, train, indices, task)) / config.accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if val.files and (step + 1) % max(10, stage.steps // 10) == 0:
            model.eval()
            torch.manual_seed(0)  # the same masks every time, so that the curve shows the model alone
            for task, batch in itertools.product(sorted(set(tasks)), range(4)):
                with torch.no_grad():
                    losses = task_losses(model, run, val, batch_indices(len(val.files), 32, batch, 0), task)
                stage.total({f"val_{name}": loss for name, loss in losses.items() if name != "unlikelihood"})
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
    rates = {"g_adam": (generator, config.generator_rate), "d_adam": (discriminator, config.discriminator_rate)}
    adams = {key: torch.optim.Adam(net.parameters(), lr, (0.0, 0.99), fused=True) for key, (net, lr) in rates.items()}
    stage = Stage(run, "generator", config.gan_steps, generator=average, g=generator, d=discriminator, **adams)
    g_network, d_network = parallel(generator, compile), parallel(discriminator, compile)

    for step in stage:
        indices = batch_indices(len(train.files), config.gan_batch_size, step, config.seed)
        photos, cells = cached([train.files[i] for i in indices], "pixels").to(device), train.cells[indices].to(device)
        adversarial = step >= config.gan_warmup * stage.steps

        discriminator.requires_grad_(False)
        with mixed_precision(device):
            painted = g_network(cells, torch.randn_like(photos[:, :1]))
            real, fake = [photos, *resnet(photos)], [painted, *resnet(painted)]
            losses = gan.generator_losses(discriminator if adversarial else None, real, fake, cells)
        descend(adams["g_adam"], stage.total(losses))

        if adversarial:
            discriminator.requires_grad_(True)
            with mixed_precision(device):
                losses = gan.discriminator_losses(d_network, real, fake, cells)
            descend(adams["d_adam"], stage.total(losses))

        for old, new in zip(average.state_dict().values(), generator.state_dict().values(), strict=True):
            old.lerp_(new, max(0.002, 20 / (step + 20)))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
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


def start_run(folder: Path, config: Config, photos: list[Photo], files: list[Path], device: torch.device) -> None:
    """Save an untrained run: vocabulary, phrases, codebook and Transformer. With --init, grow that run's."""
    torch.manual_seed(config.seed)
    parent = load_run(config.init, "cpu") if config.init else None
    captions = [caption for photo in photos for caption in photo.captions]
    vocabulary = (parent.vocabulary if parent else Vocabulary({})).extended(captions, config.words, config.bert)
    encoded = [vocabulary.encode(caption) for caption in captions]
    if cut := sum(len(ids) > config.length for ids in encoded):
        note(f"{cut} of {len(captions)} captions are longer than {config.length} tokens, and are cut")
    words = reduce(vocabulary.embeddings(config.bert), config.width)
    phrases = Phrases(torch.cat([count_triples(encoded), *([parent.phrases.triples] if parent else [])]), len(words))
    codebook, generator = (parent.codebook, parent.generator) if parent else (Codebook.fit(files, config, device), None)
    model = Transformer(config, words, reduce(codebook.centroids, config.width), cached(files[:1], "features").shape[2])
    model.word_bias.data = torch.from_numpy(phrases.frequency / phrases.frequency.mean()).float().log()  # a head start
    if parent:
        # Fit a linear map from the old words' BERT vectors to their trained ones, and start new words with it.
        state, old = parent.transformer.state_dict(), len(parent.vocabulary.tokens)
        bert_to_trained = torch.linalg.pinv(words[:old], rtol=0.05) @ state["words"]
        state["words"] = torch.cat([state["words"], words[old:] @ bert_to_trained])
        state["word_bias"] = torch.cat([state["word_bias"], model.word_bias.data[old:]])
        model.load_state_dict(state)
    save_run(Run(folder, config, device, vocabulary, phrases, codebook, model, generator), folder)


def prepare(folder: Path, config: Config, dataset: Dataset, device: torch.device) -> tuple[Run, Examples, Examples]:
    """The run, and its training and validation examples. What is already on disk is not done again."""
    if RANK == 0:
        write_config(folder, config)
    photos, files = extract(dataset["train"], config, device)
    if not photos:
        raise InputError(f"{config.data}: no readable photo is in the training split")
    if not (folder / "transformer.safetensors").exists():
        start_run(folder, config, photos, files, device)
    run = load_run(folder, str(device))

    def examples(photos: list[Photo], files: list[Path]) -> Examples:
        captions = [[run.vocabulary.encode(caption) for caption in photo.captions] for photo in photos]
        cells = run.codebook.tokens(files, device) if files and config.task != "i2t" else torch.empty(0, CELLS)
        return Examples(files, captions, cells)

    return run, examples(photos, files), examples(*extract(dataset["val"][:200], config, device))


def plan(args: argparse.Namespace) -> tuple[Path, Config, Dataset]:
    """The run's folder, settings and photos. Whatever can be refused is refused here, before any long work."""
    preset, given = chosen_settings(args)
    data, lengths = Path(given.get("data", "scenes")), ("transformer_steps", "gan_steps")
    name = data.name if data.is_dir() else data.stem
    if args.resume:
        if not (folder := args.out or newest_run(given.get("data"))):
            raise InputError(f"runs/: no run {f'of {data} ' * bool(args.data)}to resume; name its folder with --out")
        free = {"data", "images", "steps", *lengths, "learning_rate", "generator_rate", "discriminator_rate"}
        base, fixed = read_config(folder), set(given) - free if (folder / "transformer.safetensors").exists() else set()
    else:
        names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
        folder = args.out or next(Path("runs", name) for name in names if not Path("runs", name).exists())
        require_empty(folder, "go on with --resume, or name another --out")
        base, fixed = (read_config(Path(args.init)), set(given) & set(INHERITED)) if args.init else (preset, set())
        if args.init:
            base = replace(base, data="", images="", limit=0, steps=0, learning_rate=base.learning_rate / 4)
    for setting in sorted(fixed):
        if given[setting] != getattr(base, setting):
            flag = f"--{setting.replace('_', '-')} {getattr(base, setting)}"
            raise InputError(f"{args.init or folder}: trained with {flag}, which cannot change")
    config = replace(base, **given)
    dataset = load_dataset(config)
    if config.data and not args.resume and args.preset != "paper":
        share = min(max(len(dataset["train"]) / 6000, 1 / 30), 1)  # the schedules suit 6,000 photos or more
        config = replace(config, **({key: math.ceil(share * getattr(preset, key)) for key in lengths} | given))
    return folder, config, dataset


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/<dataset>)")
    parser.add_argument("--resume", action="store_true", help="go on with --out or the newest run (default: start one)")
    parser.add_argument("--compile", action="store_true", help="use torch.compile (default: off)")
    add_settings(parser)
    args = parser.parse_args()
    if WORLD_SIZE > 1 and args.device in (None, "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = choose_device(args.device)
    folder, config, dataset = plan(args)
    note(f"{folder}: {', '.join(f'{len(photos)} {split}' for split, photos in dataset.items())} photos, on {device}")
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))
    barrier = dist.barrier if WORLD_SIZE > 1 else lambda: None
    barrier()  # every process must have chosen the folder before the first one makes it
    prepared = prepare(folder, config, dataset, device) if RANK == 0 else None
    barrier()  # the others find the preparation done
    run, train, val = prepared or prepare(folder, config, dataset, device)
    train_transformer(run, train, val, args.compile)
    if config.task != "i2t":
        train_gan(run, train, args.compile)
    if WORLD_SIZE > 1:
        dist.destroy_process_group()
    if RANK == 0:
        report(run, *((dataset["val"], "held-out") if val.files else (dataset["train"], "training")))


if __name__ == "__main__":
    main()
