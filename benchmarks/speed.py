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

import torch
from PIL import Image
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
from sklearn.cluster import KMeans
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import to_tensor

import sample
import train
from benchmarks.common import ROOT, header, peak_gigabytes, row, seconds, tuned
from borrowed.siglip import VisionTransformer
from config import CAPTIONS, CELLS, MASK, PAD, PRESETS, Config
from console import Parser
from data import Photo, load_dataset, read_captions
from features import cached, extract, kmeans, nearest
from files import open_photo, to_pixels
from metrics import score_captions
from older.transformer import Transformer
from run_folder import Run, load_run

_QUICK_STEPS = 4  # the paper's real-time setting
_PLAIN_BATCH = 8
_FOLDER = 400  # photos
_CLUSTERED = 100_000  # cells


def compare(
    work: str, ours: float, rival: str, theirs: float, who: int = resource.RUSAGE_SELF
) -> None:
    row(
        work,
        f"{ours:.3g} s",
        rival,
        f"{theirs:.3g} s",
        f"{theirs / ours:.2f}×",
        f"{peak_gigabytes(who):.1f} GB",
    )


@torch.inference_mode()
def autoregressive(model: Transformer, photo: torch.Tensor, lengths: list[int]) -> None:
    """One word a pass, with a key-value cache. Random weights take as long as any."""
    x = photo
    cache = [None] * len(model.blocks)
    for place in (place for length in lengths for place in range(length)):
        x = model.norm_in(x)
        for layer, block in enumerate(model.blocks):
            x, cache[layer] = block(x, torch.zeros(()), cache[layer])
        word = torch.addmm(model.word_bias, model.norm_out(x[:, -1]), model.words.T).argmax(1)
        x = (model.words[word] + model.position[place])[:, None]


def decoding(run: Run, photo: Photo) -> None:
    pixels = to_pixels(open_photo(photo.path), run.config.side)[None]
    features = run.backbone.grid(pixels).float()
    masks = torch.full((1, CAPTIONS, run.config.length), MASK)

    def write(steps: int) -> torch.Tensor:
        return sample.write(tuned(run, caption_steps=steps), features, masks[:, :0], masks, seed=0)

    work = f"five captions, at {_QUICK_STEPS} passes"
    ours = seconds(lambda: write(_QUICK_STEPS), 21)
    theirs = seconds(lambda: write(PRESETS["paper"].caption_steps), 7)
    compare(work, ours, "the authors' 100 passes", theirs)

    words = run.transformer.words.detach()
    rival = Transformer(run.config, words, run.transformer.codes, features.shape[2]).eval()
    tokens = torch.randn(1, 1 + run.config.seen_cells, run.config.width)
    lengths = (1 + (write(_QUICK_STEPS)[0, :, -1] != PAD).sum(1)).tolist()  # each has an end
    theirs = seconds(lambda: autoregressive(rival, tokens, lengths), 21)
    compare(work, ours, f"an autoregressive decoder, {sum(lengths)} tokens", theirs)

    ours = seconds(lambda: sample.paint(run, photo.captions[:CAPTIONS]), 21)
    theirs = seconds(lambda: run.backbone.grid(pixels), 21)
    compare("one painting", ours, "one backbone pass", theirs)


def folder(photos: list[Photo]) -> None:
    @torch.inference_mode()
    def plain_loop() -> None:
        """The shipped model's backbone alone, in float32. Random weights take as long as any."""
        network = VisionTransformer().eval()
        for start in range(0, len(photos), _PLAIN_BATCH):
            batch = photos[start : start + _PLAIN_BATCH]
            images = [Image.open(photo.path).convert("RGB").resize((224, 224)) for photo in batch]
            network(torch.stack([to_tensor(image) for image in images]))

    command = [sys.executable, str(ROOT / "sample.py"), "--device", "cpu", "--image"]
    command += [str(photo.path) for photo in photos]
    rival = "a float32 loop over the backbone alone"
    theirs = seconds(plain_loop)
    for flags in ([], ["--steps", str(_QUICK_STEPS)]):
        ours = seconds(partial(subprocess.run, command + flags, check=True, capture_output=True))
        work = f"`{' '.join(['sample.py', *flags])}` on {len(photos)} photos, with start-up"
        compare(work, ours, rival, theirs, resource.RUSAGE_CHILDREN)


def training_step(run: Run, photos: list[Photo], files: list[Path]) -> None:
    captions = [[run.vocabulary.encode(text) for text in photo.captions] for photo in photos]
    examples = train.Examples(files, captions, torch.empty(0))
    model = deepcopy(run.transformer).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        torch.manual_seed(0)
        losses = train.task_losses(model, run, examples, list(range(run.config.batch_size)), "i2t")
        (losses["caption"] + losses["unlikelihood"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with FlopCounterMode(display=False) as counter:
        step()
    side = 2048
    with train.mixed_precision(run.device):
        square = torch.randn(side, side) @ torch.eye(side)  # in the type that training uses
    rate = 2 * side**3 / seconds(lambda: square @ square, 7)
    rival = f"its multiplications at the machine's {rate / 1e9:.0f} GFLOPS in {square.dtype}"
    compare("a training step", seconds(step, 21), rival, counter.get_total_flops() / rate)


def clustering(files: list[Path], clusters: int = 256) -> None:
    points = torch.cat([cached([file], "features")[0, -CELLS:] for file in files])[:_CLUSTERED]
    found = []
    peer = KMeans(clusters, n_init=1, max_iter=20, random_state=0)
    ours = seconds(lambda: found.append(kmeans(points, clusters)))
    theirs = seconds(lambda: peer.fit(points.numpy()))
    inertia = nearest(points, found[0])[1].sum() / peer.inertia_
    work = f"k-means, {len(points):,} features, {clusters} clusters"
    compare(work, ours, f"scikit-learn (our inertia is {inertia:.3f} of its)", theirs)


def cider(captions: Path, references: Path) -> None:
    ours = {photo.id: photo.captions for photo in read_captions(captions)}
    theirs = {photo.id: photo.captions for photo in read_captions(references) if photo.id in ours}

    def peer() -> None:
        sets = (
            {id: [{"caption": text} for text in each[id]] for id in ours} for each in (theirs, ours)
        )
        Cider().compute_score(*map(PTBTokenizer().tokenize, sets))

    taken = seconds(lambda: score_captions(list(ours.values()), [theirs[id] for id in ours]))
    compare(
        f"CIDEr-D of {len(ours):,} captions",
        taken,
        "pycocoevalcap, with its tokenizer",
        seconds(peer),
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", required=True, help="a dataset's folder")
    parser.add_argument(
        "--captions", type=Path, required=True, help="a system's captions, in COCO's results format"
    )
    parser.add_argument(
        "--references", type=Path, required=True, help="their references, as COCO annotations"
    )
    args = parser.parse_args()
    run = load_run(device="cpu")
    dataset = load_dataset(Config(data=args.data, limit=_CLUSTERED // CELLS + 1))
    photos, files = extract(dataset["train"], run.config, run.device)
    print(f"{torch.get_num_threads()} threads on {os.cpu_count()} cores")
    header("work", "takes", "beside", "takes", "our speed", "peak memory so far")
    decoding(run, photos[0])
    folder(photos[:_FOLDER])
    training_step(run, photos, files)
    cider(args.captions, args.references)
    clustering(files)


if __name__ == "__main__":
    main()
