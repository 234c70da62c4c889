"""Scores for anyone's captions and pictures: Div-n, CIDEr-D and the Frechet distance. It knows nothing of the model."""

import argparse
import json
import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, median_low

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from tqdm import tqdm

from console import InputError, Parser, choose_device, command, failing_as, note
from data import read_captions
from features import Backbone, read_weights
from files import find_photos, open_photo, open_photos, to_pixels

# Published CIDEr-D figures split text by the Penn Treebank's rules, as Stanford's tokenizer applies them.
ABBREVIATIONS = "mr|mrs|ms|dr|prof|st|mt|ft|jr|sr|ave|blvd|rd|inc|co|corp|ltd|bros|dept|etc|vs|capt|lt|sgt|gen"
ABBREVIATIONS += "|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|wed|thu|thurs|fri"
CLITIC, ALNUM = r"(?:n't|'(?:s|re|ve|ll|d|m))\b", r"[^\W_]"
PTB_TOKEN = re.compile(
    rf"""  [a-z]+?(?=n't\b) | {CLITIC}                            # do n't, man 's
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b) | (?:lem|gim)(?=me\b)
    | '(?:n'|n\b|em\b|til\b|cause\b|[2-9]0s\b|\d\d(?=\s|$))       # rock 'n' roll, '90s
    | (?:[a-z](?:\.[a-z])*|{ABBREVIATIONS})\.(?![a-z]) | no\.(?=\ ?\d)   # u.s., st.
    | {ALNUM}+(?:[.,]{ALNUM}+)+(?:-{ALNUM}+)+                     # 2.5-inch
    | [-+]?\d*(?:[.:,]\d+)+ | [-+]\d+                             # 3.5, 1,000, 10:30
    | [a-z]{ALNUM}*(?:[.!?@][a-z]{ALNUM}*)+                       # example.com
    | [a-z]+[aeiouy]'[aeiou][a-z]*                                # ma'am
    | (?:[dlo]'(?=\w\w))?{ALNUM}+(?:[-_/](?:[dlo]')?{ALNUM}+|\uE000{ALNUM}+)*   # t-shirt, and/or, o'clock
    | [#@][a-z]\w* | [?!]+ | \.+ | -+ | \*+ | _+ | \#+ | \S""",
    re.VERBOSE,
)
PTB_SPELLING = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2026", '`\'""   ')  # curly quotes and dashes

INCEPTION = "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth"
NETWORK_HELP = "what judges pictures: inception (the standard FID), its weights' file, or random (default: resnet50)"
LABELS = {
    "images": "photos", "words": "words in a caption", "div1": "Div-1 (percent)", "div2": "Div-2 (percent)",
    "cider_best": "CIDEr-D, best position (percent)", "cider_avg": "CIDEr-D, average (percent)",
    "cider_oracle": "CIDEr-D, best of each photo (percent)", "true_captions": "true captions (percent)",
    "fid": "Frechet distance", "fid_1": "Frechet distance, one caption", "fid_5": "Frechet distance, five captions",
    "objects_1": "right objects, one caption (percent)", "objects_5": "right objects, five captions (percent)",
    "network": "pictures judged by",
}  # fmt: skip


def ptb_tokenize(caption: str) -> list[str]:
    """Words without punctuation. Brackets stay, as they do in pycocoevalcap."""
    caption = re.sub(r"(?<=[A-Z])&(?=[A-Z])", "\ue000", caption.replace("&amp;", "&"))  # AT&T is one word
    tokens = PTB_TOKEN.findall(caption.lower().translate(PTB_SPELLING))
    return [token.replace("\ue000", "&") for token in tokens if token.strip(".-") and token not in ",;:?!'`\""]


def ngrams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*[words[i:] for i in range(n)], strict=False))


def div_n(captions: list[list[str]], n: int) -> float:
    """Distinct n-grams in one photo's captions over their number of words, in percent."""
    distinct = {gram for words in captions for gram in ngrams(words, n)}
    return 100 * len(distinct) / max(1, sum(map(len, captions)))


def cider_d(captions: list[list[list[str]]], references: list[list[list[str]]]) -> list[list[float]]:
    """CIDEr-D (Vedantam et al. 2015) of each caption of each photo, in percent.

    Ten times the cosine between a caption's and a reference's TF-IDF vectors of n-grams, averaged over
    the references and n = 1 to 4. The "D" clips repeated n-grams and penalises a difference in length.
    """
    scores = [[0.0] * len(photo) for photo in captions]
    for n in range(1, 5):
        counted = [[ngrams(words, n) for words in photo] for photo in references]
        photos_with = Counter(gram for photo in counted for gram in set().union(*photo))
        rarest = math.log(len(references))
        idf = {gram: rarest - math.log(count) for gram, count in photos_with.items()}
        for photo, theirs in enumerate(counted):
            norms = [math.hypot(*[count * idf[gram] for gram, count in other.items()]) for other in theirs]
            for index, words in enumerate(captions[photo]):
                ours = ngrams(words, n)
                norm = math.hypot(*[count * idf.get(gram, rarest) for gram, count in ours.items()])
                for other, other_norm, other_words in zip(theirs, norms, references[photo], strict=True):
                    if dot := sum(min(ours[g], other[g]) * other[g] * idf[g] ** 2 for g in ours.keys() & other.keys()):
                        length_penalty = math.exp(-((len(words) - len(other_words)) ** 2) / (2 * 6**2))
                        scores[photo][index] += 1000 * dot / (norm * other_norm) * length_penalty / (4 * len(theirs))
    return scores


def score_captions(captions: list[list[str]], references: list[list[str]] | None = None) -> dict[str, float]:
    """The paper's table for a set of captions a photo. `words` is their mean length."""
    tokens = [[ptb_tokenize(caption) for caption in photo] for photo in captions]
    scores = {"images": len(tokens), "words": fmean(len(words) for photo in tokens for words in photo)}
    scores |= {f"div{n}": fmean(div_n(photo, n) for photo in tokens) for n in (1, 2)}
    if references is None:
        return scores
    if len(references) == 1:
        note("CIDEr-D is 0 for a single photo: it weighs n-grams by how rare they are among the photos")
    cider = cider_d(tokens, [[ptb_tokenize(caption) for caption in photo] for photo in references])
    scores["cider_best"] = max(map(fmean, zip(*cider, strict=False)))
    return scores | {"cider_avg": fmean(map(fmean, cider)), "cider_oracle": fmean(map(max, cider))}


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """|mean_a - mean_b|^2 + tr(C_a + C_b - 2 sqrt(C_a C_b)), between Gaussians fitted to (N, F) features.

    With C = R'R, the trace of the square root is the sum of the singular values of R_a R_b'. That
    needs no matrix square root, and stays real with fewer pictures than features.
    """
    a, b = a.cpu().double(), b.cpu().double()
    r_a, r_b = (torch.linalg.qr(x - x.mean(0), mode="r").R / math.sqrt(len(x) - 1) for x in (a, b))
    spread = r_a.square().sum() + r_b.square().sum() - 2 * torch.linalg.svdvals(r_a @ r_b.T).sum()
    return round(max(0.0, float((a.mean(0) - b.mean(0)).square().sum() + spread)), 8)


def fid_inception(state: dict[str, Tensor]) -> nn.Module:
    """torchvision's Inception, made to pool as the TensorFlow original does, which FID is defined by."""
    network = torchvision.models.inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    network.load_state_dict(state)
    network.fc = nn.Identity()
    inputs: list[Tensor] = []  # each block's pooling branch is fed our pool of the block's input, not torchvision's
    for name, block in network.named_children():
        if hasattr(block, "branch_pool"):
            pool = nn.MaxPool2d(3, 1, 1) if name == "Mixed_7c" else nn.AvgPool2d(3, 1, 1, count_include_pad=False)
            block.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
            block.branch_pool.register_forward_pre_hook(lambda *_, pool=pool: pool(inputs.pop()))
    return network.eval()


class Judge:
    """The network in whose features pictures are compared. Only Inception's distance is called FID."""

    def __init__(self, network: str, device: torch.device, pictures: int) -> None:
        self.device = device
        if pictures < 2048:
            note(f"warning: {pictures} pictures are fewer than the 2048 features; compare only with sets of that size")
        if network in ("resnet50", "random"):
            self.name = "FD-ResNet50" if network == "resnet50" else "FD-ResNet50 with random weights"
            self.network: nn.Module = Backbone("resnet50", network.replace("resnet50", "imagenet")).to(device)
            return
        with failing_as(f"could not download {INCEPTION}; give that file as --network FILE"):
            state = torch.hub.load_state_dict_from_url(INCEPTION, weights_only=True) if network == "inception" else None
        with failing_as(f"{network}: not the weights of FID's Inception network"):
            self.name, self.network = "FID-Inception", fid_inception(state or read_weights(network)).to(device)

    @torch.inference_mode()
    def features(self, pictures: Tensor) -> Tensor:
        """(N, 3, S, S) from 0 to 255 -> (N, 2048)."""
        chunks = (chunk.to(self.device) / 255 for chunk in tqdm(pictures.split(16), self.name, delay=2, leave=False))
        if isinstance(self.network, Backbone):
            chunks = (F.interpolate(x, 128, mode="bilinear", antialias=True) for x in chunks)
            return torch.cat([self.network(x)[-1].mean((2, 3)) for x in chunks]).cpu()
        return torch.cat([self.network(2 * F.interpolate(x, 299, mode="bilinear") - 1) for x in chunks]).cpu()


def score_folders(args: argparse.Namespace) -> dict[str, float | str]:
    sets = [{path: min(image.size) for path, image in open_photos(find_photos(folder))} for folder in args.fid]
    if (fewest := min(map(len, sets))) < 2:
        raise InputError(f"{args.fid[len(sets[0]) > 1]}: the Frechet distance needs a folder of at least two pictures")
    # Both sets are brought to the smaller one's size. Otherwise the distance would measure blur.
    size = min(299, *(median_low(sides.values()) for sides in sets))
    note(f"comparing {len(sets[0])} readable pictures with {len(sets[1])}, at {size} x {size} pixels")
    judge, features = Judge(args.network, choose_device(args.device), fewest), []
    for files in map(list, sets):
        batches = (files[start : start + 16] for start in tqdm(range(0, len(files), 16), judge.name, delay=2))
        pictures = (torch.stack([to_pixels(open_photo(file), size) for file in batch]) for batch in batches)
        features.append(torch.cat([judge.features(batch) for batch in pictures]))
    return {"fid": frechet_distance(*features), "network": judge.name}


def score_files(captions: Path, references: Path | None) -> dict[str, float]:
    photos = read_captions(captions, keep_empty=True)  # a system that says nothing scores 0
    if references is None:
        return score_captions([photo.captions for photo in photos])
    known = defaultdict(list)  # by number, path, file name or stem
    for photo in read_captions(references):
        for key in {photo.id, photo.name, Path(photo.name).name, Path(photo.name).stem}:
            known[key].append(photo)
    matches = [(photo, known.get(photo.name) or known.get(Path(photo.name).name, [])) for photo in photos]
    pairs = [(photo.captions, found[0].captions) for photo, found in matches if len(found) == 1]
    if not pairs:
        raise InputError(f"{references}: no references for any photo of {captions}, such as {photos[0].name}")
    if unmatched := [photo for photo, found in matches if len(found) != 1]:
        count = sum(len(photo.captions) for photo in unmatched)
        note(f"{count} captions of {len(unmatched)} photos, such as {unmatched[0].name}, had no references: left out")
    return score_captions([ours for ours, _ in pairs], [theirs for _, theirs in pairs])


def print_scores(scores: dict, as_json: bool) -> None:
    table = [f"{LABELS[key]:<42}{x:>12{'.1f' if isinstance(x, float) else ''}}" for key, x in scores.items()]
    print(json.dumps(scores) if as_json else "\n".join(table))


@command()
def main() -> None:
    what = (parser := Parser(__doc__)).add_mutually_exclusive_group(required=True)
    what.add_argument("--captions", type=Path, metavar="FILE", help="sample.py's JSON lines, or COCO results")
    what.add_argument("--fid", type=Path, nargs=2, metavar="DIR", help="two folders of pictures to compare")
    parser.add_argument("--references", type=Path, metavar="FILE", help="human captions (default: only Div-n)")
    parser.add_argument("--network", default="resnet50", help=NETWORK_HELP)
    parser.add_argument("--json", action="store_true", help="print one JSON object (default: a table)")
    args = parser.parse_args()
    scores = score_files(args.captions, args.references) if args.captions else score_folders(args)
    print_scores(scores, args.json)


if __name__ == "__main__":
    main()
