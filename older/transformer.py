"""The Transformer of formats 1 and 2, with three kinds of attention: see one_way.py.

Shapes are named as in model.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import CAPTIONS, CELLS, GRID, MASK, PAD, SEP, SPECIAL, Config
from older import Model
from older.one_way import (
    KVCache,
    no_looking_ahead,
    predict_five_at_once,
    predict_next_words,
)

_MLP_RATIO = 4  # a block's hidden layer is this many times the width, as in BERT
_PLACE_NORM = 0.7  # where a token is starts a little quieter than what it is, whose norm is 1
_LEAST_SPREAD = 0.1  # of the channels' mean spread, so that a near-dead one is not blown up
_TINY = 1e-6  # keeps a logarithm or a division finite


class Block(nn.Module):
    """Attention, then a small network applied to each token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.dropout = config.dropout
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.up = nn.Linear(width, _MLP_RATIO * width)
        self.down = nn.Linear(_MLP_RATIO * width, width)

    def forward(self, x: Tensor, barred: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """`barred` is -inf where a token may not look. `past` is cached keys and values."""
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1))
        qkv = qkv.permute(2, 0, 3, 1, 4)  # (3, B, heads, T, D / heads)
        query, key_value = qkv.split([1, 2])
        if past is not None:
            key_value = torch.cat([past, key_value], dim=3)
        key, value = key_value.unbind()

        # softmax(Q K' / sqrt(d)) V
        query = query.squeeze(0) * key.shape[3] ** -0.5
        scores = query @ key.mT + barred.to(key.dtype)  # (B, heads, T, T)
        attended = scores.softmax(3) @ value
        attended = self.mix(attended.transpose(1, 2).flatten(2))
        x = x + F.dropout(attended, self.dropout, self.training)

        hidden = F.relu(self.up(self.norm2(x)))
        x = x + F.dropout(self.down(hidden), self.dropout, self.training)
        return x, key_value


class Transformer(nn.Module):
    def __init__(self, config: Config, words: Tensor, codes: Tensor, feature_size: int) -> None:
        """`words` and `codes`, both (V, D), are BERT's embeddings and the centroids, by `pca`."""
        super().__init__()
        self.config = config
        width = config.width
        scale = width**-0.5  # gives a vector of variance 1 the norm 1

        # What a token is ...
        self.words = nn.Parameter(scale * words)
        self.codes = nn.Buffer(scale * codes)  # a visual token enters as its frozen centroid
        self.read_code = nn.Linear(width, width)
        self.standardise = _Standardise(feature_size) if config.standardise == "yes" else None
        self.read_feature = nn.Linear(feature_size, width)
        self.read_caption = nn.Linear(width, width)
        self.masked_word = _embedding(width)
        self.masked_cell = _embedding(width)
        # ... and where it is. Positions restart in each caption; a segment tells captions apart.
        self.position = _embedding(config.length + 1, width)
        self.segment = _embedding(CAPTIONS, 1, width)
        self.row = nn.Parameter(_random_walk(GRID, width)[:, None])
        self.column = nn.Parameter(_random_walk(GRID, width))

        self.norm_in = nn.LayerNorm(width)
        self.norm_out = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))

        # Each output layer starts from its tokens' own vectors, so like tokens get like logits.
        self.word_bias = nn.Parameter(torch.zeros(len(words)))
        self.predict_cell = nn.Linear(width, len(codes))
        self.predict_cell.weight.data.copy_(self.codes)
        self.lengths = [config.length]  # it predicts the padding, so every caption starts this long

    def predict_words(self, features: Tensor, text: Tensor, whole: Tensor | None = None) -> Tensor:
        """Captioning: features (B, 64, F) and captions (B, N, L) -> the masked words' logits."""
        if whole is not None:
            return predict_five_at_once(self, features, text, whole)
        return self.word_logits(self.read_captions(features, text), text == MASK)

    def read_captions(self, features: Tensor, text: Tensor) -> Tensor:
        photo = self.embed_features(features)
        captions = self.embed_captions(text)
        parts = [photo, *captions.unbind(1)]
        shown = F.pad(has_words(text), (1, 0), value=True)
        outputs = self.trunk(parts, shown, text)
        return torch.stack(outputs[1:], dim=1)  # (B, N, 1 + L, D)

    def predict_cells(self, cells: Tensor, text: Tensor) -> Tensor:
        """Painting: visual tokens (B, 64) and captions (B, N, L) -> the masked cells' logits."""
        captions = self.embed_captions(text)
        picture = self.embed_cells(cells)
        parts = [*captions.unbind(1), picture]
        shown = F.pad(has_words(text), (0, 1), value=True)
        outputs = self.trunk(parts, shown)
        return self.cell_logits(outputs[-1], cells)

    def trunk(
        self, parts: list[Tensor], shown: Tensor, writing: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """What both directions share: the parts, each (B, any, D), go through as one sequence."""
        sizes = [part.shape[1] for part in parts]
        barred = self.attention_mask(sizes, shown, writing)
        x = self.norm_in(torch.cat(parts, dim=1))  # (B, T, D)
        for block in self.blocks:
            x, _ = block(x, barred, None)
        return x.split(sizes, dim=1)

    def attention_mask(
        self, sizes: list[int], shown: Tensor, writing: Tensor | None = None, start: int = 0
    ) -> Tensor:
        """Where a token may look, (B, 1, T, T): at its own part and those `shown`, (B, parts).

        `writing` is the text, in captioning. The paper's attention is "full"; see one_way.py.
        """
        part = torch.repeat_interleave(torch.tensor(sizes)).to(shown.device)  # (T,)
        looking = part[start:, None]
        visible = shown[:, None, part]
        if self.config.attention != "full":
            visible = visible & (part < looking)
        allowed = visible | (part == looking)
        barred = torch.where(allowed[:, None], 0.0, -torch.inf)
        if self.config.attention == "causal" and writing is not None:
            barred = no_looking_ahead(barred, writing, start)
        return barred

    def word_logits(self, x: Tensor, masked: Tensor) -> Tensor:
        # A caption's place 0 is its [SEP]. Causal attention reads a word from the place before it.
        places = x[:, :, :-1] if self.config.attention == "causal" else x[:, :, 1:]
        return F.linear(self.norm_out(places[masked]), self.words, self.word_bias)

    def cell_logits(self, x: Tensor, cells: Tensor) -> Tensor:
        masked = x[cells == MASK]  # (M, D)
        return self.predict_cell(self.norm_out(masked))

    def embed_captions(self, text: Tensor, first: int = 0) -> Tensor:
        """(B, N, L) -> (B, N, 1 + L, D): each caption after a [SEP], numbered from `first`."""
        text = F.pad(text, (1, 0), value=SEP)
        x = F.embedding(text.clamp(min=0), self.words)
        x = torch.where(text[..., None] <= MASK, self.masked_word, x)
        x = x + _bag_of_words(self, x, text)
        return x + self.position + self.segment[first : first + text.shape[1]]

    def embed_cells(self, cells: Tensor) -> Tensor:
        """Visual tokens (B, 64) -> (B, 64, D)."""
        x = F.normalize(self.read_code(self.codes[cells]), dim=2)
        x = torch.where(cells[..., None] == MASK, self.masked_cell, x)
        return x + self._places()

    def embed_features(self, features: Tensor) -> Tensor:
        """Grid features (B, 64, F) -> (B, 1 + 64, D): the whole photo, then each cell."""
        features, places = _photo_as_shown(self, features, self._places())
        x = F.normalize(self.read_feature(features), dim=2)
        return x + places

    def _places(self) -> Tensor:
        return (self.row + self.column).flatten(0, 1)  # (64, D)

    def embed_text(self, text: Tensor) -> Tensor:
        """Captions (B, N, L) -> (B, N * (1 + L), D), joined."""
        return self.embed_captions(text).flatten(1, 2)

    def forward(
        self,
        image: Tensor,
        text: Tensor,
        cache: "Cache | KVCache | None" = None,
        task: str | None = None,
        **whole: Tensor,
    ) -> Tensor:
        """Both entry points behind one call, which is what PyTorch's wrappers need."""
        task, model = _as_release_called(self, image, cache, task)
        if task == "next words":
            return predict_next_words(self, image, text)
        predict: Model = model.predict_words if task == "i2t" else model.predict_cells
        return predict(image, text, **whole)


def _embedding(*shape: int) -> nn.Parameter:
    return nn.Parameter(_PLACE_NORM * shape[-1] ** -0.5 * torch.randn(shape))


def has_words(text: Tensor) -> Tensor:
    """(B, N, L) -> (B, N). A photo with fewer than N captions has some that are all padding."""
    return (text != PAD).any(2)


def _random_walk(length: int, width: int) -> Tensor:
    """Vectors for the rows or columns of the grid, such that neighbours start alike."""
    walk = torch.randn(length, width).cumsum(0)
    return width**-0.5 * (walk - walk.mean(0)) / walk.std(0)


def _bag_of_words(model: Transformer, x: Tensor, text: Tensor) -> Tensor:
    """Each caption's words in sum, which every token of that caption is told.

    Without it, a small model takes many times longer to learn that "red" belongs with the
    "top left" of its own caption.
    """
    is_word = text >= len(SPECIAL)
    words = x * is_word[..., None]
    if model.config.attention == "causal":  # only the words so far
        return F.normalize(model.read_caption(words.cumsum(2)), dim=3)
    total = words.sum(2, keepdim=True)
    return F.normalize(model.read_caption(total), dim=3)


def _with_pooled(features: Tensor) -> Tensor:
    """(B, 1 + 64, F): a token for the whole photo, then the cells. SigLIP brings its own."""
    if features.shape[1] > CELLS:
        return features
    return torch.cat([features.mean(1, keepdim=True), features], dim=1)


class _Standardise(nn.Module):
    """Each channel less its mean over photos, and over its spread.

    Most of a backbone's vector is the same in every cell, and drowns what tells cells apart.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(1 + CELLS, channels))
        self.spread = nn.Buffer(torch.ones(1 + CELLS, channels))

    def fit(self, features: Tensor) -> None:
        """The cells share their figures, and the pooled token has its own."""
        features = _with_pooled(features)
        for rows in (slice(0, 1), slice(1, None)):
            spread, mean = torch.std_mean(features[:, rows].flatten(0, 1), dim=0, correction=0)
            self.mean[rows] = mean
            self.spread[rows] = spread + _LEAST_SPREAD * spread.mean() + _TINY

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread


def _photo_as_shown(model: Transformer, features: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """Put a pooled token, which has no place, before the cells. In training, hide much of both."""
    features = _with_pooled(features)
    if model.standardise:
        features = model.standardise(features)
    pooled, cells = features.split([1, CELLS], dim=1)
    if model.training:  # some of the cells teach nearly as much as all of them, at less cost
        seen = torch.randperm(CELLS, device=features.device)[: model.config.seen_cells]
        cells = cells[:, seen]
        places = places[seen]
    x = F.layer_norm(torch.cat([pooled, cells], dim=1), features.shape[-1:])
    # The same channels go in every cell, against learning the photo by heart.
    kept = F.dropout(torch.ones_like(pooled), model.config.feature_dropout, model.training)
    return x * kept, F.pad(places, (0, 0, 1, 0))


def _as_release_called(
    model: Transformer, image: Tensor, cache: "Cache | KVCache | None", task: str | None
) -> tuple[str, Transformer | KVCache]:
    """Release 0.1 named no task, and its cache was a list."""
    task = task or ("i2t" if image.is_floating_point() else "t2i")
    if isinstance(cache, list):
        cache = KVCache(model, cache)
    return task, cache or model


Cache = list[Tensor]
