"""recipes/, at a tiny size, with made-up text vectors. A first cell plays the pooled token."""

import zlib
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from config import PRESETS, Config

import pytest
import torch
import torch.nn.functional as F
from conftest import tuned
from PIL import Image

import train
from data import load_dataset
from extras import scenes
from recipes import colours, examples, shipped
from recipes.imagined import TextToPhoto
from recipes.sources import Sources
from run_folder import SHIPPED, load_run, read_config, seen_by
from sample import caption, paint
from support.fingerprints import unseen
from support.readers.records import Photo
from support.tensors import read_tensors

NOISE = 0.1


@pytest.fixture
def sources(monkeypatch):
    def made_up(texts):
        seeds = [torch.Generator().manual_seed(zlib.crc32(text.encode())) for text in texts]
        return torch.stack([torch.randn(128, generator=seed) for seed in seeds])

    monkeypatch.setattr(examples, "text_vectors", made_up)
    photos = [Photo(str(n), scenes.captions_of(n), path=scenes.scene_file(n)) for n in range(12)]
    imagined = [Photo(str(n), ["a zebra grazes"] * 2, source="coco") for n in range(40)]
    imagined.append(Photo("lone", ["a zebra grazes"], source="coco"))
    imagined.append(Photo("wordy", ["a zebra " * 8, "salt &amp; pepper " * 8]))
    return Sources(photos[:4], photos[4:10], photos[10:], imagined)


@pytest.fixture
def config(tiny_run):
    steps = {"steps": 0, "transformer_steps": 40, "gan_steps": 1}
    return replace(read_config(tiny_run), unlikelihood=0.0, learning_rate=0.02, **steps)


@pytest.fixture
def root(config, sources):
    return shipped.begin(Path("root"), config, sources, torch.device("cpu"))


def pairs(count, turn):
    """Photos that are a linear map of their texts' directions, with noise."""
    texts = torch.randn(count, 12)
    return texts, 5 + F.normalize(texts) @ turn + NOISE * torch.randn(count, 12)


def test_the_map_finds_the_photos_of_texts_that_it_was_not_fitted_on():
    turn = 2 * torch.eye(12) + torch.randn(12, 12)
    mapping = TextToPhoto.fit(*pairs(400, turn))
    texts, photos = pairs(200, turn)
    assert float((mapping.expected(texts) - photos).std()) == pytest.approx(NOISE, rel=0.1)


def test_imagined_features_scatter_as_new_photos_do_even_when_pairs_are_few():
    turn = torch.randn(12, 12)
    ratios = []
    for _ in range(20):
        mapping = TextToPhoto.fit(*pairs(24, turn))  # on these it would seem twice as good
        texts, photos = pairs(500, turn)
        noise = mapping.noise(500, torch.default_generator)
        ratios.append(noise.std() / (photos - mapping.expected(texts)).std())
    assert float(torch.stack(ratios).mean()) == pytest.approx(1, abs=0.2)


def test_each_caption_keeps_its_photo_however_the_examples_are_arranged(root, sources):
    def flat(arranged):
        rows = zip(arranged.photo.tolist(), arranged.captions, strict=True)
        return [(photo, ids) for photo, captions in rows for ids in captions]

    sets = examples.to_caption(root, sources)
    assert len(sets.captions) == 51  # the wordy one is left out
    assert flat(sets.one_by_one()) == flat(sets)
    assert {len(captions) for captions in sets.one_by_one().captions} == {1}
    of_coco_sets = [pair for pair in flat(sets) if 10 <= pair[0] < 50]
    assert sorted(flat(sets.with_more_coco())) == sorted(flat(sets) + 2 * of_coco_sets)


def test_a_lone_caption_is_imagined_by_a_map_of_its_own(root, sources):
    sets = examples.to_caption(root, sources)
    [lone] = sets.of_lone.expected(examples.text_vectors(["a zebra grazes"]))
    sets.of_lone.residuals.zero_()
    of_set, of_lone = sets.image("i2t", [49, 50])[:, 0]
    torch.testing.assert_close(of_lone, lone)
    assert not of_set.equal(sets.pooled[49])


def test_an_imagined_photo_is_new_each_time_and_has_no_cells_of_its_own(root, sources):
    sets = examples.to_caption(root, sources)
    real, imagined = (root.transformer.standardise(sets.image("i2t", [i] * 40)) for i in (0, 20))
    assert imagined[:, 0].std(0).max() > 0
    assert not imagined[:, 1:].any()
    assert 0 < real[:, 1:].any(2).all(1).sum() < 40
    assert sets.image("i2t", [20, 21]).equal(sets.image("i2t", [20, 21]))  # as a resume needs
    assert not sets.image("i2t", [20, 21])[0].equal(sets.image("i2t", [20, 22])[0])


def test_dye_changes_what_has_the_colour_and_keeps_its_shade():
    picture = torch.full((3, 32, 32), 0.5)
    picture[:, 4:16, 4:28] = torch.tensor([0.8, 0.1, 0.1])[:, None, None]
    picture[:, 4:16, 4:16] *= 0.6
    assert colours.standing_out(picture, "red") == 0.5
    blue = colours.dyed(picture, "red", "blue")
    assert (colours.standing_out(blue, "red"), colours.standing_out(blue, "blue")) == (0, 0.5)
    assert blue[:, 16:].equal(picture[:, 16:])
    torch.testing.assert_close(blue[:, 8, 8], 0.6 * blue[:, 8, 20])


def test_painting_learns_from_mirror_images_and_from_dyed_copies(root, sources):
    plain = examples.to_paint(root, sources)
    taught = colours.with_colour_lessons(root, plain)
    first = len(plain.files)  # a photo with something red, and after it its copies
    said, mirrored, red, copy = (
        root.vocabulary.decode(taught.captions[i][0]).split() for i in (0, 10, first, first + 1)
    )
    assert set(said) ^ set(mirrored) == {"left", "right"}
    assert plain.image("gan", [10]).equal(plain.image("gan", [0]).flip(3))
    assert [word for word, other in zip(red, copy, strict=True) if word != other] == ["red"]
    assert taught.files[first] == taught.files[first + 1]
    assert not taught.cells[first].equal(taught.cells[first + 1])
    assert taught.cells[:first].equal(plain.cells)


def test_the_recipe_exports_a_model_and_its_baseline(cli, capsys, config, sources, monkeypatch):
    monkeypatch.setattr(shipped, "TRUNK", config)
    monkeypatch.setitem(shipped.BRANCH, "transformer_steps", 4)
    monkeypatch.setattr(Sources, "read", lambda _: sources)
    cli("recipes.shipped", "datasets", "--out", "out", "--device", "cpu")

    model, baseline = (load_run(Path("out/exported", name), "cpu") for name in shipped.BRANCHES)
    assert model.config.unlikelihood > baseline.config.unlikelihood == 0
    assert not model.transformer.words.equal(baseline.transformer.words)
    assert caption(baseline, sources.val[0].path, given=["a zebra [MASK]"]) == ["a zebra grazes"]
    assert paint(model, "a red circle").size == (model.config.picture_size,) * 2
    model.note_progress()
    assert "unfinished" not in capsys.readouterr().err

    trunk = load_run("out/trunk", "cpu").transformer
    lengths = model.transformer.lengths.tolist()
    assert lengths[:3] == [*shipped.LENGTHS] and sorted(lengths) == [*range(1, config.length + 1)]
    assert model.transformer.standardise.mean.half().equal(trunk.standardise.mean.half())

    found = replace(sources.val[0], captions=["A zebra " * 8, "salt & pepper " * 8])
    assert unseen([*sources.real, found, *sources.val], seen_by(model.folder)) == sources.val


def test_a_trunk_grows_from_a_shallower_run(cli, tiny_run, config, sources, monkeypatch):
    deeper = replace(config, layers=config.layers + 1, transformer_steps=1, learning_rate=1e-6)
    monkeypatch.setattr(shipped, "TRUNK", deeper)
    monkeypatch.setattr(shipped, "BRANCHES", {})
    monkeypatch.setattr(Sources, "read", lambda _: sources)
    cli("recipes.shipped", "datasets", "--init", tiny_run, "--out", "out", "--device", "cpu")

    parent, trunk = (load_run(folder, "cpu") for folder in (tiny_run, "out/trunk"))
    *kept, _ = trunk.transformer.blocks
    for block, old in zip(kept, parent.transformer.blocks, strict=True):
        torch.testing.assert_close(block.state_dict(), old.state_dict(), atol=1e-4, rtol=0)
    torch.testing.assert_close(trunk.generator.state_dict(), parent.generator.state_dict())
    assert seen_by(trunk.folder) == seen_by(tiny_run) | sources.fingerprints()


def test_the_shipped_model_has_the_recipes_settings():
    config = read_config(SHIPPED)
    weight = shipped.BRANCHES["model"]
    assert config == replace(shipped.TRUNK, init="trunk", unlikelihood=weight, **shipped.BRANCH)
    for folder in (SHIPPED, SHIPPED / "baseline"):
        assert load_run(folder, "cpu").transformer.lengths[:3].tolist() == [*shipped.LENGTHS]


def test_the_other_models_have_the_settings_of_their_presets():
    assert read_config(SHIPPED / "flowers") == replace(PRESETS["flowers"], data="flowers")
    assert read_config(SHIPPED / "resnet") == Config(data="flickr8k", more_data=("everyday",))


def test_the_shipped_models_know_what_they_trained_on(real_data):
    flickr = load_dataset(Config(data=str(real_data / "flickr8k")))
    coco = load_dataset(Config(data=str(real_data / "coco" / "dataset_coco.json")))
    held_out = flickr["test"] + coco["train"] + coco["val"] + coco["test"]
    Image.open(flickr["train"][0].path).resize((100, 80)).save("small.png")
    resized = [replace(photo, name="small", path=Path("small.png")) for photo in flickr["train"]]
    recaptioned = [replace(photo, captions=["a photo"]) for photo in flickr["train"]]

    seen = seen_by(SHIPPED)
    assert unseen(resized + recaptioned + held_out, seen) == held_out
    assert seen_by(SHIPPED / "baseline") == seen
    assert unseen(resized + held_out, seen_by(SHIPPED / "resnet")) == held_out


# What one step of train.py's loops does to the weights


@pytest.fixture
def fit(root, sources):
    """Train a copy of the root for some steps, each time in a new folder."""
    photos = examples.to_paint(root, sources)
    folders = map(Path, "abc")

    def run(loop=train.train_transformer, **settings):
        copy = replace(deepcopy(tuned(root, **settings)), folder=next(folders))
        given = photos if loop is train.train_gan else {"i2t": photos, "t2i": photos}
        loop(copy, given, train.tokenize(root, [], []))
        return copy

    return run


@pytest.fixture
def gradients(monkeypatch):
    """What each step of AdamW is given, as one vector."""
    seen = []

    def step(optimizer):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        seen.append(torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]))

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    return seen


def test_the_loss_is_likelihood_plus_alpha_times_unlikelihood(fit, gradients, monkeypatch):
    monkeypatch.setattr(train, "_MAX_GRADIENT_NORM", 1e9)
    for alpha in (0.0, 1.0, 3.0):
        fit(transformer_steps=1, unlikelihood=alpha)
    none, once, thrice = gradients
    assert (once - none).norm() > 0.01 * none.norm()
    torch.testing.assert_close(thrice - none, 3 * (once - none), atol=0.03, rtol=0.03)


def test_a_step_takes_its_batches_mean_gradient_clipped_to_norm_one(fit, gradients, monkeypatch):
    sizes = iter([0.1, 0.3, 0.5, 0.9, 50, 50])
    pull = lambda model, *_: {"loss": next(sizes) * model.word_bias[0]}  # noqa: E731
    monkeypatch.setattr(train, "task_losses", pull)
    fit(transformer_steps=3, accumulate=2, optimizer="adamw")
    assert [gradient.sum().item() for gradient in gradients] == pytest.approx([0.2, 0.7, 1])


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_two_steps_move_every_weight_and_decay_shrinks_only_matrices(root, fit, kind):
    model = fit(paint_every=2, transformer_steps=2, optimizer=kind).transformer
    before = deepcopy(model)
    for name, parameter in model.named_parameters():
        assert not parameter.equal(root.transformer.get_parameter(name)), name
        parameter.grad = torch.zeros_like(parameter)
    optimizers = train.make_optimizers(model, Config(optimizer=kind, weight_decay=10.0))
    for optimizer in optimizers.values():
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        optimizer.step()
    torch.testing.assert_close(model.blocks[0].up.weight, 0.9 * before.blocks[0].up.weight)
    assert model.words.equal(before.words) and model.norm_in.weight.equal(before.norm_in.weight)


@pytest.mark.parametrize(("step", "ratio"), [(0, 1), (20, 0.5), (180, 0.1), (10**6, 0.002)])
def test_the_ema_moves_less_and_less_of_the_way_to_the_new_weights(step, ratio):
    ema, model = (torch.nn.PReLU(init=weight) for weight in (0.0, 1.0))
    train.update_ema(ema, model, step)
    assert (ema.weight.item(), model.weight.item()) == pytest.approx((ratio, 1))


def test_sampling_gets_the_ema_and_the_discriminator_waits_for_the_warm_up(root, fit):
    root.generator = fit(train.train_gan).generator
    folder = fit(train.train_gan, gan_steps=4, gan_warmup=0.5).folder
    before = root.generator.read[0].weight
    saved = read_tensors(folder / "generator.safetensors")["read.0.weight"]
    latest = read_tensors(folder / "generator.checkpoint.safetensors")["g/0/read.0.weight"]
    assert 0 < (saved - latest).norm() < 0.2 * (before - latest).norm()
    log = (folder / "generator.log.jsonl").read_text().splitlines()
    assert ["d_hinge" in line for line in log] == [False, False, True, True]
