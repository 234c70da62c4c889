"""Where a run starts: its words and an untrained Transformer, or with --init, another run's."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from config import Config, by_format
from decode import DRAFTS
from features import cached
from model import UnifiedTransformer
from older import training as older
from run_folder import Run, WordCounts
from text import Vocabulary

_STANDARDISING_PHOTOS = 200  # enough for each feature's mean and spread
_LOYALTY = 2  # a new length must be this many times as common as a parent's to replace it
_WEAK_DIRECTION = 0.05  # of the strongest: fitting weaker ones would only fit noise


def learn_words(config: Config, captions: list[str], parent: Run | None) -> Vocabulary:
    known = parent.vocabulary if parent else Vocabulary({})
    return known.extended(captions, config.words)


def untrained_transformer(
    config: Config,
    words: Tensor,
    codes: Tensor,
    captions: list[list[int]],
    files: list[Path],
    parent: Run | None,
) -> tuple[UnifiedTransformer, WordCounts]:
    """It need not learn what can be counted: features' means, captions' lengths, common words."""
    spaced = files[:: math.ceil(len(files) / _STANDARDISING_PHOTOS)]
    known = parent.transformer.lengths[:DRAFTS].tolist() if parent else []
    lengths = likely_lengths(captions, config.length, known)
    model = UnifiedTransformer(config, words, codes, cached(spaced, "features"), lengths)

    ids = torch.tensor([word for caption in captions for word in caption], dtype=torch.long)
    counts = ids.bincount(minlength=len(words))
    if parent:
        counts[: len(parent.phrases.counts)] += parent.phrases.counts
    uses = WordCounts(counts)
    model.word_bias.data = torch.from_numpy(uses.frequency / uses.frequency.mean()).float().log()
    return model, uses


def likely_lengths(captions: list[list[int]], longest: int, known: Sequence[int] = ()) -> Tensor:
    """1 to `longest`: first the lengths that most captions have, then the nearest to those.

    A parent writes at the `known` lengths, and the luck of a few captions should not unseat them.
    """
    counts = Counter(len(caption) for caption in captions)
    for length in known:
        counts[length] *= _LOYALTY
    [(usual, _)] = counts.most_common(1)
    cut = max(0, usual - longest)  # what the usual caption loses, if it is too long
    ranked = sorted(range(1, longest + 1), key=lambda n: (-counts[n + cut], abs(n - usual)))
    return torch.tensor(ranked)


def inherit(model: UnifiedTransformer, parent: UnifiedTransformer, bert: Tensor) -> None:
    """Take the parent's weights. A linear map from BERT's vectors to its own starts new words."""
    state = parent.state_dict()
    old = len(parent.words)
    bert_to_trained = torch.linalg.pinv(bert[:old], rtol=_WEAK_DIRECTION) @ state["words"]
    state["words"] = torch.cat([state["words"], bert[old:] @ bert_to_trained])
    state["word_bias"] = torch.cat([state["word_bias"], model.word_bias.data[old:]])
    if "lengths" in state:  # those of the new captions
        state["lengths"] = model.lengths
    model.load_state_dict(state)


# ---- Runs of formats 1 and 2 start in their own way. ----

learn_words = by_format(learn_words, older.learn_words)
untrained_transformer = by_format(untrained_transformer, older.untrained_transformer)
