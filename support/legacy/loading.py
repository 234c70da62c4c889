"""What the files of a run of format 1 or 2 become: parts to sample with, or today's to train."""

from dataclasses import replace
from typing import Any

from config import CELLS, PAD, SPECIAL, Config

import torch
from torch import Tensor

import data
import model
from support.legacy.decoding import Decoder
from support.legacy.transformer import Transformer
from support.legacy.trigrams import Trigrams
from support.legacy.vocabulary import Vocabulary

# What a run did if it does not name a setting: those that Config lacks ...
_REMOVED: dict[str, Any] = {
    "attention": "one-way",
    "history": "masked",
    "spared_words": 8,
    "standardise": "no",
    "cell_masking": "uniform",
    "cell_sharing": 0.0,
    "fluency": 0.6,
    "grounding": 12.0,
    "composition": 0.0,
    "format_1": False,
}
# ... and those that are younger than format 1 or 2. Every run names all the others.
_DEFAULTS: dict[str, Any] = {
    "more_data": (),
    "colour_weight": 1.0,
    "optimizer": "adamw",
    "gan_view": 0,
    "order": "confidence",
    "close_up": 0.0,
}
# The settings that were tuned to the old model, and that a migrated run takes from Config.
_RENEWED = (
    *("optimizer", "learning_rate", "weight_decay", "feature_dropout"),
    *("caption_steps", "history_ratio", "order", "diversity", "caption_temperature"),
    *("paint_steps", "paint_temperature", "guidance", "close_up", "plain"),
)
_SQUARE_GRIDS = (1, 4, 16, 64)  # the numbers of cells that today's captioning can read


def settings(saved: dict) -> dict:
    """The content of config.json -> keyword arguments for Config."""
    kept = {name: value for name, value in saved["settings"].items() if name not in _REMOVED}
    complete = _DEFAULTS | kept
    return complete | {"more_data": tuple(complete["more_data"])}


def load(
    saved: dict,
    config: Config,
    spelling: dict[str, list[str]],
    phrases: dict[str, Tensor],
    weights: dict[str, Tensor],
) -> tuple[Vocabulary, Tensor, Transformer, Decoder]:
    """The run's vocabulary, how often training used each token, its model and its decoder."""
    old = {name: saved["settings"].get(name, default) for name, default in _REMOVED.items()}
    old["format_1"] |= saved["format"] == 1  # once resumed or exported, such a run says format 2
    vocabulary = Vocabulary(spelling, old["format_1"])
    tokens = len(vocabulary.tokens)
    trigrams = Trigrams(phrases["triples"], tokens)
    counts = torch.from_numpy(trigrams.unigrams).long().view(tokens)

    feature_size = weights["read_feature.weight"].shape[1]
    transformer = Transformer(config, old, tokens, len(weights["codes"]), feature_size)
    transformer.load_state_dict(weights)
    return (
        vocabulary,
        counts,
        transformer,
        Decoder(transformer, trigrams, vocabulary.is_word(), old),
    )


def migrate(
    config: Config, vocabulary: Vocabulary, counts: Tensor, transformer: Transformer
) -> tuple[Config, data.Vocabulary, Tensor, model.Transformer]:
    """Today's parts, with the same words, each now whole. They need training before any use."""
    today = Config()
    config = replace(
        config,
        seen_cells=max(cells for cells in _SQUARE_GRIDS if cells <= config.seen_cells),
        unlikelihood=min(config.unlikelihood, today.unlikelihood),  # so a baseline stays one
        **{name: getattr(today, name) for name in _RENEWED},
    )
    spellings = [[token] for token in SPECIAL] + list(vocabulary.words.values())
    pieces = [[vocabulary.ids[piece] for piece in spelling] for spelling in spellings]
    # A word is no more common than its rarest piece.
    word_counts = torch.stack([counts[ids].min() for ids in pieces])
    word_counts[: len(SPECIAL)] = 0

    weights = transformer.state_dict()
    weights["words"] = torch.stack([weights["words"][ids].mean(0) for ids in pieces])
    weights["word_bias"] = torch.stack([weights["word_bias"][ids].min() for ids in pieces])
    weights["row"] = weights["row"][:, 0]
    weights["segment"] = weights["segment"][:, 0][[0, 0, 1, 2, 3, 4]]  # today's count from 1

    usual_length = word_counts.sum() / counts[PAD]  # each caption ends in one [PAD]
    lengths = torch.arange(1, config.length + 1)
    lengths = lengths[(lengths - usual_length).abs().argsort(stable=True)]
    image_tokens = CELLS + (config.backbone == "siglip")  # which has one for the whole photo
    features = torch.zeros(1, image_tokens, transformer.read_feature.in_features)
    migrated = model.Transformer(config, weights["words"], weights["codes"], features, lengths)

    state = migrated.state_dict()
    fitting = [name for name in weights if name in state and not name.startswith("standardise.")]
    migrated.load_state_dict(state | {name: weights[name] for name in fitting})
    return config, data.Vocabulary(vocabulary.words), word_counts, migrated
