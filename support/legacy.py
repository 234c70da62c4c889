"""Runs of formats 1 and 2, whose Transformer and vocabulary are not today's.

Both offer today's interface, so sample.py decodes them as it does any run. Shapes are named as in
model.py. A sequence has parts: the photo, each caption, the picture. Attention is one of three:

    full      every token looks at every other
    one-way   a part looks at itself and at the parts before it
    causal    as one-way, and a word that is being written looks only at the words before it
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import model
from config import CAPTIONS, CELLS, GRID, MASK, PAD, SEP, SPECIAL, UNK, Config
from support import words
from support.checkpoints import load_weights


def load(
    saved: dict, config: Config, spellings: dict, phrases: dict, weights: dict, to_train: bool
) -> tuple[Config, data.Vocabulary, Tensor, model.Transformer]:
    """A run's settings, vocabulary, each token's count and Transformer; `to_train`, today's."""
    settings = saved["settings"]
    vocabulary = Vocabulary(spellings, saved["format"] == 1 or settings.get("format_1", False))
    *_, last, uses = phrases["triples"].long().T  # three tokens in a row, and how often
    counts = torch.zeros(len(vocabulary.tokens), dtype=torch.long).index_add(0, last, uses)
    transformer = Transformer(config, settings, vocabulary, counts, len(weights["codes"]))
    neutral = transformer.standardise.state_dict(prefix="standardise.")  # for runs that have none
    tables = {name: weights[name][:, 0] for name in ("row", "segment")}  # stored as (any, 1, D)
    weights = neutral | weights | tables
    load_weights(transformer, weights, "transformer.safetensors")
    if to_train:
        return _migrate(config, vocabulary, counts, weights)
    if settings.get("composition"):  # such a model paints a bare background unless it is pushed
        config = replace(config, paint_temperature=1.2, guidance=3.0)
    config = replace(config, caption_steps=config.length)  # a step for each word, from the left
    return config, vocabulary, counts, transformer


class Vocabulary(data.Vocabulary):
    """Its tokens are BERT's pieces of its words: "snowy" -> snow ##y."""

    def __init__(self, spellings: dict[str, list[str]], is_format_1: bool) -> None:
        super().__init__(p for pieces in spellings.values() for p in pieces if p not in SPECIAL)
        self.spellings = spellings
        self.words = dict.fromkeys(spellings)
        self.is_format_1 = is_format_1
        self.is_written[SEP] = True  # it ends a caption: see Transformer.predict_words

    def encode(self, caption: str) -> list[int]:
        split = words.split(caption)
        if self.is_format_1 and not caption.isascii():  # it knew no marks, nor unspaced scripts
            caption = unicodedata.normalize("NFC", caption).lower().replace("\u2019", "'")
            split = re.findall(r"\w+(?:['-]\w+)*", caption)
        return [self.ids[p] for word in split for p in self.spellings.get(word, [SPECIAL[UNK]])]

    def decode(self, ids: Iterable[int]) -> str:
        pieces = " ".join(self.tokens[i] for i in ids if i != PAD)
        caption = pieces.partition(" [SEP]")[0].replace(" ##", "")
        return caption if self.is_format_1 else words.join([caption])


class Transformer(model.Transformer):
    def __init__(
        self, config: Config, settings: dict, vocabulary: Vocabulary, counts: Tensor, clusters: int
    ) -> None:
        super().__init__(config, len(counts), clusters)
        self.attention = settings.get("attention", "one-way")
        diversity = settings.get("diversity", 0.0)  # what a word loses for each earlier use
        self.diversity = max(diversity, 0.3) if diversity else 0.0  # with less, captions come twice
        is_word = torch.tensor([token in vocabulary.words for token in vocabulary.tokens])
        self.is_word = nn.Buffer(is_word, persistent=False)
        self.is_rare = nn.Buffer(is_word & (counts < 0.02 * counts.sum()), persistent=False)
        self.lengths = nn.Buffer(torch.tensor([config.length]), persistent=False)  # it pads itself
        self.standardise = model.Standardise(1 + CELLS, config.feature_size)
        self.read_caption = nn.Linear(config.width, config.width)
        self.segment = nn.Parameter(torch.zeros(CAPTIONS, config.width))
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.layers))

    def forward(self, task: str, image: Tensor, text: Tensor) -> Tensor:
        """The masked tokens' logits as they were trained, (M, V)."""
        if task == "i2t":
            return self._word_logits(self.embed_features(image), text)
        return self.predict_cells(image, text)

    def predict_words(self, photo: Tensor, text: Tensor) -> Tensor:
        """Logits by which mask-predict writes from the left, until the model ends the caption."""
        text = F.pad(text, (0, int(self.lengths[0]) - text.shape[2]), value=PAD)
        row, place = (text[:, -1] == MASK).nonzero(as_tuple=True)  # of each mask
        caption = text[row, -1]  # (M, L)
        logits = self._word_logits(photo, text.masked_fill(text == SEP, PAD))
        # The loop never writes padding, so [SEP] stands for it, and comes after a word at least.
        end_bonus = 0 if self.attention == "causal" else 1  # the others ramble on without it
        logits[:, SEP] = torch.where(place > 0, logits[:, PAD] + end_bonus, -1e4)
        # A small model repeats itself, from one caption to the next and within one.
        earlier = text[row, :-1].flatten(1)
        logits = logits.scatter_add(1, earlier, -self.diversity * (earlier > UNK).float())
        said = caption.clamp(min=PAD)
        logits = logits.scatter_add(1, said, -3.0 * self.is_rare[said])
        # Only a template's last place is given, and each of its masks takes a whole word.
        is_template = (caption[:, -1:] != MASK) & (caption[:, -1:] != SEP)
        logits = logits.masked_fill(is_template & ~self.is_word, -1e4)
        # All masks but the first get nearly flat logits. So they are unsure, and are masked again.
        is_next = place == (caption == MASK).int().argmax(1)
        return torch.where(is_next[:, None], logits, logits.softmax(1) / 100)

    def _word_logits(self, photo: Tensor, text: Tensor) -> Tensor:
        parts = [photo, *self._embed_captions(text)]
        is_present = F.pad((text != PAD).any(2), (1, 0), value=True)
        allowed = self._attention_mask(parts, is_present)
        if self.attention == "causal":
            allowed = allowed & ~_looks_ahead(text)
        x = self._attend(parts, allowed)[:, 1 + CELLS :]
        x = x.unflatten(1, (text.shape[1], -1))  # (B, N, 1 + L, D): each caption after its [SEP]
        x = x[:, :, :-1] if self.attention == "causal" else x[:, :, 1:]  # causal predicts the next
        return F.linear(self.norm_out(x[text == MASK]), self.words, self.word_bias).float()

    def predict_cells(self, cells: Tensor, text: Tensor) -> Tensor:
        parts = [*self._embed_captions(text), self.embed_cells(cells)]
        is_present = F.pad((text != PAD).any(2), (0, 1), value=True)
        x = self._attend(parts, self._attention_mask(parts, is_present))[:, -CELLS:]
        return self.predict_cell(self.norm_out(x[cells == MASK])).float()

    def _attend(self, parts: list[Tensor], allowed: Tensor) -> Tensor:
        x = self.norm_in(torch.cat(parts, dim=1))  # (B, T, D)
        for block in self.blocks:
            x = block(x, allowed[:, None])
        return x

    def _attention_mask(self, parts: list[Tensor], is_present: Tensor) -> Tensor:
        """Where a token may look, (B, T, T): at its own part, and at those that are present."""
        sizes = torch.tensor([part.shape[1] for part in parts], device=is_present.device)
        part = torch.repeat_interleave(sizes)  # (T,)
        allowed = is_present[:, None, part]
        if self.attention != "full":
            allowed = allowed & (part < part[:, None])
        return allowed | (part == part[:, None])

    def _embed_captions(self, text: Tensor) -> tuple[Tensor, ...]:
        """(B, N, L) -> N of (B, 1 + L, D). Each token is told the sum of its caption's words."""
        text = F.pad(text, (1, 0), value=SEP)[..., None]
        x = torch.where(text == MASK, self.masked_word, self.words[text[..., 0]])
        known = x * (text >= len(SPECIAL))
        sums = known.cumsum(2) if self.attention == "causal" else known.sum(2, keepdim=True)
        x = x + F.normalize(self.read_caption(sums), dim=3)
        return (x + self.position + self.segment[: text.shape[1], None]).unbind(1)

    def embed_features(self, features: Tensor) -> Tensor:
        """(B, 64, F) -> (B, 1 + 64, D): the whole photo, which has no position, then each cell."""
        x = features.float()
        if x.shape[1] == CELLS:  # SigLIP brings its own token for the whole photo
            x = torch.cat([x.mean(1, keepdim=True), x], dim=1)
        x = F.layer_norm(self.standardise(x), x.shape[-1:])
        x = F.normalize(self.read_feature(x), dim=2)
        return x + F.pad(self.grid_positions(GRID), (0, 0, 1, 0))


class _Block(model.Block):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        del self.nearness

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, T, D / heads)
        attended = F.scaled_dot_product_attention(query, key, value, allowed)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.norm2(x))))


def _looks_ahead(text: Tensor) -> Tensor:
    """What causal attention forbids, (B, T, T). It spares a caption with words after a mask."""
    masked = text == MASK
    has_gap = (masked[..., :-1] & ~masked[..., 1:]).any(2)  # (B, N)
    is_causal = (~has_gap).repeat_interleave(1 + text.shape[2], dim=1)
    is_causal = F.pad(is_causal, (1 + CELLS, 0))  # (B, T). The photo's tokens are not
    position = torch.arange(is_causal.shape[1], device=text.device)
    return is_causal[..., None] & (position > position[:, None])


_RENEWED = (  # settings that were tuned to the old model
    *("optimizer", "learning_rate", "weight_decay", "feature_dropout"),
    *("caption_steps", "history_ratio", "caption_temperature"),
    *("paint_steps", "paint_temperature", "guidance", "close_up"),
)


def _migrate(
    config: Config, vocabulary: Vocabulary, counts: Tensor, weights: dict[str, Tensor]
) -> tuple[Config, data.Vocabulary, Tensor, model.Transformer]:
    """Today's parts, with the same words, each now whole. They need training before any use."""
    today = Config()
    config = replace(config, **{name: getattr(today, name) for name in _RENEWED})
    seen_cells = max(cells for cells in (1, 4, 16, 64) if cells <= config.seen_cells)
    unlikelihood = min(config.unlikelihood, today.unlikelihood)  # so that a baseline stays one
    config = replace(config, seen_cells=seen_cells, unlikelihood=unlikelihood)
    spellings = [[token] for token in SPECIAL] + list(vocabulary.spellings.values())
    pieces = [[vocabulary.ids[piece] for piece in spelling] for spelling in spellings]
    word_counts = torch.stack([counts[ids].min() for ids in pieces])  # as its rarest piece
    word_counts[: len(SPECIAL)] = 0

    migrated = model.Transformer(config, len(pieces), len(weights["codes"]))
    state = {n: x for n, x in weights.items() if not n.startswith(("standardise", "read_caption"))}
    state["words"] = torch.stack([weights["words"][ids].mean(0) for ids in pieces])
    state["word_bias"] = torch.stack([weights["word_bias"][ids].min() for ids in pieces])
    state["segment"] = weights["segment"][[0, *range(CAPTIONS)]]  # today's count from 1
    migrated.load_state_dict(migrated.state_dict() | state)
    return config, data.Vocabulary(vocabulary.words), word_counts, migrated
