"""Runs -> the paper's table: captions' diversity and accuracy, and paintings from one and five.

python evaluate.py --run runs/base runs/idea --plain       did it help? Each may hold many seeds
python evaluate.py --run runs/idea --steps 1 2 4 8         one run, and a column for each decoding
python evaluate.py --run runs/base runs/idea --out shown   also the captions, a sheet and curves
"""

import itertools
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import metrics
import sample
from config import CAPTIONS
from data import Examples, Photo
from extras.comparison import Result
from extras.confidence import confidence_of
from extras.scenes import Scene
from features import ResNet
from gan import mosaic
from run_folder import Run, Seen
from support import figures, files, networks, words
from support.photos import open_photo, open_photos, to_pixels


def evaluate(
    columns: dict[str, list[Run]], photos: list[Photo], network: str | None = None, seed: int = 0
) -> dict[str, list[Result]]:
    """A column is a method's seeds. Each of those runs captions and paints the same photos."""
    results = {name: [Result(photos) for _ in runs] for name, runs in columns.items()}
    pairs = [pair for name in columns for pair in zip(columns[name], results[name], strict=True)]
    grids: dict[tuple, Tensor] = {}  # by backbone
    for run, result in (pair for pair in pairs if pair[0].config.task != "t2i"):
        backbone = (run.config.backbone, run.config.weights, run.config.side)
        if backbone not in grids:
            paths = tqdm([photo.path for photo in photos], "features", delay=3, leave=False)
            grids[backbone] = torch.cat([run.read(open_photo(path)).cpu() for path in paths])
        score_captions(run, grids[backbone], seed, result)
    painters = [(run, result) for run, result in pairs if run.config.task != "i2t"]
    if painters and len(photos) > 1:
        score_paintings(painters, photos, network, seed)
    return results


def unseen(photos: list[Photo], seen: Seen, limit: int = 0) -> list[Photo]:
    """Up to `limit` of the photos that can be read, and that no run has trained on."""
    by_path = {photo.path: photo for photo in photos}
    opened = ((by_path[path], image) for path, image in open_photos(by_path))
    new = (photo for photo, image in opened if not seen.has(photo, image))
    return list(itertools.islice(new, limit or None))


def score_captions(run: Run, grids: Tensor, seed: int, result: Result) -> None:
    seconds = 0.0
    for features in tqdm(grids.split(sample.BATCH), "captions", delay=3, leave=False):
        began = time.perf_counter()
        captions = sample.caption_all(run, features, seed=seed)
        seconds += time.perf_counter() - began
        result.captions += captions
        result.confidence += confidence_of(run, features, captions)
    result.overall["seconds"] = seconds / len(grids)

    scores = metrics.score_captions(result.captions, [photo.captions for photo in result.photos])
    if run.config.data:
        scores["flawed"] = [100 * fmean(map(is_degenerate, five)) for five in result.captions]
    else:
        scenes = [Scene(int(photo.name)) for photo in result.photos]
        pairs = list(zip(scenes, result.captions, strict=True))
        scores["true_captions"] = [100 * fmean(map(scene.is_true, five)) for scene, five in pairs]
        scores["objects_named"] = [scene.objects_named(five) for scene, five in pairs]
    result.per_photo |= scores


def is_degenerate(caption: str) -> bool:
    """A doubled word, a loop ("a room with a room"), or an ending such as "on a"."""
    dangling = {"a", "an", "the", "of", "in", "on", "at", "to", "with", "and", "is", "are"}
    dangling |= {"his", "her", "their", "its", "for", "from", "while", "into"}
    written = words.split(caption)
    neighbours = list(itertools.pairwise(written))
    doubled = any(first == second for first, second in neighbours)
    pairs = [pair for pair in neighbours if pair[1] not in dangling]
    return not written or doubled or len(set(pairs)) < len(pairs) or written[-1] in dangling


def paint_photos(run: Run, photos: list[Photo], count: int, seed: int = 0) -> list[Image.Image]:
    """A painting from each photo's first `count` captions."""
    paintings: list[Image.Image] = []
    for first in tqdm(range(0, len(photos), sample.BATCH), "paintings", delay=3, leave=False):
        batch = photos[first : first + sample.BATCH]
        noise = sample.Noise(seed, [photo.digest for photo in batch], run.device)
        paintings += sample.paint_all(run, [photo.captions[:count] for photo in batch], noise)
    return paintings


def score_paintings(
    painters: list[tuple[Run, Result]], photos: list[Photo], network: str | None, seed: int
) -> None:
    """The paper's comparison: from one caption, and from five if the photos have several."""
    first, _ = painters[0]
    default = "random" if first.config.weights == "random" else "resnet50"
    extractor = FeatureExtractor(network or default, first.device)
    size = max(run.config.picture_size for run, _ in painters)  # or blur would be rewarded
    real = extractor.features((open_photo(photo.path) for photo in photos), size)
    counts = (1, CAPTIONS) if any(len(photo.captions) > 1 for photo in photos) else (1,)
    for (run, result), count in itertools.product(painters, counts):
        began = time.perf_counter()
        paintings = result.paintings[count] = paint_photos(run, photos, count, seed)
        result.overall["paint_seconds"] = (time.perf_counter() - began) / len(photos)
        painted = extractor.features(paintings, size)
        result.features[f"fid_{count}"] = (real, painted)
        result.overall[f"fid_{count}"] = metrics.frechet_distance(real, painted)
        result.overall["network"] = extractor.name
        if run.config.data:
            result.per_photo[f"nearer_{count}"] = pairwise_retrieval(painted, real).tolist()
        else:
            scenes = [Scene(int(photo.name)) for photo in photos]
            pairs = zip(scenes, paintings, strict=True)
            result.per_photo[f"objects_{count}"] = [100 * s.objects_shown(p) for s, p in pairs]


def pairwise_retrieval(painted: Tensor, real: Tensor) -> Tensor:
    """For each painting, the percentage of the other photos that are less like it than its own.

    Chance is 50. A Frechet distance compares two sets, and cannot tell whose painting is whose.
    """
    similarity = F.normalize(painted) @ F.normalize(real).T  # (paintings, photos)
    beaten = similarity < similarity.diag()[:, None]
    return 100 * beaten.sum(1).double() / (len(real) - 1)


class FeatureExtractor:
    """Pictures -> the features in which they are compared. Only Inception's distance is FID.

    `network` is "inception" or a file of its weights, or a stand-in: "resnet50" or "random".
    """

    network: torch.nn.Module

    def __init__(self, network: str, device: torch.device) -> None:
        names = {"resnet50": "FD-ResNet50", "random": "FD-ResNet50 with random weights"}
        self.name = names.get(network, "FID-Inception")
        if network in names:
            self.network = ResNet("resnet50", network.replace("resnet50", "imagenet")).to(device)
        else:
            self.network = networks.fid_inception(network).to(device)
        self.device = device

    @torch.inference_mode()
    def features(self, pictures: Iterable[Image.Image], size: int) -> Tensor:
        """(N, 2048). The ResNet sees all at `size`, or the distance would measure their blur."""
        inputs = (self._input(picture, size) for picture in tqdm(pictures, self.name, delay=3))
        features = [torch.empty(0, 2048)]
        while batch := list(itertools.islice(inputs, 16)):
            output = self.network(torch.cat(batch).to(self.device))
            features.append((output[-1].mean((2, 3)) if isinstance(output, list) else output).cpu())
        return torch.cat(features)

    def _input(self, picture: Image.Image, size: int) -> Tensor:
        if isinstance(self.network, ResNet):  # 128 takes a third of the work of the usual 224
            x = to_pixels(picture, size)[None] / 255
            return F.interpolate(x, 128, mode="bilinear", antialias=True)
        x = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255
        return 2 * F.interpolate(x, 299, mode="bilinear") - 1  # as pytorch-fid: no antialiasing


def sheet(results: dict[str, Result], photos: list[Photo]) -> Image.Image:
    """The first dozen photos, with each run's captions and then each run's paintings."""
    columns: dict[str, list] = {"photo": [open_photo(photo.path) for photo in photos[:12]]}
    columns |= {f"{name} writes": each.captions for name, each in results.items() if each.captions}
    for name, result in results.items():
        columns |= {f"{name} paints from {n}": each for n, each in result.paintings.items()}
    return figures.sheet(list(zip(*columns.values(), strict=False)), list(columns))


def draw_progress(run: Run, val: Examples) -> None:
    """Redraw a training's figure.png: the same three validation photos, and the losses so far."""
    result = Result(val.photos[:3])
    if run.config.task != "t2i":
        result.captions = sample.caption_all(run, torch.cat(val.cached["features"][:3]))
    if run.config.task != "i2t":
        patches = run.codebook.patches.to(run.device)
        before_gan = lambda cells, noise: mosaic(patches, cells, noise.shape[-1])  # noqa: E731
        painter = replace(run, generator=run.generator or before_gan)  # type: ignore[arg-type]
        result.paintings[CAPTIONS] = paint_photos(painter, result.photos, CAPTIONS)
    panels = [sheet({"it": result}, result.photos), figures.curves({"training": [run.folder]})]
    path = Path(run.folder, "figure.png")
    files.write(path, figures.encode(figures.column(panels), path))


@files.command()
def main() -> None:
    from support import evaluate_cli  # which imports this file

    evaluate_cli.run_command(__doc__)


if __name__ == "__main__":
    main()
