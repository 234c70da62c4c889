"""One Transformer for both directions, and the losses that train it.

    captioning   [ photo's grid features | caption [SEP] ... caption [SEP] ]   fill in masked words
    painting     [ its visual tokens     | caption [SEP] ... caption [SEP] ]   fill in masked cells

Every token attends to every other. Shapes: B photos, N captions of L tokens, T tokens in a
sequence, D width, F features in a cell, M masked tokens, V words or visual tokens to choose from.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import CAPTIONS, GRID, MASK, PAD, SEP, SPECIAL, UNK, Config


class Transformer(nn.Module):
    def __init__(self, config: Config, tokens: int = 0, clusters: int = 0) -> None:
        """A dataset's two vocabularies may have other sizes than the config asks for."""
        super().__init__()
        tokens = tokens or len(SPECIAL) + config.words
        clusters = clusters or config.clusters
        width = config.width
        self.feature_dropout = config.feature_dropout
        self.side = math.isqrt(config.seen_cells)  # of the grid that captioning reads
        self.lengths = nn.Buffer(torch.arange(config.length, 0, -1))  # of captions, best first

        # What a token is ...
        self.words = nn.Parameter(torch.randn(tokens, width) / width**0.5)
        self.codes = nn.Buffer(torch.randn(clusters, width) / width**0.5)  # frozen centroids
        self.read_code = nn.Linear(width, width)
        pooled = config.backbone == "siglip"  # which has one more token, for the whole photo
        self.standardise = Standardise(pooled + self.side**2, config.feature_size)
        self.read_feature = nn.Linear(config.feature_size, width)
        self.masked_word = _embedding(width)
        self.masked_cell = _embedding(width)
        # ... and where it is. Positions restart in each caption; a segment tells captions apart.
        self.position = _embedding(config.length + 1, width)
        self.segment = _embedding(CAPTIONS + 1, width)
        self.row = _embedding(GRID, width)
        self.column = _embedding(GRID, width)

        self.norm_in = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm_out = nn.LayerNorm(width)
        self.word_bias = nn.Parameter(torch.zeros(tokens))
        self.predict_cell = nn.Linear(width, clusters)

    def forward(self, task: str, image: Tensor, text: Tensor) -> Tensor:
        """The masked tokens' logits, (M, V). "i2t" is captioning, and "t2i" is painting."""
        if task == "i2t":
            return self.predict_words(self.embed_features(image), text)
        return self.predict_cells(image, text)

    def predict_words(self, photo: Tensor, text: Tensor) -> Tensor:
        """Captioning: an embedded photo and captions (B, N, L) -> the masked words' logits."""
        _, x, words = self.attend(photo, text)
        masked = self.norm_out(x[words == MASK])  # (M, D)
        return F.linear(masked, self.words, self.word_bias).float()

    def predict_cells(self, cells: Tensor, text: Tensor) -> Tensor:
        """Painting: visual tokens (B, 64) and captions (B, N, L) -> the masked cells' logits."""
        x, _, _ = self.attend(self.embed_cells(cells), text)
        masked = self.norm_out(x[cells == MASK])  # (M, D)
        return self.predict_cell(masked).float()

    def attend(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What both directions share: image and text go through the blocks as one sequence.

        Returns what becomes of the image and of the joined text, and that text's ids.
        """
        words, position, segment = join(text)
        x = torch.cat([image, self.embed_text(words, position, segment)], dim=1)  # (B, T, D)
        x = self.norm_in(x)
        is_padding = F.pad(words == PAD, (image.shape[1], 0))  # (B, T)
        attention_mask = torch.where(is_padding[:, None, None], -math.inf, 0.0)
        for block in self.blocks:
            x = block(x, attention_mask)
        return x[:, : image.shape[1]], x[:, image.shape[1] :], words

    def embed_text(self, words: Tensor, position: Tensor, segment: Tensor) -> Tensor:
        """Joined captions (B, any) -> (B, any, D)."""
        x = F.embedding(words.clamp(min=0), self.words)
        x = torch.where(words[..., None] == MASK, self.masked_word, x)
        x = x + caption_sums(x, words, segment)  # not in the paper
        return x + F.embedding(position, self.position) + F.embedding(segment, self.segment)

    def embed_cells(self, cells: Tensor) -> Tensor:
        """Visual tokens (B, 64) -> (B, 64, D)."""
        x = F.normalize(self.read_code(self.codes[cells]), dim=2)
        x = torch.where(cells[..., None] == MASK, self.masked_cell, x)
        return x + self.grid_positions(GRID)

    def embed_features(self, features: Tensor) -> Tensor:
        """Grid features (B, 64, F) -> (B, seen cells, D)."""
        # Not in the paper: a coarser grid, standardising, and dropout of whole channels.
        x = self.standardise(coarser(features.float(), self.side))
        x = x * F.dropout(torch.ones_like(x[:, :1]), self.feature_dropout, self.training)
        x = F.normalize(self.read_feature(x), dim=2)
        positions = self.grid_positions(self.side)
        pooled = x.shape[1] - len(positions)  # a token for the whole photo has no position
        return x + F.pad(positions, (0, 0, pooled, 0))

    def grid_positions(self, side: int) -> Tensor:
        """Where each cell of a side x side grid is, by its row and its column: (side * side, D)."""
        lines = torch.arange(side, device=self.row.device) * GRID // side
        return (self.row[lines, None] + self.column[lines]).flatten(0, 1)

    @torch.no_grad()
    def start_from(self, embeddings: Tensor, centroids: Tensor) -> None:
        """Words start from BERT's embeddings, and visual tokens from their centroids."""
        width = self.words.shape[1]
        self.words[:] = pca(embeddings, width) / width**0.5
        self.codes[:] = pca(centroids, width) / width**0.5
        self.predict_cell.weight[:] = self.codes  # so that similar tokens get similar logits


class Block(nn.Module):
    """Attention, then a small network applied to each token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout_rate = config.dropout
        self.nearness = RelativePositionBias(config.heads)  # not in the paper; runs store this name

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        """`attention_mask` is -inf at the tokens that none may look at."""
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, T, D / heads)

        # softmax(Q K' / sqrt(d)) V
        scores = (query / math.sqrt(key.shape[3])) @ key.mT  # (B, heads, T, T)
        bias = self.nearness(x.shape[1]).to(scores.dtype) + attention_mask.to(scores.dtype)
        attended = (scores + bias).softmax(3) @ value
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))

        hidden = F.gelu(self.up(self.norm2(x)))
        return x + self.dropout(self.down(hidden))

    def dropout(self, x: Tensor) -> Tensor:
        """A batch shares one mask. On a CPU, one for each photo would take a seventh of a step."""
        return x * F.dropout(torch.ones_like(x[0]), self.dropout_rate, self.training)


def join(text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Captions (B, N, L) -> one row of tokens, with each one's position and segment: (B, T).

    Each caption ends in [SEP], and the padding moves to the end of the row. Segments count back
    from the last caption, so the one that is being written always has the same.
    """
    has_words = (text != PAD).any(2, keepdim=True)  # a photo may have fewer than N captions
    tokens = torch.cat([text, torch.where(has_words, SEP, PAD)], dim=2)  # (B, N, L + 1)
    is_token = tokens != PAD
    position = (is_token.cumsum(2) - 1).clamp(min=0)
    segment = has_words.flip(1).cumsum(1).flip(1).expand_as(tokens)

    longest = int(is_token.sum((1, 2)).max())
    order = is_token.flatten(1).int().argsort(dim=1, descending=True, stable=True)[:, :longest]
    tokens, position, segment = (x.flatten(1).gather(1, order) for x in (tokens, position, segment))
    return tokens, position, segment


def random_mask(maskable: Tensor, at_least: float = 0.0, skew: float = 1.0) -> Tensor:
    """Choose what to mask: in each row a ratio drawn from U[0, 1], at least one token.

    Decoding starts fully masked and ends unmasked, so training must see every ratio between.
    A `skew` above 1 favours large ratios.
    """
    uniform = torch.rand(len(maskable), 1, device=maskable.device)
    ratio = (uniform ** (1 / skew)).clamp(min=at_least)
    count = (ratio * maskable.sum(1, keepdim=True)).ceil().clamp(min=1)  # (B, 1)
    noise = torch.rand(maskable.shape, device=maskable.device).masked_fill(~maskable, math.inf)
    rank = noise.argsort(dim=1).argsort(dim=1)
    return (rank < count) & maskable  # (B, L), True where masked


def unlikelihood(logits: Tensor, used: Tensor, counted: Tensor) -> Tensor:
    """-sum_c w_c log(1 - p(c)), averaged over the M predictions (Welleck et al. 2019).

    `used` (M, any) lists word ids, and `counted` says which of its entries apply. A word that was
    used twice is listed twice, which is its weight w_c.
    """
    p = logits.softmax(1).gather(1, used)  # (M, any)
    return -(counted * torch.log(1 - p + 1e-6)).sum() / max(1, len(p))


_NO_HISTORY = 0.5  # the ratio of steps that train a first caption, which are the cheapest


def captioning_losses(
    model: nn.Module, features: Tensor, text: Tensor, config: Config
) -> dict[str, Tensor]:
    """Likelihood of a caption's masked words, given the photo and the history; and unlikelihood.

    `text` (B, N, L) is shuffled. Its first caption is written, and some others are the history.
    """
    is_first = config.history_ratio == 0 or torch.rand(()) < _NO_HISTORY
    earlier = 0 if is_first else int(torch.randint(1, CAPTIONS, ()))
    history = text[:, 1 : 1 + earlier]
    caption = text[:, 0]  # (B, L)
    masked = random_mask(caption != PAD, at_least=0.1)  # as the authors do; never the padding
    shown = torch.cat([history, caption.masked_fill(masked, MASK)[:, None]], dim=1)
    logits = model("i2t", features, shown)  # (M, V)
    targets = caption[masked]  # (M,)

    nll = F.cross_entropy(logits, targets, reduction="none", label_smoothing=config.smoothing)
    is_known = targets != UNK
    losses = {"caption": (nll * is_known).sum() / is_known.sum().clamp(min=1)}
    if config.unlikelihood:  # a masked word's negatives are all the words that it can see
        photo, _ = masked.nonzero(as_tuple=True)  # each masked word's row in the batch
        used = shown.flatten(1)[photo].clamp(min=PAD)  # (M, any)
        counted = (used >= len(SPECIAL)) & (used != targets[:, None])
        losses["unlikelihood"] = config.unlikelihood * unlikelihood(logits, used, counted)
    return losses


_UNPROMPTED = 0.1  # the ratio of paintings that train with no caption, which guidance needs
_CELL_SKEW = 3.0  # a cell whose neighbours show is guessed without the text, and teaches little


def painting_losses(
    model: nn.Module, cells: Tensor, text: Tensor, config: Config
) -> dict[str, Tensor]:
    """Likelihood of a picture's masked visual tokens, given its captions."""
    # Not in the paper: any number of captions, or none, so that one model takes every prompt.
    count = int(torch.randint(1, config.prompt_captions + 1, ()))
    unprompted = torch.rand(len(text), 1, 1, device=text.device) < _UNPROMPTED
    prompt = text[:, :count].masked_fill(unprompted, PAD)

    masked = random_mask(cells != MASK, skew=_CELL_SKEW)  # the paper's is 1
    logits = model("t2i", cells.masked_fill(masked, MASK), prompt)  # (M, V)
    return {"paint": F.cross_entropy(logits, cells[masked], label_smoothing=config.smoothing)}


# ---- The paper ends here. The rest lets a small model learn in minutes. ----


def caption_sums(x: Tensor, words: Tensor, segment: Tensor) -> Tensor:
    """Tell each token which words its own caption has, by their sum: (B, T, D).

    Without it, a small model does not learn that "red" belongs with the "top left" of its caption.
    """
    is_in_caption = segment[:, :, None] == segment[:, None]  # (B, T, T)
    is_word = words[:, None] >= len(SPECIAL)
    return F.normalize((is_in_caption & is_word).to(x.dtype) @ x, dim=2)


class RelativePositionBias(nn.Module):
    """A learned bias on attention scores, by head and distance (Raffel et al. 2020).

    From positions alone, it takes long to learn which word is next, or which cell is above.
    """

    reach = GRID + 2  # a cell's neighbours are up to GRID + 1 away; all beyond are alike
    gain = 10  # a bias must grow to several logits, by steps of one learning rate

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.liking = nn.Parameter(torch.zeros(heads, 2 * self.reach + 1))  # runs store this name

    def forward(self, tokens: int) -> Tensor:
        """(heads, T, T)."""
        position = torch.arange(tokens, device=self.liking.device)
        offset = (position[:, None] - position).clamp(-self.reach, self.reach)
        return self.gain * self.liking[:, offset + self.reach]


class Standardise(nn.Module):
    """Each feature less its mean over photos, and over its standard deviation.

    Most of a backbone's vector is the same in every photo, and drowns what tells them apart.
    """

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(shape))
        self.spread = nn.Buffer(torch.ones(shape))  # runs store this name

    def fit(self, features: Tensor) -> None:
        std, self.mean[:] = torch.std_mean(features, dim=0, correction=0)
        self.spread[:] = std + 0.1 * std.mean() + 1e-6  # so a near-dead channel is not blown up

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread


def coarser(features: Tensor, side: int) -> Tensor:
    """Average a square grid of cells down to side x side. SigLIP's pooled token is kept."""
    given = math.isqrt(features.shape[1])
    pooled, cells = features.tensor_split([-(given**2)], dim=1)
    grid = cells.mT.unflatten(2, (given, given))  # (B, F, given, given)
    cells = F.adaptive_avg_pool2d(grid, side).flatten(2).mT
    return torch.cat([pooled, cells], dim=1)


def pca(vectors: Tensor, width: int) -> Tensor:
    """Project (V, any) on its `width` main directions, which keeps neighbours near. Variance 1."""
    centred = vectors - vectors.mean(0)
    directions = torch.linalg.svd(centred, full_matrices=False).Vh[:width]
    projected = F.pad(centred @ directions.T, (0, width - len(directions)))
    return projected / projected.std().clamp(min=1e-6)


def _embedding(*shape: int) -> nn.Parameter:
    """A random vector of norm 0.7, so that a position counts for less than a word, of norm 1."""
    return nn.Parameter(0.7 * torch.randn(shape) / shape[-1] ** 0.5)
