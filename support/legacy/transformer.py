"""The Transformer of formats 1 and 2. Shapes are named as in model.py.

A sequence has parts: the photo, each caption, the picture. Its attention is one of three:
    full      every token looks at every other
    one-way   a part looks at itself and at the parts before it
    causal    as one-way, and a word that is being written looks only at the words before it
"""

from config import CAPTIONS, CELLS, GRID, MASK, PAD, SEP, SPECIAL, Config

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Standardise

_MLP_RATIO = 4  # as in BERT


class Transformer(nn.Module):
    def __init__(
        self, config: Config, old: dict, tokens: int, clusters: int, feature_size: int
    ) -> None:
        """`old` holds the settings that Config lacks. The weights are to be loaded."""
        super().__init__()
        self.attention = old["attention"]
        self.lengths = [config.length]  # it predicts the padding, so every caption starts this long
        width = config.width
        self.words = _zeros(tokens, width)
        self.codes = _zeros(clusters, width)
        self.read_code = nn.Linear(width, width)
        features = torch.zeros(1, 1 + CELLS, feature_size)
        self.standardise = Standardise(features) if old["standardise"] == "yes" else nn.Identity()
        self.read_feature = nn.Linear(feature_size, width)
        self.read_caption = nn.Linear(width, width)
        self.masked_word = _zeros(width)
        self.masked_cell = _zeros(width)
        self.position = _zeros(config.length + 1, width)
        self.segment = _zeros(CAPTIONS, 1, width)
        self.row = _zeros(GRID, 1, width)
        self.column = _zeros(GRID, width)
        self.norm_in = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.layers))
        self.norm_out = nn.LayerNorm(width)
        self.word_bias = _zeros(tokens)
        self.predict_cell = nn.Linear(width, clusters)

    def predict_words(self, features: Tensor, text: Tensor) -> Tensor:
        """Captioning: features (B, 64, F) and captions (B, N, L) -> the masked words' logits."""
        parts = [self._embed_features(features), *self._embed_captions(text).unbind(1)]
        is_present = F.pad((text != PAD).any(2), (1, 0), value=True)
        allowed = self._attention_mask(parts, is_present)
        if self.attention == "causal":
            allowed = allowed & ~_looks_ahead(text)
        x = self._attend(parts, allowed)[:, 1 + CELLS :]
        x = x.unflatten(1, (text.shape[1], -1))  # (B, N, 1 + L, D): each caption after its [SEP]
        # Causal attention reads a word from the position before it.
        x = x[:, :, :-1] if self.attention == "causal" else x[:, :, 1:]
        return F.linear(self.norm_out(x[text == MASK]), self.words, self.word_bias)

    def predict_cells(self, cells: Tensor, text: Tensor) -> Tensor:
        """Painting: visual tokens (B, 64) and captions (B, N, L) -> the masked cells' logits."""
        parts = [*self._embed_captions(text).unbind(1), self._embed_cells(cells)]
        is_present = F.pad((text != PAD).any(2), (0, 1), value=True)
        x = self._attend(parts, self._attention_mask(parts, is_present))[:, -CELLS:]
        return self.predict_cell(self.norm_out(x[cells == MASK]))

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

    def _embed_captions(self, text: Tensor) -> Tensor:
        """(B, N, L) -> (B, N, 1 + L, D). Each token is told the sum of its caption's words."""
        text = F.pad(text, (1, 0), value=SEP)[..., None]
        x = torch.where(text == MASK, self.masked_word, self.words[text[..., 0]])
        words = x * (text >= len(SPECIAL))
        sums = words.cumsum(2) if self.attention == "causal" else words.sum(2, keepdim=True)
        x = x + F.normalize(self.read_caption(sums), dim=3)
        return x + self.position + self.segment[: text.shape[1]]

    def _embed_cells(self, cells: Tensor) -> Tensor:
        x = F.normalize(self.read_code(self.codes[cells]), dim=2)
        x = torch.where(cells[..., None] == MASK, self.masked_cell, x)
        return x + (self.row + self.column).flatten(0, 1)

    def _embed_features(self, features: Tensor) -> Tensor:
        """(B, 64, F) -> (B, 1 + 64, D): the whole photo, which has no position, then each cell."""
        if features.shape[1] == CELLS:  # SigLIP brings its own token for the whole photo
            features = torch.cat([features.mean(1, keepdim=True), features], dim=1)
        x = F.layer_norm(self.standardise(features), features.shape[-1:])
        x = F.normalize(self.read_feature(x), dim=2)
        positions = (self.row + self.column).flatten(0, 1)
        return x + F.pad(positions, (0, 0, 1, 0))


class _Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.up = nn.Linear(width, _MLP_RATIO * width)
        self.down = nn.Linear(_MLP_RATIO * width, width)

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


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))
