"""The Transformer, the masking and the losses of model.py."""

import math
from dataclasses import replace

import pytest
import torch

from config import CELLS, GRID, MASK, PAD, PRESETS, SEP, UNK
from console import InputError
from model import (
    CELL_SKEW,
    Layer,
    Nearness,
    Standardise,
    UnifiedTransformer,
    caption_sums,
    captioning_loss,
    join,
    painting_loss,
    pca,
    random_mask,
    unlikelihood,
)

WORDS, CODES, FEATURES, WIDTH, LENGTH = 20, 10, 8, 32, 6
SMALL = {
    name: replace(preset, layers=2, width=WIDTH, heads=2, length=LENGTH)
    for name, preset in PRESETS.items()
}
CONFIG = SMALL["scenes"]
each_preset = pytest.mark.parametrize("config", SMALL.values(), ids=SMALL)
ONE_NEGATIVE = -math.log(1 - 1 / WORDS)  # the unlikelihood of one use, when all words are as likely


def make(config=CONFIG, photo_tokens=CELLS):
    """A model, and for three photos their features, visual tokens and five captions."""
    features = torch.randn(3, photo_tokens, FEATURES)
    cells = torch.randint(CODES, (3, CELLS))
    text = torch.randint(3, WORDS, (3, 5, LENGTH))
    vectors = torch.randn(WORDS, WIDTH), torch.randn(CODES, WIDTH)
    model = UnifiedTransformer(config, *vectors, features, torch.arange(LENGTH, 0, -1))
    return model.eval(), features, cells, text


def captions(*rows):
    """One photo's captions, padded: (1, N, L)."""
    return torch.tensor([[row + [PAD] * (LENGTH - len(row)) for row in rows]])


def differs(a, b):
    """For each vector, whether it changed by more than rounding."""
    return (a - b).abs().amax(-1) > 1e-5


class Spy:
    """Stands in for the model. It remembers what it was shown, and finds all tokens as likely."""

    def __call__(self, image, text):
        self.image, self.text = image, text
        blanks = int((image == MASK).sum() + (text == MASK).sum())
        self.logits = torch.zeros(blanks, WORDS, requires_grad=True)
        return self.logits


def shown_by(loss, image, text, config=CONFIG):
    loss(spy := Spy(), image, text, config)
    return spy


def caption_step(text, hidden, monkeypatch, config=CONFIG):
    """The spy and the losses, in a step with the whole history that hides the places `hidden`."""
    mask = torch.isin(torch.arange(LENGTH), torch.tensor(hidden)).expand(len(text), -1)
    monkeypatch.setattr("model.random_mask", lambda *_, **__: mask)
    for _ in range(200):
        losses = captioning_loss(spy := Spy(), torch.zeros(len(text), 1, 1), text, config)
        if spy.text.shape == text.shape:
            return spy, *losses
    pytest.fail("no step had the whole history")


# One sequence, with full attention


@each_preset
@pytest.mark.parametrize("task", ["captioning", "painting"])
def test_image_and_text_attend_to_each_other(config, task):
    """After one layer, every token of each side has heard of a change to one token of the other."""
    model, features, cells, text = make(config)
    text = text[:, :2]
    text[:, 0, 0] = 3
    other_text = text.clone()
    other_text[:, 0, 0] = 4
    image = features if task == "captioning" else cells
    other_image = image.clone()
    other_image[:, -1] = -features[:, -1] if task == "captioning" else (cells[:, -1] + 1) % CODES

    outputs = []
    model.blocks[0].register_forward_hook(lambda _, __, x: outputs.append(x))
    for inputs in [(image, text), (image, other_text), (other_image, text)]:
        model(*inputs)
    before, after_text_changed, after_image_changed = outputs
    words = 2 * (LENGTH + 1)
    assert differs(after_text_changed, before)[:, :-words].all()
    assert differs(after_image_changed, before)[:, -words:].all()


def test_a_blank_depends_on_the_photo_the_history_and_the_words_on_both_sides():
    model, features, _, _ = make()
    before = model(features[:1], captions([3, 4], [5, MASK, 6]))
    assert before.shape == (1, WORDS)
    assert differs(model(features[1:2], captions([3, 4], [5, MASK, 6])), before)
    for text in ([[9, 4], [5, MASK, 6]], [[3, 4], [9, MASK, 6]], [[3, 4], [5, MASK, 9]]):
        assert differs(model(features[:1], captions(*text)), before)


def test_a_masked_cell_depends_on_every_caption_and_on_the_cells_on_both_sides():
    model, _, _, text = make()
    text = text[:1]
    cells = torch.zeros(1, CELLS, dtype=torch.long).index_fill(1, torch.tensor(30), MASK)
    before = model(cells, text)
    assert before.shape == (1, CODES)
    for caption in torch.arange(5):
        assert differs(model(cells, text.index_fill(1, caption, 3)), before)
    for cell in torch.tensor([0, 63]):
        assert differs(model(cells.index_fill(1, cell, 1), text), before)


def test_a_layer_equals_pytorchs_own_encoder_layer():
    ours = Layer(CONFIG).eval()
    theirs = torch.nn.TransformerEncoderLayer(
        WIDTH, 2, ours.up.out_features, activation="gelu", batch_first=True, norm_first=True
    ).eval()
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = ours.qkv.weight, ours.qkv.bias
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = ours.mix, ours.up, ours.down

    x = torch.randn(3, 7, WIDTH)
    barred = torch.zeros(3, 7)
    barred[1, 4:] = -math.inf
    expected = theirs(x, src_key_padding_mask=barred)
    torch.testing.assert_close(ours(x, barred[:, None, None]), expected)


def test_captions_join_in_order_each_with_a_sep_and_the_padding_goes_last():
    text = torch.cat([captions([3, 4], [], [5, MASK, 6]), captions([7], [], [])])
    tokens, position, segment = join(text)
    assert tokens.tolist() == [[3, 4, SEP, 5, MASK, 6, SEP], [7, SEP, *[PAD] * 5]]
    assert position[0].tolist() == [0, 1, 2, 0, 1, 2, 3]  # they restart in each caption
    assert segment[0].tolist() == [2, 2, 2, 1, 1, 1, 1]  # they count back from the last
    assert (position[1, :2].tolist(), segment[1, :2].tolist()) == ([0, 1], [1, 1])


def test_the_order_of_words_and_of_captions_matters():
    model, features, _, _ = make()
    before = model(features[:1], captions([3, 4], [5, 6], [MASK]))
    assert differs(model(features[:1], captions([4, 3], [5, 6], [MASK])), before)
    assert differs(model(features[:1], captions([5, 6], [3, 4], [MASK])), before)


@each_preset
def test_empty_captions_change_nothing_wherever_they_stand(config):
    model, features, cells, _ = make(config)
    features, cells = features[:1], cells[:1].index_fill(1, torch.arange(9), MASK)
    torch.testing.assert_close(
        model(features, captions([], [3, 4], [], [5, MASK], [])),
        model(features, captions([3, 4], [5, MASK])),
    )
    torch.testing.assert_close(
        model(cells, captions([3, 4], [], [5], [])), model(cells, captions([3, 4], [5]))
    )
    torch.testing.assert_close(model(cells, captions([], [])), model(cells, captions([])[:, :0]))


@each_preset
def test_a_photos_logits_do_not_depend_on_the_padding_that_longer_neighbours_bring(config):
    model, features, cells, text = make(config)
    text[0] = captions([3, 4], [], [], [], [5, 6])
    cells[:, :4] = MASK
    torch.testing.assert_close(model(cells, text)[:4], model(cells[:1], text[:1]))
    text[:, -1, :2] = MASK
    torch.testing.assert_close(model(features, text)[:2], model(features[:1], text[:1]))


def test_a_blank_knows_how_long_its_caption_is():
    model, features, _, _ = make()
    short, long = (model(features[:1], captions([MASK] * length)) for length in (3, 4))
    assert differs(short, long[:3]).all()


def test_a_heads_liking_depends_on_the_offset_alone_and_is_one_for_all_that_are_far():
    nearness = Nearness(heads=2)
    nearness.liking.data.normal_()
    liking = nearness(40)
    assert liking[:, 1:, 1:].equal(liking[:, :-1, :-1])
    assert len(liking[0, 20, 20 - GRID - 1 : 20 + GRID + 2].unique()) == 2 * GRID + 3
    assert len(liking[0, 0, 20:].unique()) == 1


def test_a_head_that_likes_the_token_before_reads_just_that_one():
    layer = Layer(CONFIG).eval()
    liking = layer.nearness.liking.data
    liking[:, liking.shape[1] // 2 + 1] = 10
    x = torch.randn(1, 6, WIDTH)
    changed = torch.cat([x[:, :2], torch.randn(1, 1, WIDTH), x[:, 3:]], dim=1)
    after, before = (layer(each, torch.zeros(()))[0] for each in (changed, x))
    assert differs(after, before).tolist()[1:] == [False, True, True, False, False]


def test_a_word_knows_its_position_its_caption_and_the_other_words_of_that_caption():
    model, *_ = make()
    (x,) = model.embed_text(*join(captions([5, 5], [5, 5])))
    torch.testing.assert_close(x[1] - x[0], model.position[1] - model.position[0])
    torch.testing.assert_close(x[3] - x[0], model.segment[1] - model.segment[2])
    (changed,) = model.embed_text(*join(captions([5, 5], [5, 6])))
    assert differs(changed, x).tolist() == [False] * 3 + [True] * 3


def test_a_masked_cell_and_a_feature_know_their_row_and_column():
    model, *_ = make(replace(CONFIG, seen_cells=CELLS))
    blank = model.embed_cells(torch.full((1, CELLS), MASK))
    average_photo = model.embed_features(model.standardise.mean[None])
    for (x,) in (blank, average_photo):
        torch.testing.assert_close(x[8] - x[0], model.row[1] - model.row[0])
        torch.testing.assert_close(x[1] - x[0], model.column[1] - model.column[0])


def test_feature_dropout_hides_the_same_channels_in_every_cell_and_only_in_training():
    model, features, _, _ = make(replace(CONFIG, seen_cells=CELLS, feature_dropout=0.25))
    is_hidden = []
    model.read_feature.register_forward_pre_hook(lambda _, x: is_hidden.append(x[0] == 0))
    for training in (True, False):
        model.train(training).embed_features(features.repeat(100, 1, 1))
    in_training, in_use = is_hidden
    assert in_training.any(1).equal(in_training.all(1))
    assert in_training.float().mean() == pytest.approx(0.25, abs=0.04)
    assert not in_use.any()


def cells_that_are_read(config):
    model, features, _, _ = make(config)
    changed = features[:1] + torch.eye(CELLS)[..., None]  # photo i differs in cell i
    return int(differs(model.embed_features(changed), model.embed_features(features[:1])).sum())


@pytest.mark.parametrize("seen", [1, 4, 16, 64])
def test_each_cell_of_a_photo_goes_into_one_token_however_coarsely_it_is_read(seen):
    assert cells_that_are_read(replace(CONFIG, seen_cells=seen)) == CELLS


@pytest.mark.parametrize("seen", [9, 32])
def test_a_grid_that_does_not_divide_the_photo_is_refused_or_leaves_no_cell_out(seen):
    try:
        config = replace(CONFIG, seen_cells=seen)
    except InputError as error:
        assert "--seen-cells" in str(error)
    else:
        assert cells_that_are_read(config) >= CELLS


def test_a_token_for_the_whole_photo_is_kept_apart_from_the_cells():
    model, features, _, _ = make(replace(CONFIG, seen_cells=4), photo_tokens=1 + CELLS)
    before = model.embed_features(features)
    features[:, 0] += 1
    assert differs(model.embed_features(features), before)[0].tolist() == [True, *[False] * 4]
    assert model.places(2).equal(model.places(8)[[0, 4, 32, 36]])


# Masking


def test_the_masked_share_is_uniform_and_no_place_is_favoured():
    hidden = random_mask(torch.zeros(32_000, 16))
    assert hidden.sum(1).bincount().tolist() == pytest.approx([0] + [2000] * 16, rel=0.08)
    assert hidden.float().mean(0).tolist() == pytest.approx([8.5 / 16] * 16, abs=0.015)


def test_at_least_raises_the_small_shares_and_leaves_the_others():
    counts = random_mask(torch.zeros(16_000, 8), at_least=0.3).sum(1).bincount()
    assert counts.tolist() == pytest.approx([0, 0, 0, 6000] + [2000] * 5, rel=0.08)  # 2.4 is 3


def test_the_share_is_of_the_tokens_that_may_be_hidden():
    among = torch.tensor([True, False, True, True, False, False, True, False]).expand(8000, -1)
    hidden = random_mask(torch.zeros(8000, 8), among=among)
    assert not hidden[~among].any()
    assert hidden.sum(1).bincount().tolist() == pytest.approx([0] + [2000] * 4, rel=0.08)
    assert not random_mask(torch.zeros(5, 8), among=torch.zeros(5, 8, dtype=torch.bool)).any()


@pytest.mark.parametrize("skew", [1, 2, 3])
def test_with_a_skew_a_share_below_s_has_the_probability_s_to_that_power(skew):
    counts = random_mask(torch.zeros(20_000, 4), skew=skew).sum(1)
    at_most = [(counts <= count).float().mean().item() for count in (1, 2, 3)]
    assert at_most == pytest.approx([0.25**skew, 0.5**skew, 0.75**skew], abs=0.012)


# Captioning


@each_preset
def test_the_length_is_given_so_padding_is_never_masked(config):
    text = torch.cat([captions([3] * length) for length in range(1, LENGTH + 1)]).repeat(50, 1, 1)
    shown = shown_by(captioning_loss, torch.zeros(len(text), 1, 1), text, config).text
    assert (shown == PAD).equal(text == PAD)
    assert (shown == MASK).any(2).all()


@each_preset
def test_one_caption_is_masked_and_none_to_four_others_stand_whole_before_it(config):
    _, features, _, text = make(config)
    histories = set()
    for _ in range(200):
        shown = shown_by(captioning_loss, features, text, config).text
        history, caption = shown[:, :-1], shown[:, -1]
        histories.add(history.shape[1])
        assert history.equal(text[:, 1 : shown.shape[1]])
        assert caption.equal(text[:, 0].masked_fill(caption == MASK, MASK))
    assert histories == {0, 1, 2, 3, 4}


def test_a_tenth_of_a_caption_is_masked_at_least_as_the_authors_do():
    text = torch.full((500, 1, 16), 3)
    shown = shown_by(captioning_loss, torch.zeros(500, 1, 1), text).text
    assert (shown == MASK).sum(2).min() == 2


def test_the_targets_are_the_hidden_words_but_for_unknown_ones(monkeypatch):
    config = replace(CONFIG, smoothing=0.0)
    spy, likelihood, _ = caption_step(captions([7, 8, UNK, 9]), [0, 2, 3], monkeypatch, config)
    assert likelihood.item() == pytest.approx(math.log(WORDS))
    likelihood.backward()
    assert (spy.logits.grad < 0).nonzero().tolist() == [[0, 7], [2, 9]]  # (blank, word) that rise
    assert not spy.logits.grad[1].any()


def test_a_caption_of_unknown_words_teaches_nothing_and_gives_no_nan(monkeypatch):
    _, likelihood, unlikely = caption_step(captions([UNK, UNK]), [0], monkeypatch)
    assert (likelihood.item(), unlikely.item()) == (0, 0)


def test_unlikelihood_of_a_case_worked_by_hand():
    logits = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]).log()
    used = torch.tensor([[0, 0, 1, 2], [2, 0, 0, 0]])
    counted = torch.tensor([[True, True, True, False], [True, False, False, False]])
    expected = (-2 * math.log(0.5) - math.log(0.7) - math.log(0.2)) / 2
    assert unlikelihood(logits, used, counted).item() == pytest.approx(expected, abs=1e-4)


def test_unlikelihood_lowers_the_probability_of_used_words_the_more_the_oftener_they_were_used():
    logits = torch.zeros(1, 4, requires_grad=True)
    unlikelihood(logits, torch.tensor([[1, 1, 2]]), torch.ones(1, 3, dtype=torch.bool)).backward()
    p = (logits - logits.grad).softmax(1)[0]
    assert p[1] < p[2] < 0.25 < p[0]


@pytest.mark.parametrize("logit", [10.0, 17.0, 1000.0])
def test_unlikelihood_stays_finite_as_p_goes_to_one(logit):
    logits = torch.tensor([[logit, 0.0]], requires_grad=True)
    loss = unlikelihood(logits, torch.tensor([[0]]), torch.tensor([[True]]))
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


def negatives(spy, loss):
    """For each blank, {word: its weight w_c}, read from the gradient.

    With every p = 1 / V, the gradient at word c is (w_c - mean of w) / ((V - 1) M).
    """
    (gradient,) = torch.autograd.grad(loss, spy.logits)
    weights = (gradient - gradient.amin(1, keepdim=True)) * (WORDS - 1) * len(gradient)
    return [{c: w for c, w in enumerate(row) if w} for row in weights.round().int().tolist()]


@each_preset
def test_a_blanks_negatives_are_the_history_and_the_visible_words_by_their_count(
    config, monkeypatch
):
    """Never its target, padding, [SEP] or [UNK], nor a word that is hidden in another blank."""
    text = captions([3, 8, 9, 4, UNK], [3, 3, 8], [5, UNK])
    spy, _, loss = caption_step(text, [1, 2], monkeypatch, config)  # the targets are 8 and 9
    assert negatives(spy, loss) == [{3: 3, 4: 1, 5: 1}, {3: 3, 4: 1, 5: 1, 8: 1}]
    assert loss.item() == pytest.approx((5 + 6) / 2 * ONE_NEGATIVE, abs=1e-4)


def test_a_blanks_negatives_come_from_its_own_photo(monkeypatch):
    text = torch.cat([captions([3, 4], [5]), captions([6, 7], [8])])
    spy, _, loss = caption_step(text, [0], monkeypatch)
    assert negatives(spy, loss) == [{4: 1, 5: 1}, {7: 1, 8: 1}]


def test_captions_that_are_left_out_of_the_history_are_no_negatives():
    text = captions([3], [4], [5], [6], [7])
    for _ in range(20):
        _, loss = captioning_loss(spy := Spy(), torch.zeros(1, 1, 1), text, CONFIG)
        assert negatives(spy, loss) == [dict.fromkeys(spy.text[0, :-1, 0].tolist(), 1)]


# Painting


@each_preset
def test_painting_predicts_just_the_cells_that_it_hides(config):
    _, _, cells, text = make(config)
    loss = painting_loss(spy := Spy(), cells, text, config)
    hidden = spy.image == MASK
    assert hidden.any(1).all() and not hidden.all()
    assert spy.image[~hidden].equal(cells[~hidden])
    assert loss.item() == pytest.approx(math.log(WORDS))
    loss.backward()
    assert spy.logits.grad.argmin(1).equal(cells[hidden])


def test_painting_hides_the_share_that_its_skew_gives():
    """The mean of U[0, 1] ** (1 / s) is s / (s + 1)."""
    cells = torch.zeros(2000, CELLS, dtype=torch.long)
    shown = shown_by(painting_loss, cells, captions([3]).expand(2000, -1, -1)).image
    assert (shown == MASK).float().mean() == pytest.approx(CELL_SKEW / (CELL_SKEW + 1), abs=0.025)


@pytest.mark.parametrize("most", [1, 5])
def test_painting_trains_on_whole_captions_from_none_up_to_the_most(most):
    _, _, cells, text = make()
    counts = set()
    for _ in range(100):
        prompt = shown_by(painting_loss, cells, text, replace(CONFIG, prompt_captions=most)).text
        is_there = (prompt != PAD).any(2)
        assert prompt[is_there].equal(text[:, : prompt.shape[1]][is_there])
        counts |= set(is_there.sum(1).tolist())
    assert counts == set(range(most + 1))


# Both


def test_label_smoothing_spreads_that_share_of_the_target_over_all_tokens():
    def sure(image, text):
        return Spy()(image, text) + 100 * (torch.arange(WORDS) == 5)

    config = replace(CONFIG, smoothing=0.2)
    text = captions([5, 5])
    expected = pytest.approx(0.2 * 100 * (WORDS - 1) / WORDS)
    assert captioning_loss(sure, torch.zeros(1, 1, 1), text, config)[0].item() == expected
    assert painting_loss(sure, torch.full((1, CELLS), 5), text, config).item() == expected


def test_one_model_overfits_a_tiny_batch_in_both_directions():
    """It is asked with everything masked, so that the answer can only come from the other side."""
    model, features, _, text = make()
    text = text[:, :1]
    cells = torch.arange(6).view(3, 2).repeat_interleave(CELLS // 2, dim=1)  # a top and a bottom
    optimizer = torch.optim.Adam(model.train().parameters(), 3e-3)
    for _ in range(250):
        optimizer.zero_grad()
        likelihood, unlikely = captioning_loss(model, features, text, CONFIG)
        painting = painting_loss(model, cells, text, CONFIG)
        (likelihood + CONFIG.unlikelihood * unlikely + painting).backward()
        optimizer.step()
    model.eval()
    assert model(features, torch.full_like(text, MASK)).argmax(1).equal(text.flatten())
    painted = model(torch.full_like(cells, MASK), text).argmax(1)
    assert (painted == cells.flatten()).float().mean() > 0.95


# What lets a small model learn


def test_each_token_is_told_the_sum_of_its_own_captions_visible_words():
    words = torch.tensor([[3, 4, SEP, 5, MASK, SEP]])
    segment = torch.tensor([[2, 2, 2, 1, 1, 1]])
    x = torch.tensor([[[3.0, 0], [0, 4], [9, 9], [0, -2], [9, 9], [9, 9]]])
    expected = torch.tensor([[[0.6, 0.8]] * 3 + [[0, -1]] * 3])  # scaled to the length 1
    torch.testing.assert_close(caption_sums(x, words, segment), expected)


def test_standardised_features_have_mean_0_and_like_spreads_and_a_dead_one_stays_0():
    features = 50 + torch.randn(400, 1, 3) * torch.tensor([2.0, 6.0, 0.0])
    spread, mean = torch.std_mean(Standardise(features)(features)[:, 0], dim=0)
    assert mean.tolist() == pytest.approx([0, 0, 0], abs=1e-4)
    assert spread.tolist() == pytest.approx([1, 1, 0], abs=0.25)


def test_pca_keeps_the_shape_of_flat_data():
    points = torch.randn(30, 3) @ torch.randn(3, 50)
    projected = pca(points, 8)
    ratios = torch.pdist(projected) / torch.pdist(points)
    assert ratios.tolist() == pytest.approx([ratios[0].item()] * len(ratios), rel=1e-3)
    assert projected.shape == (30, 8) and projected.var().item() == pytest.approx(1)
