"""Where the training of a run of format 1 or 2 differs from today's."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from config import Config
from console import mixed_precision
from data import caption_batch
from features import cached
from older import Run
from older.aids import Phrases, count_triples
from older.losses import caption_losses, next_word_losses, paint_loss, shared_paint_loss
from older.transformer import Transformer
from text import Vocabulary

_STANDARDISING_PHOTOS = 200  # enough for each channel's mean and spread
_CAUSAL_TASKS = ["i2t", "next words", "next words"]  # two steps in three predict next words


def learn_words(config: Config, captions: list[str], parent: Run | None) -> Vocabulary:
    """Words are spelled in BERT's pieces."""
    known = Vocabulary(parent.vocabulary.spelling if parent else {}, config.format_1)
    return known.extended(captions, config.words, config.bert)


def untrained_transformer(
    config: Config,
    words: Tensor,
    codes: Tensor,
    captions: list[list[int]],
    files: list[Path],
    parent: Run | None,
) -> tuple[Transformer, Phrases]:
    triples = count_triples(captions)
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
    return model, phrases


def task_losses(
    model: nn.Module, run: Run, examples: Any, indices: list[int], task: str
) -> dict[str, Tensor]:
    config = run.config
    text = caption_batch([examples.captions[i] for i in indices], config.length).to(run.device)
    predict = partial(model, task=task)
    with mixed_precision(run.device):
        if task == "t2i":
            cells = examples.cells[indices].to(run.device)
            if config.cell_sharing:
                codes = run.transformer.codes
                return {"paint": shared_paint_loss(predict, cells, text, config, codes)}
            return {"paint": paint_loss(predict, cells, text, config)}

        features = cached([examples.files[i] for i in indices], "features").to(run.device)
        if task == "next words":
            likelihood, unlikelihood = next_word_losses(predict, features, text, config)
            return {"next_word": likelihood, "unlikelihood": config.unlikelihood * unlikelihood}
        likelihood, unlikelihood = caption_losses(predict, features, text, config)
        return {"caption": likelihood, "unlikelihood": config.unlikelihood * unlikelihood}


def tasks_in_turn(config: Config) -> list[str]:
    if config.task == "t2i":
        return ["t2i"]
    captioning = _CAUSAL_TASKS if config.attention == "causal" else ["i2t"]
    if config.task == "i2t":
        return captioning
    tasks = []
    for task in captioning:
        tasks += [task] * (config.paint_every - 1) + ["t2i"]
    return tasks
