"""Each piece of work beside its rival, in one run.

python -m benchmarks.speed --data flickr8k/ --captions results.json --references annotations.json
"""

import os
import resource
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from config import CELLS, PAD, PRESETS, Config

import torch
import torch.nn.functional as F
from PIL import Image
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
from sklearn.cluster import KMeans
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import to_tensor

import sample
import train
from benchmarks.common import header, peak_gigabytes, row, seconds, tuned
from data import load_dataset
from extras.siglip import VisionTransformer
from features import extract, kmeans, nearest
from metrics import score_captions
from model import Transformer
from run_folder import Run, load_run
from support.cache import cached
from support.console import Parser, command
from support.devices import mixed_precision
from support.readers.layouts import read_captions
from support.readers.records import Photo

_QUICK_STEPS = 4  # the paper's real-time setting
_REPEATS = 21  # of work that takes a moment, for a steady median ...
_FEW_REPEATS = 7  # ... and of work that takes a second
_FOLDER = 400  # photos, so that start-up is a small part
_PLAIN_BATCH = 8  # photos; more leave a CPU's cache
_MATRIX_SIDE = 2048  # large enough to multiply at the machine's full rate
_CLUSTERED = 100_000  # cells: about what a run of 2,048 visual tokens clusters
_CLUSTERS = 256  # with which the rival takes a minute
_ITERATIONS = 20  # of k-means, as the authors'


def _report(
    work: str, ours: float, rival: str, theirs: float, who: int = resource.RUSAGE_SELF
) -> None:
    memory = f"{peak_gigabytes(who):.1f} GB"
    row(work, f"{ours:.3g} s", rival, f"{theirs:.3g} s", f"{theirs / ours:.2f}×", memory)


@torch.inference_mode()
def _autoregressive(model: Transformer, features: Tensor, tokens: int) -> None:
    """The same blocks, a word a pass, with a key-value cache. Only its time means anything."""
    x = model.embed_features(features)
    cache: list[Tensor | None] = [None] * len(model.blocks)
    for _ in range(tokens):
        x = model.norm_in(x)
        block: Any
        for layer, block in enumerate(model.blocks):
            qkv = block.qkv(block.norm1(x)).unflatten(2, (3, block.heads, -1))
            qkv = qkv.permute(2, 0, 3, 1, 4)  # (3, B, heads, T, D / heads)
            past = cache[layer]
            cache[layer] = key_value = qkv[1:] if past is None else torch.cat([past, qkv[1:]], 3)
            attended = F.scaled_dot_product_attention(qkv[0], *key_value)
            x = x + block.mix(attended.transpose(1, 2).flatten(2))
            x = x + block.down(F.gelu(block.up(block.norm2(x))))
        logits = F.linear(model.norm_out(x[:, -1:]), model.words, model.word_bias)
        x = model.words[logits.argmax(2)]


def _decoding(run: Run, file: Path) -> None:
    features = cached([file], "features")
    quick = tuned(run, caption_steps=_QUICK_STEPS)
    authors = tuned(run, caption_steps=PRESETS["paper"].caption_steps)
    work = f"five captions, at {_QUICK_STEPS} passes"
    ours = seconds(lambda: sample.write_captions(quick, features), _REPEATS)
    theirs = seconds(lambda: sample.write_captions(authors, features), _FEW_REPEATS)
    _report(work, ours, "the authors' 100 passes", theirs)

    written = sample.write_captions(quick, features)[0, :, 0, -1]  # (N, L)
    tokens = int((written != PAD).sum()) + len(written)  # each caption also has an end
    theirs = seconds(lambda: _autoregressive(run.transformer, features, tokens), _REPEATS)
    _report(work, ours, f"an autoregressive decoder, {tokens} tokens", theirs)


@torch.inference_mode()
def _backbone_loop(photos: list[Photo], side: int) -> None:
    """The shipped model's backbone alone, in float32. Random weights take as long as any."""
    network = VisionTransformer().eval()
    for start in range(0, len(photos), _PLAIN_BATCH):
        batch = photos[start : start + _PLAIN_BATCH]
        images = [Image.open(photo.path).convert("RGB").resize((side, side)) for photo in batch]
        network(torch.stack([to_tensor(image) for image in images]))


def _folder(run: Run, photos: list[Photo]) -> None:
    line = [sys.executable, sample.__file__, "--device", "cpu", "--image"]
    line += [str(photo.path) for photo in photos]
    rival = "a float32 loop over the backbone alone"
    theirs = seconds(lambda: _backbone_loop(photos, run.config.side))
    for flags in ([], ["--steps", str(_QUICK_STEPS)]):
        ours = seconds(partial(subprocess.run, line + flags, check=True, capture_output=True))
        work = f"`{' '.join(['sample.py', *flags])}` on {len(photos)} photos, with start-up"
        _report(work, ours, rival, theirs, resource.RUSAGE_CHILDREN)


def _training_step(run: Run, photos: list[Photo], files: list[Path]) -> None:
    config = run.config
    examples = train.tokenize(run, photos[: config.batch_size], files[: config.batch_size])
    indices = list(range(len(examples.files)))
    model = deepcopy(run.transformer).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        torch.manual_seed(0)
        text = examples.text(indices, config.length)
        losses = train.task_losses(model, "i2t", examples.image("i2t", indices), text, config)
        (losses["caption"] + losses["unlikelihood"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    with FlopCounterMode(display=False) as counter:
        step()
    with mixed_precision(run.device):  # a product comes out in the type that training uses
        square = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE) @ torch.eye(_MATRIX_SIDE)
    rate = 2 * _MATRIX_SIDE**3 / seconds(lambda: square @ square, _FEW_REPEATS)
    rival = f"its multiplications at the machine's {rate / 1e9:.0f} GFLOPS in {square.dtype}"
    _report("a training step", seconds(step, _REPEATS), rival, counter.get_total_flops() / rate)


def _cider(captions: Path, references: Path) -> None:
    results = {photo.id: photo.captions for photo in read_captions(captions)}
    human = {photo.id: photo.captions for photo in read_captions(references)}

    def tokenized(sets: dict[str, list[str]]) -> dict:
        records = {id: [{"caption": text} for text in sets[id]] for id in results}
        return PTBTokenizer().tokenize(records)

    ours = seconds(lambda: score_captions(list(results.values()), [human[id] for id in results]))
    theirs = seconds(lambda: Cider().compute_score(tokenized(human), tokenized(results)))
    work = f"CIDEr-D of {len(results):,} captions"
    _report(work, ours, "pycocoevalcap, with its tokenizer", theirs)


def _clustering(files: list[Path]) -> None:
    points = torch.cat([cached([file], "features")[0, -CELLS:] for file in files])[:_CLUSTERED]
    found = []
    peer = KMeans(_CLUSTERS, n_init=1, max_iter=_ITERATIONS, random_state=0)
    ours = seconds(lambda: found.append(kmeans(points, _CLUSTERS, _ITERATIONS)))
    theirs = seconds(lambda: peer.fit(points.numpy()))
    _, distances = nearest(points, found[0])
    inertia = distances.sum() / peer.inertia_
    work = f"k-means, {len(points):,} features, {_CLUSTERS} clusters"
    _report(work, ours, f"scikit-learn (our inertia is {inertia:.3f} of its)", theirs)


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = partial(parser.add_argument, required=True)
    add("--data", help="a dataset's folder")
    add("--captions", type=Path, help="a system's captions, in COCO's results format")
    add("--references", type=Path, help="their references, as COCO annotations")
    args = parser.parse_args()
    run = load_run(device="cpu")
    dataset = load_dataset(Config(data=args.data, limit=_CLUSTERED // CELLS + 1))
    photos, files = extract(dataset["train"], run.config, run.device)
    print(f"{torch.get_num_threads()} threads on {os.cpu_count()} cores")
    header("work", "takes", "beside", "takes", "our speed", "peak memory so far")
    _decoding(run, files[0])
    _folder(run, photos[:_FOLDER])
    _training_step(run, photos, files)
    _cider(args.captions, args.references)
    _clustering(files)


if __name__ == "__main__":
    main()
