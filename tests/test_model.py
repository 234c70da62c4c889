"""model.py: the Transformer, the masking and the losses."""

import math
import subprocess
import sys
from dataclasses import replace

from config import CELLS, GRID, MASK, PAD, PRESETS, SEP, UNK

import pytest
import torch
from conftest import ROOT, TINY
from safetensors.torch import load_file
from torch.testing import assert_close

from model import (
    Block,
    RelativePositionBias,
    Standardise,
    Transformer,
    caption_sums,
    captioning_loss,
    join,
    painting_loss,
    pca,
    random_mask,
    unlikelihood,
)

WORDS, CODES, FEATURES, WIDTH, LENGTH = 20, 10, 8, 32, 6
CONFIG = replace(PRESETS["scenes"], layers=2, width=WIDTH, heads=2, length=LENGTH)


def make(image_tokens=CELLS, **settings):
    """A model, and for three photos their features, visual tokens and five captions."""
    features = torch.randn(3, image_tokens, FEATURES)
    cells = torch.randint(CODES, (3, CELLS))
    text = torch.randint(3, WORDS, (3, 5, LENGTH))
    vectors = torch.randn(WORDS, WIDTH), torch.randn(CODES, WIDTH)
    model = Transformer(replace(CONFIG, **settings), *vectors, features, torch.arange(LENGTH) + 1)
    return model.eval(), features, cells, text


def captions(*rows):
    """One photo's captions, padded: (1, N, L)."""
    return torch.tensor([[row + [PAD] * (LENGTH - len(row)) for row in rows]])


def differs(a, b):
    """For each vector, whether it changed by more than rounding."""
    return (a - b).abs().amax(-1) > 1e-5


class Spy:
    """Stands in for the model in one loss. It keeps its inputs, and finds all tokens as likely."""

    def __init__(self, loss, text, image=None, **settings):
        self.losses = loss(self, image, text, replace(CONFIG, **settings))

    def __call__(self, task, image, text):
        self.image, self.text = image, text
        masks = int(((text if task == "i2t" else image) == MASK).sum())
        self.logits = torch.zeros(masks, WORDS, requires_grad=True)
        return self.logits


def caption_step(text, masked, monkeypatch):
    """The spy of a step that has the whole history, and masks the places `masked`."""
    mask = torch.isin(torch.arange(LENGTH), torch.tensor(masked)).expand(len(text), -1)
    monkeypatch.setattr("model.random_mask", lambda *_, **__: mask)
    spies = (Spy(captioning_loss, text) for _ in range(200))
    return next(spy for spy in spies if spy.text.shape == text.shape)


def test_importing_the_model_loads_only_config_of_ours():
    code = "import sys, model; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    ours = {path.stem for path in [*ROOT.glob("*.py"), *ROOT.glob("*/")]}
    assert ours.intersection(loaded) == {"model", "config"}


# One sequence, with full attention


@pytest.mark.parametrize("seen_cells", [4, 64])
@pytest.mark.parametrize("task", ["i2t", "t2i"])
def test_image_and_text_attend_to_each_other(task, seen_cells):
    """After one block, a change to one token of either side has reached all of the other's."""
    model, features, cells, _ = make(seen_cells=seen_cells)
    text, other_text = (captions([word, 5], [6]).expand(3, -1, -1) for word in (3, 4))
    image = features if task == "i2t" else cells
    other_image = image.clone()
    other_image[:, -1] = -features[:, -1] if task == "i2t" else (cells[:, -1] + 1) % CODES

    outputs = []
    model.blocks[0].register_forward_hook(lambda _, __, x: outputs.append(x))
    for inputs in [(image, text), (image, other_text), (other_image, text)]:
        model(task, *inputs)
    before, after_text_changed, after_image_changed = outputs
    assert differs(after_text_changed, before)[:, :-5].all()  # three words and two [SEP]
    assert differs(after_image_changed, before)[:, -5:].all()


@pytest.mark.parametrize(
    ("photo", "text"),
    [
        pytest.param(1, [[3, 4], [7], [5, MASK, 6]], id="the photo"),
        pytest.param(0, [[9, 4], [7], [5, MASK, 6]], id="the history"),
        pytest.param(0, [[4, 3], [7], [5, MASK, 6]], id="the order of its words"),
        pytest.param(0, [[7], [3, 4], [5, MASK, 6]], id="the order of its captions"),
        pytest.param(0, [[3, 4], [7], [9, MASK, 6]], id="the word before"),
        pytest.param(0, [[3, 4], [7], [5, MASK, 9]], id="the word after"),
        pytest.param(0, [[3, 4], [7], [5, MASK, 6, MASK]], id="the length"),
    ],
)
def test_a_masked_word_depends_on(photo, text):
    model, features, _, _ = make()
    before = model("i2t", features[:1], captions([3, 4], [7], [5, MASK, 6]))
    assert before.shape == (1, WORDS)
    assert differs(model("i2t", features[[photo]], captions(*text))[:1], before)


def test_a_masked_cell_depends_on_every_caption_and_on_the_cells_on_both_sides():
    model, _, _, text = make()
    text = text[:1]
    cells = torch.zeros(1, CELLS, dtype=torch.long).index_fill(1, torch.tensor(30), MASK)
    before = model("t2i", cells, text)
    assert before.shape == (1, CODES)
    for caption in torch.arange(5):
        assert differs(model("t2i", cells, text.index_fill(1, caption, 3)), before)
    for cell in torch.tensor([0, 63]):
        assert differs(model("t2i", cells.index_fill(1, cell, 1), text), before)


def test_a_block_equals_pytorchs_own_encoder_layer():
    ours = Block(CONFIG).eval()
    theirs = torch.nn.TransformerEncoderLayer(
        WIDTH, 2, 4 * WIDTH, activation="gelu", batch_first=True, norm_first=True
    ).eval()
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = ours.qkv.weight, ours.qkv.bias
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = ours.mix, ours.up, ours.down

    x = torch.randn(3, 7, WIDTH)
    mask = torch.zeros(3, 7)
    mask[1, 4:] = -math.inf
    assert_close(ours(x, mask[:, None, None]), theirs(x, src_key_padding_mask=mask))


def test_captions_join_in_order_each_with_a_sep_and_the_padding_goes_last():
    text = torch.cat([captions([3, 4], [], [5, MASK, 6]), captions([7], [], [])])
    tokens, position, segment = join(text)
    assert tokens.tolist() == [[3, 4, SEP, 5, MASK, 6, SEP], [7, SEP, *[PAD] * 5]]
    assert position[0].tolist() == [0, 1, 2, 0, 1, 2, 3]  # they restart in each caption
    assert segment[0].tolist() == [2, 2, 2, 1, 1, 1, 1]  # they count back from the last
    assert (position[1, :2].tolist(), segment[1, :2].tolist()) == ([0, 1], [1, 1])


@pytest.mark.parametrize(
    ("task", "padded", "plain"),
    [
        ("i2t", captions([], [3, 4], [], [5, MASK], []), captions([3, 4], [5, MASK])),
        ("t2i", captions([3, 4], [], [5], [], []), captions([3, 4], [5])),
        ("t2i", captions([], [], [], [], []), captions([])[:, :0]),
    ],
)
def test_neither_empty_captions_nor_longer_neighbours_change_a_photos_logits(task, padded, plain):
    model, features, cells, text = make()
    image = features if task == "i2t" else cells.index_fill(1, torch.arange(9), MASK)
    alone = model(task, image[:1], plain)
    assert_close(model(task, image[:1], padded), alone)
    assert_close(model(task, image, torch.cat([padded, text[1:]]))[: len(alone)], alone)


def test_a_word_knows_its_position_its_caption_and_the_other_words_of_that_caption():
    model, *_ = make()
    (x,) = model.embed_text(*join(captions([5, 5], [5, 5])))
    assert_close(x[1] - x[0], model.position[1] - model.position[0])
    assert_close(x[3] - x[0], model.segment[1] - model.segment[2])
    (changed,) = model.embed_text(*join(captions([5, 5], [5, 6])))
    assert differs(changed, x).tolist() == [False] * 3 + [True] * 3


def test_a_masked_cell_and_a_feature_know_their_row_and_column():
    model, *_ = make(seen_cells=CELLS)
    masked = model.embed_cells(torch.full((1, CELLS), MASK))
    average_photo = model.embed_features(model.standardise.mean[None])
    for (x,) in (masked, average_photo):
        assert_close(x[8] - x[0], model.row[1] - model.row[0])
        assert_close(x[1] - x[0], model.column[1] - model.column[0])
    assert model.grid_positions(2).equal(model.grid_positions(8)[[0, 4, 32, 36]])


@pytest.mark.parametrize("pooled", [0, 1], ids=["cells alone", "and a token for the photo"])
@pytest.mark.parametrize("seen_cells", [1, 4, 16, 64])
def test_each_cell_goes_into_one_token_however_coarsely_the_photo_is_read(seen_cells, pooled):
    model, features, _, _ = make(pooled + CELLS, seen_cells=seen_cells)
    changed = features[:1] + torch.eye(pooled + CELLS)[..., None]  # photo i differs in cell i
    reaches = differs(model.embed_features(changed), model.embed_features(features[:1]))
    assert (reaches.sum(1) == 1).all()
    assert reaches.sum(0).tolist() == [1] * pooled + [CELLS // seen_cells] * seen_cells


@pytest.mark.parametrize("seen_cells", [0, 9, 10, 25, 32, 36, 49, 256])
def test_seen_cells_takes_only_grids_that_divide_the_photo(cli, seen_cells):
    result = cli("train", *TINY, "--seen-cells", seen_cells, fails="--seen-cells")
    assert "1, 4, 16, 64" in result.error.replace("'", "")


# Masking


@pytest.mark.parametrize(
    ("options", "chances"),  # of 0 to 4 masks
    [
        ({}, [0, 1, 1, 1, 1]),
        ({"at_least": 0.3}, [0, 0, 2, 1, 1]),  # 1.2 tokens are 2
        ({"skew": 2}, [0, 1, 3, 5, 7]),  # a ratio below r has the probability r ** skew
        ({"skew": 3}, [0, 1, 7, 19, 37]),
        ({"among": torch.tensor([[True, False, False, True]])}, [0, 1, 1]),
        ({"among": torch.zeros(1, 4, dtype=torch.bool)}, [1]),
    ],
)
def test_the_masking_ratio_is_uniform_and_no_place_is_favoured(options, chances):
    masked = random_mask(torch.zeros(20_000, 4), **options)
    expected = torch.tensor(chances) / sum(chances)
    assert_close(masked.sum(1).bincount() / 20_000, expected, atol=0.012, rtol=0)
    among = options.get("among", torch.ones(1, 4, dtype=torch.bool))[0]
    assert not masked[:, ~among].any()
    by_place = masked[:, among].float().mean(0)
    assert ((by_place - by_place.mean()).abs() < 0.012).all()


# Captioning


def test_the_length_is_given_so_padding_is_never_masked():
    text = torch.cat([captions([3] * length) for length in range(1, LENGTH + 1)]).repeat(50, 1, 1)
    shown = Spy(captioning_loss, text).text
    assert (shown == PAD).equal(text == PAD)
    assert (shown == MASK).any(2).all()


def test_a_tenth_of_a_caption_is_masked_at_least_as_the_authors_do():
    shown = Spy(captioning_loss, torch.full((500, 1, 16), 3)).text
    assert (shown == MASK).sum(2).min() == 2


def test_one_caption_is_masked_and_none_to_four_others_stand_whole_before_it():
    *_, text = make()
    histories = set()
    for _ in range(100):
        shown = Spy(captioning_loss, text).text
        history, caption = shown[:, :-1], shown[:, -1]
        histories.add(history.shape[1])
        assert history.equal(text[:, 1 : shown.shape[1]])
        assert caption.equal(text[:, 0].masked_fill(caption == MASK, MASK))
    assert histories == {0, 1, 2, 3, 4}


def test_the_targets_are_the_masked_words_but_for_unknown_ones(monkeypatch):
    spy = caption_step(captions([7, 8, UNK, 9]), [0, 2, 3], monkeypatch)
    likelihood, _ = spy.losses
    assert likelihood.item() == pytest.approx(math.log(WORDS))
    likelihood.backward()
    assert (spy.logits.grad < 0).nonzero().tolist() == [[0, 7], [2, 9]]  # (mask, word) that rise
    assert not spy.logits.grad[1].any()
    assert caption_step(captions([UNK, UNK]), [0], monkeypatch).losses == (0, 0)  # and not NaN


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


def negatives(spy):
    """For each mask, {word: its weight w_c}, read from the gradient.

    With every p = 1 / V, the gradient at word c is (w_c - mean of w) / ((V - 1) M).
    """
    (gradient,) = torch.autograd.grad(spy.losses[1], spy.logits)
    weights = (gradient - gradient.amin(1, keepdim=True)) * (WORDS - 1) * len(gradient)
    return [{c: w for c, w in enumerate(row) if w} for row in weights.round().int().tolist()]


def test_a_masks_negatives_are_the_history_and_the_visible_words_by_their_count(monkeypatch):
    """Never its target, padding, [SEP] or [UNK], nor a word that is under another mask."""
    text = captions([3, 8, 9, 4, UNK], [3, 3, 8], [5, UNK])
    spy = caption_step(text, [1, 2], monkeypatch)  # the targets are 8 and 9
    assert negatives(spy) == [{3: 3, 4: 1, 5: 1}, {3: 3, 4: 1, 5: 1, 8: 1}]
    assert spy.losses[1].item() == pytest.approx((5 + 6) / 2 * -math.log(1 - 1 / WORDS), abs=1e-4)


def test_negatives_come_from_the_masks_own_photo_and_from_the_history_that_it_is_shown():
    text = torch.cat([captions([3], [4], [5], [6], [7]), captions([8], [9], [10], [11], [12])])
    for _ in range(20):
        spy = Spy(captioning_loss, text)
        assert negatives(spy) == [dict.fromkeys(row, 1) for row in spy.text[:, :-1, 0].tolist()]


# Painting


def test_painting_predicts_just_the_cells_that_it_masks_which_are_three_in_four():
    cells = torch.randint(CODES, (1000, CELLS))
    spy = Spy(painting_loss, captions([3]).expand(1000, -1, -1), cells)
    masked = spy.image == MASK
    assert masked.any(1).all()
    assert masked.float().mean() == pytest.approx(3 / 4, abs=0.025)  # the mean of U ** (1 / 3)
    assert spy.image[~masked].equal(cells[~masked])
    assert spy.losses.item() == pytest.approx(math.log(WORDS), abs=1e-4)
    spy.losses.backward()
    assert spy.logits.grad.argmin(1).equal(cells[masked])


@pytest.mark.parametrize("most", [1, 5])
def test_painting_trains_on_whole_captions_from_none_up_to_the_most(most):
    _, _, cells, text = make()
    counts = set()
    for _ in range(100):
        prompt = Spy(painting_loss, text, cells, prompt_captions=most).text
        is_there = (prompt != PAD).any(2)
        assert prompt[is_there].equal(text[:, : prompt.shape[1]][is_there])
        counts |= set(is_there.sum(1).tolist())
    assert counts == set(range(most + 1))


# Both


def test_label_smoothing_gives_that_fraction_of_the_target_to_all_tokens():
    def sure(task, image, text):
        masks = int((image == MASK).sum() + (text == MASK).sum())
        return 100 * (torch.arange(WORDS) == 5).expand(masks, -1)

    inputs = (torch.full((1, CELLS), 5), captions([5, 5]), replace(CONFIG, smoothing=0.2))
    expected = pytest.approx(0.2 * 100 * (WORDS - 1) / WORDS)
    assert captioning_loss(sure, *inputs)[0].item() == expected
    assert painting_loss(sure, *inputs).item() == expected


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
    assert model("i2t", features, torch.full_like(text, MASK)).argmax(1).equal(text.flatten())
    painted = model("t2i", torch.full_like(cells, MASK), text).argmax(1)
    assert (painted == cells.flatten()).float().mean() > 0.95


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_a_run_trains_and_samples_in_either_precision(
    precision, cli, no_report, photo, monkeypatch
):
    monkeypatch.setattr("support.devices.has_bfloat16", lambda _: precision == torch.bfloat16)
    computed_in = set()

    def record(module, _, output):
        if isinstance(module, torch.nn.Linear) and module.training:
            computed_in.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record):
        cli("train", *TINY, "--out", "run")
    assert computed_in == {precision}
    for part in ("transformer", "generator"):
        weights = load_file(f"run/{part}.safetensors").values()
        assert all(weight.isfinite().all() and weight.dtype != torch.bfloat16 for weight in weights)
    assert cli("sample", "--run", "run", "--image", photo, "--out", "figure.png").out


# What lets a small model learn


def test_the_position_bias_depends_on_the_offset_alone_and_is_one_for_all_that_are_far():
    module = RelativePositionBias(heads=2)
    torch.nn.init.normal_(*module.parameters())
    bias = module(40)
    assert bias[:, 1:, 1:].equal(bias[:, :-1, :-1])
    assert len(bias[0, 20, 20 - GRID - 1 : 20 + GRID + 2].unique()) == 2 * GRID + 3
    assert len(bias[0, 0, 20:].unique()) == 1


def test_a_head_with_a_large_bias_for_the_token_before_reads_just_that_one():
    block = Block(CONFIG).eval()
    (bias,) = block.nearness.parameters()
    bias.data[:, bias.shape[1] // 2 + 1] = 10
    x = torch.randn(1, 6, WIDTH)
    changed = torch.cat([x[:, :2], torch.randn(1, 1, WIDTH), x[:, 3:]], dim=1)
    after, before = (block(each, torch.zeros(()))[0] for each in (changed, x))
    assert differs(after, before).tolist()[1:] == [False, True, True, False, False]


def test_each_token_is_told_the_sum_of_its_own_captions_visible_words():
    words = torch.tensor([[3, 4, SEP, 5, MASK, SEP]])
    segment = torch.tensor([[2, 2, 2, 1, 1, 1]])
    x = torch.tensor([[[3.0, 0], [0, 4], [9, 9], [0, -2], [9, 9], [9, 9]]])
    expected = torch.tensor([[[0.6, 0.8]] * 3 + [[0, -1]] * 3])  # scaled to the length 1
    assert_close(caption_sums(x, words, segment), expected)


def test_feature_dropout_drops_the_same_channels_in_every_cell_and_only_in_training():
    model, features, _, _ = make(seen_cells=CELLS, feature_dropout=0.25)
    is_dropped = []
    model.read_feature.register_forward_pre_hook(lambda _, x: is_dropped.append(x[0] == 0))
    for training in (True, False):
        model.train(training).embed_features(features.repeat(100, 1, 1))
    in_training, in_use = is_dropped
    assert in_training.any(1).equal(in_training.all(1))
    assert in_training.float().mean() == pytest.approx(0.25, abs=0.04)
    assert not in_use.any()


def test_standardised_features_have_mean_0_and_like_deviations_and_a_dead_one_stays_0():
    features = 50 + torch.randn(400, 1, 3) * torch.tensor([2.0, 6.0, 0.0])
    std, mean = torch.std_mean(Standardise(features)(features)[:, 0], dim=0)
    assert mean.tolist() == pytest.approx([0, 0, 0], abs=1e-4)
    assert std.tolist() == pytest.approx([1, 1, 0], abs=0.25)


def test_pca_keeps_the_shape_of_flat_data():
    points = torch.randn(30, 3) @ torch.randn(3, 50)
    projected = pca(points, 8)
    ratios = torch.pdist(projected) / torch.pdist(points)
    assert ratios.tolist() == pytest.approx([ratios[0].item()] * len(ratios), rel=1e-3)
    assert projected.shape == (30, 8) and projected.var().item() == pytest.approx(1)
