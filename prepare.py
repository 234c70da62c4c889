"""Everything before the first training step: which folder and settings, then features, vocabulary and codebook."""

import argparse
import glob
import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from config import CELLS, Config, chosen_settings
from console import RANK, InputError, note
from data import Photo, load_dataset
from features import Codebook, cached, extract
from model import Transformer, reduce
from pairs import WordPairs, count_pairs
from run_folder import Run, load_run, newest_run, read_config, require_empty, save_run, write_config
from text import Vocabulary

INHERITED = ("backbone", "weights", "photo_size", "clusters", "pixel_weight", "bert", "length", "layers", "width",
             "heads", "picture_size", "gan_width")  # fmt: skip


def plan(args: argparse.Namespace) -> tuple[Path, Config, dict[str, list[Photo]]]:
    """The run's folder, settings and photos. Whatever can be refused is refused here, before any long work."""
    base, given = chosen_settings(args)
    data = Path(given.get("data", "scenes"))
    name = data.name if data.is_dir() else data.stem
    if args.resume:
        folder = args.out or newest_run(glob.escape(name) + "*" if args.data else "*") or Path("runs", name)
        base = read_config(folder)
        fixed = set(given) - {"steps", "transformer_steps", "gan_steps", "learning_rate", "data", "images"}
    else:
        names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
        folder = args.out or next(Path("runs", name) for name in names if not Path("runs", name).exists())
        require_empty(folder, "go on with --resume, or name another --out")
        base, fixed = (read_config(Path(args.init)), set(given) & set(INHERITED)) if args.init else (base, set())
        if args.init:
            base = replace(base, data="", images="", limit=0, steps=0, learning_rate=base.learning_rate / 4)
    for setting in sorted(fixed):
        if given[setting] != getattr(base, setting):
            flag = f"--{setting.replace('_', '-')} {getattr(base, setting)}"
            raise InputError(f"{args.init or folder}: trained with {flag}, which cannot change")
    config = replace(base, **given)
    dataset = load_dataset(config)
    if config.data and not args.resume and len(dataset["train"]) < 6000 and args.preset != "paper":
        share = max(len(dataset["train"]) / 6000, 1 / 30)  # the schedules suit 6,000 photos or more
        shorter = {key: math.ceil(share * getattr(base, key)) for key in ("transformer_steps", "gan_steps")}
        config = replace(config, **(shorter | given))
    return folder, config, dataset


@dataclass
class Examples:
    """A split, ready for batches."""

    files: list[Path]  # each photo's cached features and pixels
    captions: list[list[list[int]]]  # each photo's captions, as token ids
    cells: Tensor  # (photos, 64) visual tokens


def start_run(folder: Path, config: Config, photos: list[Photo], files: list[Path], device: torch.device) -> None:
    """Save an untrained run: vocabulary, word pairs, codebook and Transformer. With --init, grow that run's."""
    torch.manual_seed(config.seed)
    parent = load_run(config.init, "cpu") if config.init else None
    captions = [caption for photo in photos for caption in photo.captions]
    vocabulary = (parent.vocabulary if parent else Vocabulary({})).extended(captions, config.words, config.bert)
    encoded = [vocabulary.encode(caption) for caption in captions]
    if cut := sum(len(ids) > config.length for ids in encoded):
        note(f"{cut} of {len(captions)} captions are longer than {config.length} tokens, and are cut")
    counts = count_pairs(encoded)
    words = reduce(vocabulary.embeddings(config.bert), config.width)
    codebook, generator = (parent.codebook, parent.generator) if parent else (Codebook.fit(files, config, device), None)
    model = Transformer(config, words, reduce(codebook.centroids, config.width), cached(files[:1], "features").shape[2])
    frequency = 1 + counts[:, 1].bincount(counts[:, 2].float(), minlength=len(words))
    model.word_bias.data = (frequency / frequency.mean()).log()  # start by guessing the common words
    if parent:
        # New words start where the old words' path from BERT to their trained embeddings would put them.
        state, old = parent.transformer.state_dict(), len(parent.vocabulary.tokens)
        path = torch.linalg.pinv(words[:old], rtol=0.05) @ state["words"]
        state["words"] = torch.cat([state["words"], words[old:] @ path])
        state["word_bias"] = torch.cat([state["word_bias"], model.word_bias.data[old:]])
        model.load_state_dict(state)
        counts = torch.cat([parent.pairs.counts, counts])
    save_run(Run(folder, config, device, vocabulary, WordPairs(counts), codebook, model, generator), folder)


def prepare(
    folder: Path, config: Config, dataset: dict[str, list[Photo]], device: torch.device
) -> tuple[Run, Examples, Examples]:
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
