"""One Transformer for both directions, and the losses that train it.

    captioning   [ photo's grid features | caption 1 | caption 2 ... ]   fill in the masked words
    painting     [ caption 1 | caption 2 ... | picture's visual tokens ]  fill in the masked cells

Shapes: B photos, N captions of L tokens, T tokens in a sequence, D width, M masked tokens, and
V words or visual tokens to choose from.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import CAPTIONS, CELLS, GRID, Config
from text import MASK, PAD, SEP, SPECIAL, UNK

Cache = list[Tensor]  # for each layer, the keys and values of the finished parts: (2, B, heads, T, D / heads)


class Block(nn.Module):
    """Attention, then a small network applied to each token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads, self.dropout = config.width, config.heads, config.dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, barred: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key_value = qkv.split([1, 2])  # (1 and 2, B, heads, T, D / heads)
        if past is not None:
            key_value = torch.cat([past, key_value], dim=3)
        key, value = key_value.unbind()
        # softmax(Q K' / sqrt(d)) V. Written out, it also trains faster on a CPU than PyTorch's fused kernel.
        seen = ((query.squeeze(0) * key.shape[3] ** -0.5) @ key.mT + barred.to(key.dtype)).softmax(3) @ value
        x = x + F.dropout(self.mix(seen.transpose(1, 2).flatten(2)), self.dropout, self.training)
        x = x + F.dropout(self.down(F.relu(self.up(self.norm2(x)))), self.dropout, self.training)
        return x, key_value


class Transformer(nn.Module):
    def __init__(self, config: Config, words: Tensor, codes: Tensor, feature_size: int) -> None:
        """`words` and `codes`, both (V, D), are BERT's embeddings and the k-means centroids, by `reduce`."""
        super().__init__()
        self.config, width = config, config.width
        scale = width**-0.5

        def table(*shape: int) -> nn.Parameter:
            return nn.Parameter(0.7 * scale * torch.randn(*shape, width))

        def line(length: int) -> Tensor:
            """A random walk, so that neighbouring places start with similar vectors."""
            walk = torch.randn(length, width).cumsum(0)
            return scale * (walk - walk.mean(0)) / walk.std(0)

        # What a token is ...
        self.words = nn.Parameter(scale * words)
        self.codes = nn.Buffer(scale * codes)  # a visual token enters as its frozen centroid
        self.read_code, self.read_feature = nn.Linear(width, width), nn.Linear(feature_size, width)
        self.read_caption = nn.Linear(width, width)
        self.masked_word, self.masked_cell = table(), table()
        # ... and where it is. Positions restart in each caption, and a segment tells captions apart.
        self.position, self.segment = table(config.length + 1), table(CAPTIONS, 1)
        self.row, self.column = nn.Parameter(line(GRID)[:, None]), nn.Parameter(line(GRID))

        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.word_bias = nn.Parameter(torch.zeros(len(words)))  # words are predicted with their own embeddings
        self.predict_cell = nn.Linear(width, len(codes))
        self.predict_cell.weight.data.copy_(self.codes)  # so that similar cells start with similar logits

    def embed_text(self, text: Tensor) -> Tensor:
        """(B, N, L) -> (B, N * (1 + L), D): the captions joined, each after a [SEP]."""
        text = F.pad(text, (1, 0), value=SEP)
        x = torch.where(text[..., None] == MASK, self.masked_word, F.embedding(text.clamp(min=0), self.words))
        # Every token is told its caption's words in sum. Without that, a small model takes many times
        # longer to learn that "red" belongs with the "top left" of its own caption.
        gist = self.read_caption((x * (text >= len(SPECIAL))[..., None]).sum(2, keepdim=True))  # (B, N, 1, D)
        return (x + F.normalize(gist, dim=3) + self.position + self.segment[: text.shape[1]]).flatten(1, 2)

    def embed_cells(self, cells: Tensor) -> Tensor:
        """(B, 64) visual tokens -> (B, 64, D)."""
        x = F.normalize(self.read_code(self.codes[cells]), dim=2)
        return torch.where(cells[..., None] == MASK, self.masked_cell, x) + (self.row + self.column).flatten(0, 1)

    def embed_features(self, features: Tensor) -> Tensor:
        """(B, 64, F) -> (B, 1 + 64, D): the mean of the cells, which sums up the photo, then each cell."""
        mean, places = features.mean(1, keepdim=True), (self.row + self.column).flatten(0, 1)
        if self.training:  # some of the cells teach nearly as much as all of them, at less cost
            keep = torch.randperm(CELLS, device=features.device)[: self.config.seen_cells]
            features, places = features[:, keep], places[keep]
        x = F.layer_norm(torch.cat([mean, features], dim=1), features.shape[-1:])
        x = self.read_feature(x * F.dropout(torch.ones_like(mean), self.config.feature_dropout, self.training))
        return F.normalize(x, dim=2) + F.pad(places, (0, 0, 1, 0))

    def forward(self, image: Tensor, text: Tensor, cache: Cache | None = None) -> Tensor:
        """Predict every masked token: logits (M, V).

        `image` is grid features (B, 64, F) to caption, or visual tokens (B, 64) to paint. `text` is (B, N, L).
        With one-way attention, `cache` keeps every part but the last for the next call, which skips them.
        """
        painting, skip = image.dim() == 2, cache[0].shape[3] if cache else 0  # tokens that the cache holds
        captions, span = text.shape[1], text.shape[2] + 1
        part = torch.arange(captions * span, device=text.device) // span  # (T,): the caption a token is in
        present = (text != PAD).any(2)[:, part]  # (B, T): False in a caption that is all padding
        x = self.embed_text(text)
        if painting:
            x = torch.cat([x, self.embed_cells(image)], dim=1)[:, skip:]
            part, present = F.pad(part, (0, CELLS), value=captions), F.pad(present, (0, CELLS), value=True)
            masked = image == MASK
        else:
            cells = 1 + (self.config.seen_cells if self.training else CELLS)
            x = x[:, skip - cells :] if skip else torch.cat([self.embed_features(image), x], dim=1)
            part, present = F.pad(part, (cells, 0), value=-1), F.pad(present, (cells, 0), value=True)
            masked = F.pad(text == MASK, (1, 0)).flatten(1)[:, -x.shape[1] :]

        # Who may look at whom, (B, T, T). One-way attention hides each part from the parts before it.
        allowed = present[:, None] | (part == part[skip:, None])
        if self.config.attention == "one-way":
            allowed = allowed & (part <= part[skip:, None])

        barred = torch.where(allowed[:, None], 0.0, -torch.inf)  # added to the attention scores
        x, finished = self.norm_in(x), []
        for layer, block in enumerate(self.blocks):
            x, key_value = block(x, barred, cache[layer] if cache else None)
            finished.append(key_value[:, :, :, : -(CELLS if painting else span)])
        if cache is not None and self.config.attention == "one-way":
            cache[:] = finished

        x = self.norm_out(x[:, -masked.shape[1] :][masked])
        return self.predict_cell(x) if painting else F.linear(x, self.words, self.word_bias)


def reduce(vectors: Tensor, width: int) -> Tensor:
    """Project (V, any width) on its `width` main directions, which keeps neighbours near. Variance 1."""
    centred = vectors - vectors.mean(0)
    projected = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:width].T
    projected = F.pad(projected, (0, width - projected.shape[1]))
    return projected / projected.std().clamp(min=1e-6)


def random_mask(tokens: Tensor, at_least: float = 0.0) -> Tensor:
    """Choose what to hide: in each row a share drawn from U[0, 1], and never nothing. True where hidden.

    Decoding starts fully masked and ends unmasked, so training must see every share between.
    """
    share = torch.rand(*tokens.shape[:-1], 1, device=tokens.device).clamp(min=at_least)
    order = torch.rand(tokens.shape, device=tokens.device).argsort(dim=-1)
    return order < (share * tokens.shape[-1]).ceil().clamp(min=1)


def unlikelihood(logits: Tensor, used: Tensor, counted: Tensor) -> Tensor:
    """-sum_c w_c log(1 - p(c)), averaged over the M predictions (Welleck et al. 2019).

    `used` (M, any) lists word ids, and `counted` says which entries apply. A word listed twice
    counts twice, so its weight w_c is the number of times that it was used.
    """
    p = logits.softmax(1).gather(1, used)
    return -(counted * torch.log(1 - p + 1e-6)).sum(1).mean()  # the 1e-6 keeps it finite as p -> 1


def caption_losses(model: nn.Module, features: Tensor, text: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Likelihood of masked words given the photo and the earlier captions, and unlikelihood of used words."""
    order = torch.arange(text.shape[1], device=text.device)[:, None]  # (N, 1)
    present = (text != PAD).any(2, keepdim=True)  # (B, N, 1)
    hidden = random_mask(text, at_least=0.1) & present
    # One-way attention cannot see later captions, so one pass trains all five. The paper's can,
    # so it trains one caption, picked at random, and the later ones are taken out.
    if config.attention == "full":
        picked = (torch.rand(len(text), 1, 1, device=text.device) * present.sum(1, keepdim=True)).long()
        text, hidden = text.masked_fill(order > picked, PAD), hidden & (order == picked)
    logits, targets = model(features, text.masked_fill(hidden, MASK)).float(), text[hidden]
    likelihood = F.cross_entropy(logits, targets, ignore_index=UNK, label_smoothing=config.smoothing)

    # Used words: those on view in this caption and the earlier ones. Its hidden words are not used yet:
    # to count them would teach the model to avoid exactly the words that fit the photo.
    photo, caption, _ = hidden.nonzero(as_tuple=True)
    used, counted = text[photo], (order <= caption[:, None, None]) & ~hidden[photo]  # (M, N, L)
    # Ids go by frequency. Padding is spared too, or the loss would fight the end of a caption.
    counted &= (used != targets[:, None, None]) & (used >= len(SPECIAL) + config.spared_words)
    return likelihood, unlikelihood(logits, used.flatten(1), counted.flatten(1))


def paint_loss(model: nn.Module, cells: Tensor, text: Tensor, config: Config) -> Tensor:
    """Likelihood of masked visual tokens given one to five captions, or sometimes none."""
    text = text[:, : int(torch.randint(1, config.prompt_captions + 1, ()))]
    text = text.masked_fill(torch.rand(len(text), 1, 1, device=text.device) < 0.1, PAD)  # for guidance
    hidden = random_mask(cells)
    logits = model(cells.masked_fill(hidden, MASK), text).float()
    return F.cross_entropy(logits, cells[hidden], label_smoothing=config.smoothing)
