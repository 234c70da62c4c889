"""The paper's scores, for anyone's captions and pictures. This file knows nothing of the model.

Div-n measures how much a photo's captions differ, CIDEr-D how well they agree with people's, and
the Frechet distance (FID) how far a set of pictures is from real ones.

    python metrics.py --captions ours.jsonl --references captions.csv
    python metrics.py --fid photos paintings --network inception
"""

import argparse
import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median_low

import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor
from tqdm import tqdm

from console import InputError, Parser, choose_device, command, failing_as, note, printable
from features import Backbone, read_weights
from files import open_photos, to_pixels
from files.downloads import from_torch_hub
from files.scoring import picture_sides, read_scored
from text import MARKS, space_characters

_Gram = tuple[str, ...]  # n words in a row

# CIDEr-D's own settings (Vedantam et al. 2015).
_LONGEST_GRAM = 4
_LENGTH_SIGMA = 6  # in words: the width of the Gaussian that penalises a difference in length
_CIDER_SCALE = 10 * 100  # its definition has a factor of ten, and papers print it in percent

_DISTANCE_DECIMALS = 8  # beyond them lies rounding error, and a set should be at 0 from itself


def ngrams(words: list[str], n: int) -> Counter[_Gram]:
    """How often each run of n words occurs."""
    shifted = [words[start:] for start in range(n)]
    return Counter(zip(*shifted, strict=False))


def div_n(captions: list[list[str]], n: int) -> float:
    """Distinct n-grams in one photo's captions over their number of words, in percent."""
    distinct = {gram for words in captions for gram in ngrams(words, n)}
    total_words = sum(len(words) for words in captions)
    return 100 * len(distinct) / max(1, total_words)


def cider_d(
    captions: list[list[list[str]]], references: list[list[list[str]]]
) -> list[list[float]]:
    """CIDEr-D of each caption of each photo, in percent.

    The cosine between a caption's and a reference's TF-IDF vectors of n-grams, averaged over the
    photo's references and over n = 1 to 4. The "D" is a defence against gaming: repeating an n-gram
    earns nothing more, and a difference in length is penalised.
    """
    scores = [[0.0] * len(photo) for photo in captions]
    for n in range(1, _LONGEST_GRAM + 1):
        counted = [[ngrams(words, n) for words in photo] for photo in references]
        idf = _inverse_document_frequency(counted)
        for photo, its_references in enumerate(references):
            vectors = [_tf_idf(counts, idf) for counts in counted[photo]]
            for index, words in enumerate(captions[photo]):
                ours = _tf_idf(ngrams(words, n), idf)
                similarity = sum(
                    _clipped_cosine(ours, theirs) * _length_penalty(words, reference)
                    for theirs, reference in zip(vectors, its_references, strict=True)
                )
                average = similarity / max(1, len(its_references))
                scores[photo][index] += _CIDER_SCALE * average / _LONGEST_GRAM
    return scores


def _inverse_document_frequency(references: list[list[Counter[_Gram]]]) -> dict[_Gram, float]:
    """log(photos / photos whose references use the n-gram): "on a" weighs less than "a kayak"."""
    photos_with = Counter(gram for photo in references for gram in set().union(*photo))
    log_photos = math.log(len(references))
    idf = {gram: log_photos - math.log(count) for gram, count in photos_with.items()}
    return defaultdict(lambda: log_photos, idf)  # one that no reference uses is as rare as can be


def _tf_idf(counts: Counter[_Gram], idf: dict[_Gram, float]) -> dict[_Gram, float]:
    return {gram: count * idf[gram] for gram, count in counts.items()}


def _clipped_cosine(ours: dict[_Gram, float], theirs: dict[_Gram, float]) -> float:
    """A cosine in which an n-gram counts no more often than the reference uses it."""
    dot = sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours if gram in theirs)
    if dot == 0:  # also where a vector has no length to divide by
        return 0.0
    return dot / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))


def _length_penalty(words: list[str], reference: list[str]) -> float:
    difference = len(words) - len(reference)
    return math.exp(-(difference**2) / (2 * _LENGTH_SIGMA**2))


def score_captions(
    captions: list[list[str]], references: list[list[str]] | None = None
) -> dict[str, float]:
    """The paper's table, from a set of captions for each photo. LABELS explains the keys."""
    ours = [[ptb_tokenize(caption) for caption in photo] for photo in captions]
    scores = {
        "images": len(ours),
        "words": fmean(len(words) for photo in ours for words in photo),
        "div1": fmean(div_n(photo, 1) for photo in ours),
        "div2": fmean(div_n(photo, 2) for photo in ours),
    }
    if references is None:
        return scores
    if len(references) == 1:
        note(
            "CIDEr-D is 0 for a single photo: "
            "it weighs n-grams by how rare they are among the photos"
        )
    theirs = [[ptb_tokenize(caption) for caption in photo] for photo in references]
    by_photo = cider_d(ours, theirs)
    by_position = zip(*by_photo, strict=False)  # all first captions, all second captions, ...
    scores["cider_best"] = max(fmean(position) for position in by_position)
    scores["cider_avg"] = fmean(fmean(photo) for photo in by_photo)
    scores["cider_oracle"] = fmean(max(photo) for photo in by_photo)  # not in the paper
    return scores


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """The distance between Gaussians fitted to two sets of features, each (N, F):

        |mean_a - mean_b|^2 + tr(C_a) + tr(C_b) - 2 tr(sqrt(C_a C_b))

    With each covariance written as C = R'R, the last trace is the sum of the singular values of
    R_a R_b'. That needs no matrix square root, and stays real with fewer pictures than features.
    """
    a = a.cpu().double()
    b = b.cpu().double()
    between_means = (a.mean(0) - b.mean(0)).square().sum()
    r_a = _covariance_root(a)
    r_b = _covariance_root(b)
    traces = r_a.square().sum() + r_b.square().sum()
    trace_of_root = torch.linalg.svdvals(r_a @ r_b.T).sum()
    between_spreads = traces - 2 * trace_of_root
    distance = float(between_means + between_spreads)
    return round(max(0.0, distance), _DISTANCE_DECIMALS)


def _covariance_root(x: Tensor) -> Tensor:
    """An R for which R'R is the covariance of `x`. If the centred X = QR, then X'X = R'R."""
    centred = x - x.mean(0)
    return torch.linalg.qr(centred, mode="r").R / math.sqrt(len(x) - 1)


# The features in which pictures are compared.

INCEPTION = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth"
)
_INCEPTION_SIZE = 299  # the size that FID is defined at
_INCEPTION_CLASSES = 1008  # the TensorFlow original has eight more outputs than ImageNet needs
_RESNET_SIZE = 128  # paintings are small, and this takes a third of the work of the usual 224
_FEATURES = 2048  # of a picture, in either network
_BATCH = 16  # pictures at a time: little memory, on any device


class FeatureExtractor:
    """Pictures -> features. Only the distance in Inception's features is called FID.

    Not in the paper: a ResNet-50, whose weights are easier to come by, can stand in for Inception.
    `network` is "inception", the file of its weights, "resnet50" or "random". `pictures` is the
    size of the smaller set.
    """

    def __init__(self, network: str, device: torch.device, pictures: int) -> None:
        if pictures < _FEATURES:  # the fewer the pictures, the larger the distance comes out
            note(
                f"warning: {pictures} pictures are fewer than the {_FEATURES} features; "
                "compare only with sets of that size"
            )
        self.network: nn.Module
        if network == "resnet50":
            self.name = "FD-ResNet50"
            self.network = Backbone("resnet50", "imagenet")
        elif network == "random":
            self.name = "FD-ResNet50 with random weights"
            self.network = Backbone("resnet50", "random")
        else:
            self.name = "FID-Inception"
            self.network = _load_inception(network)
        self.network.to(device)
        self.device = device

    @torch.inference_mode()
    def features(self, pictures: Tensor) -> Tensor:
        """(N, 3, S, S) from 0 to 255 -> (N, 2048)."""
        features = []
        for batch in tqdm(pictures.split(_BATCH), self.name, delay=2, leave=False):
            x = batch.to(self.device) / 255
            if isinstance(self.network, Backbone):
                x = F.interpolate(x, _RESNET_SIZE, mode="bilinear", antialias=True)
                last_stage = self.network(x)[-1]
                features.append(last_stage.mean((2, 3)))
            else:
                x = F.interpolate(x, _INCEPTION_SIZE, mode="bilinear")
                features.append(self.network(2 * x - 1))  # it expects pixels from -1 to 1
        return torch.cat(features).cpu()

    def of_files(self, paths: Sequence[Path], size: int) -> Tensor:
        """Files -> (N, 2048). Those that cannot be read are named and left out.

        The ResNet sees them at `size`, that of the smaller set's pictures, or the distance would
        measure blur. Inception ignores `size`, since the standard FID shrinks nothing first.
        """
        features = [torch.empty(0, _FEATURES)]
        for start in tqdm(range(0, len(paths), _BATCH), self.name, delay=2, leave=False):
            opened = open_photos(paths[start : start + _BATCH])
            batch = [self._pixels(image, size) for _, image in opened]
            if batch:
                features.append(self.features(torch.stack(batch)))
        return torch.cat(features)

    def _pixels(self, image: Image.Image, size: int) -> Tensor:
        if isinstance(self.network, Backbone):
            return to_pixels(image, size)
        # FID depends on how pictures are resized. This is pytorch-fid's way: no antialiasing.
        whole = pil_to_tensor(image)[None].float()
        return F.interpolate(whole, _INCEPTION_SIZE, mode="bilinear")[0]


def _load_inception(network: str) -> nn.Module:
    if network == "inception":
        with from_torch_hub(INCEPTION, "give that file as --network FILE"):
            state = torch.hub.load_state_dict_from_url(
                INCEPTION, check_hash=True, weights_only=True
            )
    else:
        state = read_weights(network)
    with failing_as(f"{network}: not the weights of FID's Inception network"):
        return fid_inception(state)


def fid_inception(state: dict[str, Tensor]) -> nn.Module:
    """torchvision's Inception, made to pool as the TensorFlow original does, which defines FID."""
    network = torchvision.models.inception_v3(
        num_classes=_INCEPTION_CLASSES, aux_logits=False, init_weights=False
    )
    network.load_state_dict(state)
    network.fc = nn.Identity()
    for name, block in network.named_children():
        if name == "Mixed_7c":
            _replace_pool(block, nn.MaxPool2d(3, stride=1, padding=1))
        elif hasattr(block, "branch_pool"):
            _replace_pool(block, nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False))
    return network.eval()


def _replace_pool(block: nn.Module, pool: nn.Module) -> None:
    """A block's pooling is a call inside its `forward`, which only hooks can reach.

    One hook remembers the block's input. The other hands `pool` of it to the pooling branch.
    """
    inputs: list[Tensor] = []
    block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    block.get_submodule("branch_pool").register_forward_pre_hook(lambda *_: pool(inputs.pop()))


# The words in which captions are compared. Published CIDEr-D figures split text by the Penn
# Treebank's rules, as Stanford's tokenizer applies them, and other rules give other figures.

ABBREVIATIONS = (
    "mr|mrs|ms|dr|prof|st|mt|ft|jr|sr|ave|blvd|rd|inc|co|corp|ltd|bros|dept|etc|vs|capt|lt|sgt|gen"
    "|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|wed|thu|thurs|fri"
)
CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
ALNUM = r"[^\W_]"
_REST = rf"(?:{ALNUM}|[{MARKS}])*"  # of a word, after its first letter or digit
_WORD = ALNUM + _REST
_AMPERSAND = "\ue000"  # stands for the & of AT&T. It is a private character, so no text has it
_MOST_GROUPS = 16  # of "1,000,000-ton". Without a bound, "a,b,c,..." would take quadratic time
PTB_TOKEN = re.compile(
    rf"""  [a-z]+?(?=n't\b) | {CLITIC}                                    # do n't, man 's
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b) | (?:lem|gim)(?=me\b)
    | '(?:n'|n\b|em\b|til\b|cause\b|[2-9]0s\b|\d\d(?=\s|$))               # rock 'n' roll, '90s
    | (?:[a-z](?:\.[a-z])*|{ABBREVIATIONS})\.(?![a-z]) | no\.(?=\ ?\d)    # u.s., st.
    | {ALNUM}+(?:[.,]{ALNUM}+){{1,{_MOST_GROUPS}}}(?:-{_WORD})+           # 2.5-inch
    | [-+]?\d*(?:[.:,]\d+)+ | [-+]\d+                                     # 3.5, 1,000, 10:30
    | [a-z]{ALNUM}*(?:[.!?@][a-z]{ALNUM}*)+                               # example.com
    | [a-z]+[aeiouy]'[aeiou][a-z]*                                        # ma'am
    | (?:[dlo]'(?=\w\w))?{_WORD}                                          # dog, o'clock
      (?:[-_/](?:[dlo]')?{_WORD}|{_AMPERSAND}{_WORD})*                    # t-shirt, and/or, at&t
    | [#@][a-z]\w* | [?!]+ | \.+ | -+ | \*+ | _+ | \#+ | \S""",
    re.VERBOSE,
)
# Curly quotes become straight ones, and long dashes and the ellipsis become spaces.
PTB_SPELLING = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2026", '`\'""   ')
# Other languages' punctuation that Unicode files among English's, or under another kind: Spanish
# marks, low and angled quotes, the full-width tilde, and the invisible space and direction marks.
_OTHER_PUNCTUATION = "¡¿„«»\uff5e\u200b\u200e\u200f"


def ptb_tokenize(caption: str) -> list[str]:
    """Words without punctuation. Brackets stay, as they do in pycocoevalcap.

    Not in the paper: a script without spaces is split into characters, as it is for training.
    """
    caption = unicodedata.normalize("NFC", caption).replace("&amp;", "&")
    caption = re.sub(r"(?<=[A-Z])&(?=[A-Z])", _AMPERSAND, caption)
    caption = caption.lower().translate(PTB_SPELLING)
    tokens = PTB_TOKEN.findall(space_characters(caption))
    return [token.replace(_AMPERSAND, "&") for token in tokens if not _is_punctuation(token)]


def _is_punctuation(token: str) -> bool:
    """pycocoevalcap's list for English, which spares such signs as % and §, and other scripts'."""
    first = token[0]
    if first <= "\u00ff" or "\u2000" <= first <= "\u206f":  # the two blocks that English draws on
        return not token.strip(".-") or token in ",;:?!'`\"" or token in _OTHER_PUNCTUATION
    return unicodedata.category(first).startswith("P") or token in _OTHER_PUNCTUATION


# The command.

NETWORK_HELP = (
    "whose features compare pictures: inception (the standard FID), its weights' file, or random "
    "(default: resnet50)"
)
LABELS = {
    "images": "photos",
    "words": "words in a caption",
    "div1": "Div-1 (percent)",
    "div2": "Div-2 (percent)",
    "cider_best": "CIDEr-D, best position (percent)",
    "cider_avg": "CIDEr-D, average (percent)",
    "cider_oracle": "CIDEr-D, best of each photo (percent)",
    "true_captions": "true captions (percent)",
    "objects_named": "objects named, of three",
    "flawed": "flawed captions (percent)",
    "confidence_r": "confidence against CIDEr-D (correlation)",
    "fid": "Frechet distance",
    "fid_1": "Frechet distance, one caption",
    "fid_5": "Frechet distance, five captions",
    "nearer_1": "nearer its photo, one caption (percent)",
    "nearer_5": "nearer its photo, five captions (percent)",
    "objects_1": "right objects, one caption (percent)",
    "objects_5": "right objects, five captions (percent)",
    "network": "pictures judged by",
}
_SMALL_SCORES = ("objects_named", "confidence_r")  # their range is too narrow for one decimal


def score_files(captions: Path, references: Path | None) -> dict[str, float]:
    """The scores of a file of captions, against a file of people's captions if there is one."""
    ours, theirs = read_scored(captions, references)
    return score_captions(ours, theirs)


def score_folders(args: argparse.Namespace) -> dict[str, float | str]:
    """The Frechet distance between the two folders of `args.fid`."""
    sets = [picture_sides(folder) for folder in args.fid]
    for folder, sides in zip(args.fid, sets, strict=True):
        _require_two(folder, len(sides))
    typical_side = min(median_low(sides.values()) for sides in sets)
    size = min(typical_side, _INCEPTION_SIZE)  # neither network looks at more

    fewest = min(len(sides) for sides in sets)
    extractor = FeatureExtractor(args.network, choose_device(args.device), fewest)
    a, b = (extractor.of_files(list(sides), size) for sides in sets)
    for folder, features in zip(args.fid, (a, b), strict=True):
        _require_two(folder, len(features))  # a picture can be broken behind a sound header

    shrunk = isinstance(extractor.network, Backbone)
    at = f"{size} x {size} pixels" if shrunk else "their own sizes"
    note(f"compared {len(a)} readable pictures with {len(b)}, at {at}")
    return {"fid": frechet_distance(a, b), "network": extractor.name}


def _require_two(folder: Path, pictures: int) -> None:
    if pictures < 2:  # one has no covariance
        raise InputError(f"{folder}: the Frechet distance needs a folder of at least two pictures")


def print_scores(scores: dict, as_json: bool) -> None:
    """One JSON object, or a table."""
    if as_json:
        print(json.dumps(scores))
        return
    for key, value in scores.items():
        print(f"{LABELS[key]:<42}{as_text(key, value):>12}")


def as_text(key: str, value: float | str, sign: str = "") -> str:
    decimals = 2 if key in _SMALL_SCORES else 1
    return f"{value:{sign}.{decimals}f}" if isinstance(value, float) else printable(str(value))


@command()
def main() -> None:
    parser = Parser(__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--captions", type=Path, metavar="FILE", help="sample.py's JSON lines, or COCO results"
    )
    what.add_argument(
        "--fid", type=Path, nargs=2, metavar="DIR", help="two folders of pictures to compare"
    )
    parser.add_argument(
        "--references", type=Path, metavar="FILE", help="human captions (default: only Div-n)"
    )
    parser.add_argument("--network", default="resnet50", help=NETWORK_HELP)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object (default: a table)"
    )
    args = parser.parse_args()
    unused = {"network", "device"} if args.captions else {"references"}
    for name in sorted(unused & args.given):
        note(f"--{name} has no effect with {'--captions' if args.captions else '--fid'}")
    scores = score_files(args.captions, args.references) if args.captions else score_folders(args)
    print_scores(scores, args.json)


Judge = FeatureExtractor

if __name__ == "__main__":
    main()
