"""model.py: the Transformer, the masking and the losses."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import model as ours
from config import CELLS, MASK, PAD, SEP, UNK, Config
from model import Block, Standardise, Transformer, captioning_losses, join, painting_losses

WORDS, CODES, WIDTH, LENGTH = 20, 10, 32, 6
CONFIG = Config(backbone="resnet18", photo_size=64, feature_dropout=0.0, unlikelihood=1.0)
CONFIG = replace(CONFIG, layers=2, width=WIDTH, heads=2, length=LENGTH)


def make(**settings):
    """A model, and for three photos their features, visual tokens and five captions."""
    config = replace(CONFIG, **settings)
    features = torch.randn(3, (config.backbone == "siglip") + CELLS, config.feature_size)
    cells, text = torch.randint(CODES, (3, CELLS)), torch.randint(3, WORDS, (3, 5, LENGTH))
    return Transformer(config, WORDS, CODES).eval(), features, cells, text


def captions(*rows):
    """One photo's captions, padded: (1, N, L)."""
    return torch.tensor([[row + [PAD] * (LENGTH - len(row)) for row in rows]])


def differs(a, b):
    """For each vector, whether it changed by more than rounding."""
    return (a - b).abs().amax(-1) > 1e-5


class Spy:
    """Stands in for the model in one loss. It keeps its inputs, and finds all tokens as likely."""

    def __init__(self, losses, text, image=None, **settings):
        self.losses = losses(self, image, text, replace(CONFIG, **settings))

    def __call__(self, task, image, text):
        self.image, self.text = image, text
        masks = int(((text if task == "i2t" else image) == MASK).sum())
        self.logits = torch.zeros(masks, WORDS, requires_grad=True)
        return self.logits


def caption_step(text, masked, **settings):
    """The spy of a step that has the whole history, and masks the places `masked`."""
    spies = (Spy(captioning_losses, text, **settings) for _ in range(5000))
    whole = (spy for spy in spies if spy.text.shape == text.shape)
    return next(s for s in whole if (s.text[0, -1] == MASK).nonzero()[:, 0].tolist() == masked)


def test_the_default_config_alone_makes_a_transformer_for_both_directions():
    model = Transformer(Config())
    assert model("i2t", torch.randn(1, CELLS, 2048), captions([3, MASK])).shape == (1, 3 + 2500)
    assert model("t2i", torch.full((1, CELLS), MASK), captions([3])).shape == (CELLS, 1024)


@pytest.mark.parametrize("task", ["i2t", "t2i"])
def test_image_and_text_attend_to_each_other(task):
    """After one block, a change to one token of either side has reached all of the other's."""
    model, features, cells, _ = make(layers=1)
    embed, image = (model.embed_features, features) if task == "i2t" else (model.embed_cells, cells)
    image, text = embed(image[:1]), captions([3, 5], [6])
    other_image = torch.cat([image[:, :-1], -image[:, -1:]], dim=1)
    of_image, of_text, _ = model.attend(image, text)
    assert differs(model.attend(image, captions([4, 5], [6]))[0], of_image).all()
    assert differs(model.attend(other_image, text)[1], of_text).all()


def test_a_masked_word_depends_on_the_photo_the_history_in_order_later_words_and_the_length():
    model, features, _, _ = make()
    first, second, own = [3, 4], [7], [5, MASK, 6]
    before = model("i2t", features[:1], captions(first, second, own))
    assert differs(model("i2t", features[1:2], captions(first, second, own)), before)
    histories = [(first[::-1], second, own), (second, first, own)]
    for text in [*histories, (first, second, [5, MASK, 9]), (first, second, [*own, MASK])]:
        assert differs(model("i2t", features[:1], captions(*text))[:1], before), text


def test_a_block_equals_pytorchs_own_encoder_layer():
    block = Block(CONFIG).eval()
    options = {"activation": "gelu", "batch_first": True, "norm_first": True}
    theirs = torch.nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, **options).eval()
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = block.qkv.parameters()
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = block.mix, block.up, block.down
    x, mask = torch.randn(3, 7, WIDTH), torch.zeros(3, 7)
    mask[1, 4:] = -math.inf
    assert_close(block(x, mask[:, None, None]), theirs(x, src_key_padding_mask=mask))


def test_captions_join_in_order_each_with_a_sep_and_the_padding_goes_last():
    text = torch.cat([captions([3, 4], [], [5, MASK, 6]), captions([7], [], [])])
    tokens, position, segment = join(text)
    assert tokens.tolist() == [[3, 4, SEP, 5, MASK, 6, SEP], [7, SEP, *[PAD] * 5]]
    assert position[0].tolist() == [0, 1, 2, 0, 1, 2, 3]  # they restart in each caption
    assert segment[0].tolist() == [2, 2, 2, 1, 1, 1, 1]  # they count back from the last


@pytest.mark.parametrize(("task", "rows"), [("i2t", [[3, 4], [MASK]]), ("t2i", [[3]]), ("t2i", [])])
def test_neither_empty_captions_nor_longer_neighbours_change_a_photos_logits(task, rows):
    model, features, cells, text = make()
    image = features if task == "i2t" else cells.index_fill(1, torch.arange(9), MASK)
    text[:1] = captions([], *rows, *[[]] * (4 - len(rows)))
    alone = model(task, image[:1], text[:1, 1 : 1 + len(rows)])
    assert_close(model(task, image, text)[: len(alone)], alone)


def test_a_masked_cell_and_a_feature_know_their_row_and_column():
    model, features, _, _ = make(seen_cells=CELLS)
    masked = model.embed_cells(torch.full((1, CELLS), MASK))
    for (x,) in (masked, model.embed_features(0 * features[:1])):
        assert_close(x[8] - x[0], model.row[1] - model.row[0])
        assert_close(x[1] - x[0], model.column[1] - model.column[0])
    assert model.grid_positions(2).equal(model.grid_positions(8)[[0, 4, 32, 36]])


@pytest.mark.parametrize(("backbone", "pooled"), [("resnet18", 0), ("siglip", 1)])
@pytest.mark.parametrize("seen", [1, 4, 16, 64])
def test_each_cell_goes_into_one_token_however_coarsely_the_photo_is_read(seen, backbone, pooled):
    model, features, _, _ = make(backbone=backbone, seen_cells=seen)
    changed = features[:1] + torch.eye(pooled + CELLS)[..., None]  # photo i differs in cell i
    reaches = differs(model.embed_features(changed), model.embed_features(features[:1]))
    assert (reaches.sum(1) == 1).all()
    assert reaches.sum(0).tolist() == [1] * pooled + [CELLS // seen] * seen


@pytest.mark.parametrize(
    ("options", "chances"),  # of 0 to 4 masks. A ratio below r has the probability r ** skew
    [({}, [0, 1, 1, 1, 1]), ({"at_least": 0.3}, [0, 0, 2, 1, 1]), ({"skew": 2}, [0, 1, 3, 5, 7])],
)
def test_the_masking_ratio_is_uniform_and_no_place_is_favoured(options, chances):
    maskable = torch.tensor([True, False, True, True, True])
    masked = ours.random_mask(maskable.expand(20_000, -1), **options)
    expected = torch.tensor(chances) / sum(chances)
    assert_close(masked.sum(1).bincount() / 20_000, expected, atol=0.012, rtol=0)
    by_place = masked[:, maskable].float().mean(0)
    assert by_place.max() - by_place.min() < 0.02 and not masked[:, 1].any()


def test_a_tenth_or_more_of_one_caption_is_masked_and_up_to_four_stand_whole_before_it():
    text = torch.randint(3, WORDS, (3, 5, 20)).index_fill(2, torch.arange(16, 20), PAD)
    steps = [Spy(captioning_losses, text).text for _ in range(100)]
    assert {shown.shape[1] - 1 for shown in steps} == {0, 1, 2, 3, 4}
    assert min((shown == MASK).sum((1, 2)).min() for shown in steps) == 2  # of 16 words
    for shown in steps:
        assert shown[:, :-1].equal(text[:, 1 : shown.shape[1]]) and not shown[..., 16:].any()
        assert shown[:, -1].equal(text[:, 0].masked_fill(shown[:, -1] == MASK, MASK))


def test_the_targets_are_the_masked_words_but_for_unknown_ones():
    spy = caption_step(captions([7, 8, UNK, 9]), [0, 2, 3])
    assert spy.losses["caption"].item() == pytest.approx(math.log(WORDS))
    spy.losses["caption"].backward()
    assert (spy.logits.grad < 0).nonzero().tolist() == [[0, 7], [2, 9]]  # (mask, word) that rise
    assert caption_step(captions([UNK, UNK]), [0]).losses["caption"] == 0  # and not NaN


def test_unlikelihood_of_a_case_worked_by_hand_and_it_is_finite_where_p_is_one():
    logits = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]).log()
    used = torch.tensor([[0, 0, 1, 2], [2, 0, 0, 0]])
    counted = torch.tensor([[True, True, True, False], [True, False, False, False]])
    expected = (-2 * math.log(0.5) - math.log(0.7) - math.log(0.2)) / 2
    assert ours.unlikelihood(logits, used, counted).item() == pytest.approx(expected, abs=1e-4)
    assert ours.unlikelihood(1000 * logits, used, counted).isfinite()


def negatives(spy):
    """Each mask's {word: w_c}. With all p = 1 / V, c's gradient is (w_c - mean w) / ((V - 1) M)."""
    (gradient,) = torch.autograd.grad(spy.losses["unlikelihood"], spy.logits)
    weights = (gradient - gradient.amin(1, keepdim=True)) * (WORDS - 1) * len(gradient)
    return [{c: w for c, w in enumerate(row) if w} for row in weights.round().int().tolist()]


def test_a_masks_negatives_are_the_history_and_the_visible_words_by_their_count():
    """Never its target, a special token, a word under another mask, or another photo's."""
    text = captions([3, 8, 9, 4, UNK], [3, 3, 8], [5, UNK])  # the targets will be 8 and 9
    assert negatives(caption_step(text, [1, 2])) == [{3: 3, 4: 1, 5: 1}, {3: 3, 4: 1, 5: 1, 8: 1}]
    two_photos = torch.cat([captions([3], [4]), captions([5], [6])])
    assert negatives(caption_step(two_photos, [0], unlikelihood=2.0)) == [{4: 2}, {6: 2}]


@pytest.mark.parametrize("most", [1, 5])
def test_painting_predicts_three_cells_in_four_from_no_caption_up_to_the_most(most):
    _, _, cells, text = make()
    spies = [Spy(painting_losses, text, cells, prompt_captions=most) for _ in range(200)]
    words = torch.cat([(spy.text != PAD).sum((1, 2)) for spy in spies])
    assert words.unique().tolist() == [LENGTH * count for count in range(most + 1)]
    masked = torch.stack([spy.image == MASK for spy in spies])
    assert masked.float().mean() == pytest.approx(3 / 4, abs=0.025)  # the mean of U ** (1 / 3)
    spies[0].losses["paint"].backward()
    assert spies[0].logits.grad.argmin(1).equal(cells[masked[0]])


def test_label_smoothing_gives_that_ratio_of_the_target_to_all_tokens():
    def sure(task, image, text):
        masks = int((image == MASK).sum() + (text == MASK).sum())
        return 100.0 * (torch.arange(WORDS) == 5).expand(masks, -1)

    case = (sure, torch.full((1, CELLS), 5), captions([5, 5]), replace(CONFIG, smoothing=0.2))
    losses = [captioning_losses(*case)["caption"].item(), painting_losses(*case)["paint"].item()]
    assert losses == pytest.approx([0.2 * 100 * (WORDS - 1) / WORDS] * 2)


def test_one_model_overfits_a_tiny_batch_in_both_directions():
    """It is asked with everything masked, so that the answer can only come from the other side."""
    model, features, _, text = make(layers=1)
    text = text[:, :1]
    cells = torch.arange(6).view(3, 2).repeat_interleave(CELLS // 2, dim=1)  # a top and a bottom
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        optimizer.zero_grad()
        losses = captioning_losses(model, features, text, CONFIG)
        sum((losses | painting_losses(model, cells, text, CONFIG)).values()).backward()
        optimizer.step()
    assert model("i2t", features, torch.full_like(text, MASK)).argmax(1).equal(text.flatten())
    painted = model("t2i", torch.full_like(cells, MASK), text).argmax(1)
    assert (painted == cells.flatten()).float().mean() > 0.95


def test_a_head_with_a_large_position_bias_for_the_token_before_reads_just_that_one():
    block = Block(CONFIG).eval()
    block.nearness.liking.data[:, block.nearness.reach + 1] = 10
    x, no_mask = torch.randn(1, 6, WIDTH), torch.zeros(())
    reached = differs(block(x.index_fill(1, torch.tensor(2), 0), no_mask), block(x, no_mask))
    assert reached[0, 1:].tolist() == [False, True, True, False, False]


def test_each_token_is_told_the_sum_of_its_own_captions_visible_words():
    words, _, segment = join(captions([3, 4], [5, MASK]))
    x = torch.tensor([[[3.0, 0], [0, 4], [9, 9], [0, -2], [9, 9], [9, 9]]])
    expected = torch.tensor([[[0.6, 0.8]] * 3 + [[0, -1]] * 3])  # scaled to the length 1
    assert_close(ours.caption_sums(x, words, segment), expected)


def test_feature_dropout_drops_the_same_channels_in_every_cell_and_only_in_training():
    model, features, _, _ = make(feature_dropout=0.25)
    is_dropped = []
    model.read_feature.register_forward_pre_hook(lambda _, x: is_dropped.append(x[0] == 0))
    for training in (True, False):
        model.train(training).embed_features(features.repeat(10, 1, 1))
    in_training, in_use = is_dropped
    assert in_training.any(1).equal(in_training.all(1)) and not in_use.any()
    assert in_training.float().mean() == pytest.approx(0.25, abs=0.04)


def test_a_blocks_dropout_keeps_the_mean_and_acts_only_in_training():
    block, x = Block(replace(CONFIG, dropout=0.2)), torch.ones(2, 99, WIDTH)
    assert block.dropout(x).unique().tolist() == [0, 1.25] and block.eval().dropout(x).equal(x)


def test_standardised_features_have_mean_0_and_like_deviations_and_a_dead_one_stays_0():
    features = 50 + torch.randn(400, 3) * torch.tensor([2.0, 6.0, 0.0])
    standardise = Standardise(3)
    standardise.fit(features)
    assert standardise(features).mean(0).tolist() == pytest.approx([0, 0, 0], abs=1e-4)
    assert standardise(features).std(0).tolist() == pytest.approx([1, 1, 0], abs=0.25)


def test_pca_keeps_the_shape_of_flat_data():
    points = torch.randn(30, 3) @ torch.randn(3, 50)
    projected = ours.pca(points, 8)
    assert (torch.pdist(projected) / torch.pdist(points)).log().std() < 1e-4
    assert projected.shape == (30, 8) and projected.var().item() == pytest.approx(1)
