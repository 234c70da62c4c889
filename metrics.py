"""The paper's scores, for anyone's captions and pictures. This file knows nothing of the model.

Div-n measures how much a photo's captions differ, CIDEr-D how well they agree with people's, and
the Frechet distance (FID) how far a set of pictures is from real ones.

    python metrics.py --captions ours.jsonl --references captions.csv
    python metrics.py --fid photos paintings --network inception
"""

import itertools
import math
from collections import Counter, defaultdict
from statistics import fmean

import torch
from torch import Tensor

from support.files import command
from support.words import ptb_tokenize

_Gram = tuple[str, ...]  # n words in a row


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
    """CIDEr-D of each caption of each photo, in percent (Vedantam et al. 2015).

    The cosine between a caption's and a reference's TF-IDF vectors of n-grams, averaged over the
    photo's references and over n = 1 to 4. The "D" is a defence against gaming: repeating an n-gram
    earns nothing more, and a difference in length is penalised.
    """
    scores = [[0.0] * len(photo) for photo in captions]
    for n in (1, 2, 3, 4):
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
                scores[photo][index] += 100 * 10 * average / 4  # the 10 is in its definition
    return scores


def _inverse_document_frequency(references: list[list[Counter[_Gram]]]) -> dict[_Gram, float]:
    """log(photos / photos whose references use the n-gram): "on a" weighs less than "a kayak"."""
    photos_with = Counter(gram for photo in references for gram in set().union(*photo))
    log_photos = math.log(len(references))
    idf = {gram: log_photos - math.log(count) for gram, count in photos_with.items()}
    return defaultdict(lambda: log_photos, idf)  # an unseen n-gram counts as if one photo had it


def _tf_idf(counts: Counter[_Gram], idf: dict[_Gram, float]) -> dict[_Gram, float]:
    return {gram: count * idf[gram] for gram, count in counts.items()}


def _clipped_cosine(ours: dict[_Gram, float], theirs: dict[_Gram, float]) -> float:
    """A cosine in which an n-gram counts no more often than the reference uses it."""
    dot = sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours if gram in theirs)
    if dot == 0:  # also where a vector has no length to divide by
        return 0.0
    return dot / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))


def _length_penalty(words: list[str], reference: list[str], sigma: float = 6) -> float:
    difference = len(words) - len(reference)
    return math.exp(-(difference**2) / (2 * sigma**2))


def score_captions(
    captions: list[list[str]], references: list[list[str]] | None = None
) -> dict[str, list[float]]:
    """The columns of the paper's table, for each photo. The table has their means."""
    ours = [[ptb_tokenize(caption) for caption in photo] for photo in captions]
    scores = {
        "words": [fmean(map(len, photo)) for photo in ours],
        "div1": [div_n(photo, 1) for photo in ours],
        "div2": [div_n(photo, 2) for photo in ours],
    }
    if references:
        theirs = [[ptb_tokenize(caption) for caption in photo] for photo in references]
        by_photo = cider_d(ours, theirs)
        by_position = itertools.zip_longest(*by_photo, fillvalue=0.0)  # all first captions, ...
        scores["cider_best"] = list(max(by_position, key=fmean))
        scores["cider_avg"] = [fmean(photo) for photo in by_photo]
        scores["cider_oracle"] = [max(photo) for photo in by_photo]  # not in the paper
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
    between_covariances = traces - 2 * trace_of_root
    distance = float(between_means + between_covariances)
    return round(max(0.0, distance), 8)  # so that a set is at 0 from itself


def _covariance_root(x: Tensor) -> Tensor:
    """An R for which R'R is the covariance of `x`. If the centred X = QR, then X'X = R'R."""
    centred = x - x.mean(0)
    return torch.linalg.qr(centred, mode="r").R / math.sqrt(len(x) - 1)


@command()
def main() -> None:
    from support import evaluate_cli  # which imports this file

    evaluate_cli.run_metrics_command(__doc__)


if __name__ == "__main__":
    main()
