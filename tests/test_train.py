"""train.py: its loops, stopping and going on, several seeds, fine-tuning, and many processes."""

import os
import pickle
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from config import PRESETS, Config

import pytest
import torch
import torchvision
from conftest import QUICK, ROOT, TINY, interrupted
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import data
import evaluate
import train
from extras import scenes
from run_folder import load_run, read_config
from support import reports
from support.checkpoints import locked
from support.tensors import write_tensors

pytestmark = pytest.mark.usefixtures("no_report", "quick_resnets")
REPORT = evaluate.report
CPU = ["--device", "cpu"]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def weights(run):
    files = sorted(Path(run).glob("*.safetensors"))
    return {file.name: load_file(file) for file in files}


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}


def write_dataset(folder, numbers, caption):
    Path(folder).mkdir()
    for number in numbers:
        scenes.draw(number).save(f"{folder}/{number}.png")
        Path(f"{folder}/{number}.txt").write_text(caption)


# The loops


@pytest.mark.parametrize(("every", "tasks"), [(2, "CPCPCP"), (3, "CCPCCP"), (1.5, "CPPCPP")])
def test_the_directions_take_turns(every, tasks):
    config = Config(paint_every=every)
    taken = [train.task_at(step, config) for step in range(6)]
    assert taken == [{"C": "i2t", "P": "t2i"}[letter] for letter in tasks]


@pytest.mark.parametrize(("step", "fraction"), [(0, 0.1), (9, 1), (105, 0.5), (200, 0)])
def test_the_learning_rate_warms_up_for_a_twentieth_and_then_falls_as_a_cosine(step, fraction):
    assert train.warmup_then_cosine(step, 200) == pytest.approx(fraction)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_batches_that_workers_read_ahead_are_the_same_and_in_half_precision(tiny_run):
    config, device = read_config(tiny_run), torch.device("cpu")
    _, examples, _ = train.prepare(tiny_run, config, data.load_dataset(config), device)
    schedule = list(enumerate(["i2t", "t2i", "gan"] * 2))
    read = partial(data.batches, {task: examples for _, task in schedule}, schedule, 3, 0, device)

    def with_workers(*args, collate_fn, **options):
        sent = pickle.loads(pickle.dumps(collate_fn))  # as on Windows, where a worker is no fork
        return DataLoader(*args, collate_fn=sent, **options | {"num_workers": 2})

    state = torch.get_rng_state()
    with patch("data.DataLoader", with_workers):
        ahead = list(read())
    assert torch.get_rng_state().equal(state)
    assert_equal(ahead, list(read()))
    assert [image.dtype for _, image in ahead[:3]] == [torch.float16, torch.int64, torch.uint8]


def test_a_nan_stops_the_run_and_keeps_the_last_good_weights(cli, monkeypatch):
    monkeypatch.setattr("support.checkpoints._SAVE_SECONDS", -1)
    monkeypatch.setattr(train, "painting_loss", lambda *_: torch.tensor(torch.nan))
    said = "paint loss became NaN or infinite at transformer step 2"
    cli("train", *TINY, "--paint-every", 3, fails=said)
    assert len(Path("runs/scenes/transformer.log.jsonl").read_text().splitlines()) == 2
    assert all(x.isfinite().all() for x in load_run("runs/scenes").transformer.parameters())


# What it says


def test_training_first_says_what_it_understood(cli, own_photos):
    err = cli("train", *QUICK, "--data", own_photos, "--limit", 0).err
    told, _ = err.split("features", 1)
    assert "file_name" in told and told.count(".jpg: ") == 3
    counts = [line.split() for line in told.splitlines() if line.endswith(" captions")]
    assert [words[0] for words in counts] == ["train:", "val:", "test:"]
    assert sum(int(words[1]) for words in counts) == 20
    assert sum(int(words[3]) for words in counts) == 77  # 1 to 7 in turn: 28 + 28 + 21


@pytest.mark.parametrize(("task", "commands"), [("both", 2), ("i2t", 1), ("t2i", 1)])
def test_training_ends_with_scores_a_figure_and_commands_that_work(cli, own_photos, task, commands):
    with patch("evaluate.report", REPORT):
        out = cli("train", *TINY, "--task", task, "--data", own_photos, "--steps", 2).out
    assert ("CIDEr-D" in out, "Frechet" in out) == (task != "t2i", task != "i2t")
    assert Image.open("runs/mine/figure.png").width > 500
    suggested = [shlex.split(line)[2:] for line in out.splitlines() if "python sample.py" in line]
    assert len(suggested) == commands
    assert all(cli("sample", *args).out for args in suggested)


def test_the_figure_is_redrawn_at_each_validation_with_its_loss_and_the_same_photos(cli):
    drawn = []

    def save_figure(run, result, real=reports.save_figure):
        real(run, result)
        logs = reports.logs(run.folder)
        assert len(result.captions) == len(result.paintings[5]) == 3
        assert [photo.name for photo in result.photos] == ["3000", "3001", "3002"]
        steps = [[step for step, _ in logs[name]] for name in ("val_caption", "val_paint")]
        drawn.append((steps, Path(run.folder, "figure.png").read_bytes()))

    with patch("support.reports.save_figure", save_figure):
        cli("train", *TINY, "--steps", 20, "--gan-steps", 10, "--gan-warmup", 1)
    steps, figures = zip(*drawn, strict=True)
    assert steps == ([[10], [10]], [[10, 20]] * 2, [[10, 20]] * 2)  # the last is the GAN's
    assert len(set(figures)) == 3


@pytest.mark.parametrize(
    ("flags", "unread"),
    [
        ("--gan-steps 5", "--gan-steps"),
        ("--paint-every 2", "--paint-every"),
        ("--task t2i --unlikelihood 1", "--unlikelihood"),
        ("--images nowhere", "--images"),
        ("--bert minilm", "--bert"),
    ],
)
def test_a_flag_that_is_not_read_gets_a_note(cli, flags, unread):
    assert f"{unread} has no effect" in cli("train", *QUICK, *flags.split()).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--caption-steps {10**9}", "--caption-steps: 1000000000 is out of range"),
        (f"--paint-steps {10**9}", "--paint-steps: 1000000000 is out of range"),
        (f"--width {10**30}", f"--width: {10**30} is out of range"),
        ("--learning-rate nan", "out of range"),
        ("--seen-cells 10", "invalid choice"),
        ("--heads 3", "--width 16 is no multiple of --heads 3"),
        ("--gan-steps 0", "use --task i2t"),
        ("--resume", "no run to resume"),
        ("--init nowhere", "not a run folder"),
        ("--device abacus", "try --device cpu"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line_and_leaves_no_run(cli, flags, cause):
    cli("train", *TINY, *flags.split(), fails=cause)
    assert not Path("runs").exists()


# What it trains on


@pytest.mark.parametrize("between", [["--data"], []], ids=["two flags", "one flag"])
def test_two_datasets_are_both_trained_on(cli, between):
    write_dataset("a", (0, 1), "moon")
    write_dataset("b", (2, 3), "star")
    with patch("train.captioning_loss", wraps=train.captioning_loss) as loss:
        cli("train", *QUICK, "--data", "a", *between, "b")
    vocabulary = load_run("runs/a", "cpu").vocabulary
    _, _, text, _ = loss.call_args.args
    assert sorted(map(vocabulary.decode, text[:, 0].tolist())) == ["moon", "moon", "star", "star"]
    assert "1 of 2 steps were already done" in cli("train", "--resume", "--steps", 2).err


def test_twenty_photos_get_a_short_schedule_and_no_more_clusters_than_they_fill(cli, own_photos):
    cli("train", *QUICK, "--data", own_photos, "--limit", 0, "--clusters", 10_000)
    run = load_run("runs/mine", "cpu")
    assert 16 < len(run.codebook.centroids) < 20 * 64
    assert run.config.transformer_steps == round(PRESETS["laptop"].transformer_steps / 30)


def test_a_torn_file_in_the_cache_is_computed_again(cli):
    cli("train", *QUICK)
    file = next(Path("cache").rglob("*.safetensors"))
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    cli("train", *QUICK)
    assert file.read_bytes() == whole


def test_a_run_whose_backbone_fails_caches_nothing_and_can_go_on_with_another(cli):
    state = torchvision.models.resnet18().state_dict()
    state["conv1.weight"][0] = torch.nan
    torch.save(state, "bad.pth")
    Path("typo.pt").write_text("no weights")
    cli("train", *QUICK[1:], "--weights", "typo.pt", fails="typo.pt: not a file of weights")
    cli("train", "--resume", "--weights", "bad.pth", fails="bad.pth: gives NaN")
    assert not list(Path("cache").rglob("*.safetensors"))
    cli("train", "--resume", "--random-weights")
    assert load_run("runs/scenes").config.weights == "random"


# No run is lost, overwritten, or silently continued on other data


def test_a_run_is_never_overwritten(cli, photo):
    for _ in range(2):
        cli("train", *QUICK)
    assert sorted(os.listdir("runs")) == ["scenes", "scenes-2"]
    before = contents("runs/scenes")
    cli("train", *TINY, "--out", "runs/scenes", fails="never overwritten")
    cli("train", *TINY, "--out", photo, fails="this is a file")
    resume = ["train", "--resume", "--out", "runs/scenes"]
    cli(*resume, "--width", 32, fails="--width 16, which cannot change")
    cli(*resume, "--seed", 1, fails="--seed 0, which cannot change")
    assert "--preset has no effect" in cli(*resume, "--preset", "paper").err
    with locked(Path("runs/scenes")):
        cli(*resume, "--steps", 9, fails="another training")
    assert contents("runs/scenes") == before


@pytest.mark.parametrize(
    ("function", "at"),
    [
        ("features.write_tensors", 3),
        ("features.nearest", 2),
        ("train.task_losses", 4),
        ("support.checkpoints.write_tensors", 12),  # the last checkpoint is there, not its weights
        ("train.update_ema", 2),
    ],
    ids=["features", "k-means", "transformer", "within a save", "gan"],
)
def test_resumed_run_equals_uninterrupted_run(cli, tiny_run, function, at):
    interrupted(function, at, *TINY)
    Path("runs/scenes/.1234.partial").write_text("what a kill leaves of a write")
    cli("train", "--resume", *CPU)
    assert_equal(weights("runs/scenes"), weights(tiny_run))
    for log in ("transformer.log.jsonl", "generator.log.jsonl"):
        assert Path("runs/scenes", log).read_text() == (tiny_run / log).read_text()
    assert not list(Path("runs").rglob("*.partial"))


@pytest.mark.parametrize("lost", ["*", "transformer", "generator"])
def test_resuming_a_trained_run_without_its_checkpoints_changes_nothing(cli, tiny_run, lost):
    shutil.copytree(tiny_run, "run", ignore=shutil.ignore_patterns(f"{lost}.checkpoint.*"))
    before = contents("run")
    cli("train", "--resume", "--out", "run", fails="use --init run")
    assert contents("run") == before


def reword(folder):
    file = folder / "metadata.jsonl"
    file.write_text(file.read_text().replace("moon", "sun", 1))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (reword, "captions changed: 1, such as"),
        (lambda folder: scenes.draw(99).save(folder / "3.jpg"), "changed: 1, such as 3.jpg"),
        (lambda folder: (folder / "3.jpg").unlink(), "gone: 1, such as 3.jpg"),
    ],
    ids=["caption", "photo", "deleted"],
)
def test_resuming_on_a_changed_dataset_names_the_change(cli, own_photos, change, named):
    cli("train", *QUICK, "--data", own_photos, "--limit", 0)
    change(own_photos)
    cli("train", "--resume", "--steps", 2, fails=named)


def test_a_dataset_that_was_only_moved_resumes(cli, own_photos):
    cli("train", *QUICK, "--data", own_photos)
    own_photos.rename("moved")
    result = cli("train", "--resume", "--out", "runs/mine", "--data", "moved", "--steps", 2)
    assert "1 of 2 steps were already done" in result.err


def test_resume_finds_the_run_of_its_data_among_damaged_ones_and_may_lower_a_rate(cli, own_photos):
    for folder in (own_photos, shutil.copytree(own_photos, "other")):
        cli("train", *QUICK, "--data", folder)
    damaged = ["{", "[]", '{"lr": 1}', '{"format": 99}', '{"format": 3, "settings": 1}']
    for number, text in enumerate(damaged):
        Path(f"runs/{number}").mkdir()
        Path(f"runs/{number}/config.json").write_text(text)
    assert "1 of 2 steps" in cli("train", "--resume", "--steps", 2).err
    cli("train", "--resume", "--data", own_photos, "--learning-rate", 1e-4)
    mine, other = (read_config(Path("runs", name)) for name in ("mine", "other"))
    assert (mine.steps, mine.learning_rate) == (1, 1e-4)
    assert (other.steps, other.learning_rate) == (2, PRESETS["laptop"].learning_rate)
    cli("train", "--resume", "--data", "third", fails="no run of")


# Several seeds


def test_several_seeds_train_a_run_each_and_resume_goes_on_with_all(cli):
    flags = [*QUICK, "--steps", 3]
    interrupted("train.task_losses", 5, *flags, "--seed", 0, 1, 2, "--out", "runs/base")
    assert not Path("runs/base/2/transformer.safetensors").exists()
    cli("train", "--resume", "--seed", 0, 1, fails="--seed 0 1 2, which cannot change")
    cli("train", "--resume", *CPU)
    assert sorted(os.listdir("runs/base")) == ["0", "1", "2"]
    for seed in range(3):
        cli("train", *flags, "--seed", seed, "--out", f"alone/{seed}")
        assert_equal(weights(f"runs/base/{seed}"), weights(f"alone/{seed}"))
    words = [load_run(f"alone/{seed}", "cpu").transformer.words for seed in (0, 1)]
    assert not torch.equal(*words)


# Fine-tuning


def test_fine_tuning_starts_from_the_old_weights_with_new_words_and_longer_captions(
    cli, tiny_run, own_photos
):
    tune = ["train", "--init", tiny_run, "--data", own_photos, "--steps", 1, *CPU]
    cli(*tune, "--layers", 2, fails="--layers 1, which cannot change")
    cli(*tune, "--length", 20, "--learning-rate", 0, "--generator-rate", 0)
    old, new = load_run(tiny_run, "cpu"), load_run("runs/mine", "cpu")
    assert new.vocabulary.tokens == [*old.vocabulary.tokens, "moon"]
    assert new.transformer.words[:-1].equal(old.transformer.words)
    assert new.transformer.position[:13].equal(old.transformer.position)
    assert new.transformer.blocks[0].up.weight.equal(old.transformer.blocks[0].up.weight)
    assert new.generator.blocks[0].to_rgb.weight.equal(old.generator.blocks[0].to_rgb.weight)
    template = "a moon " * 9 + "a [MASK]"
    filled = cli("sample", "--run", "runs/mine", "--image", "mine/0.jpg", "--text", template)
    assert len(filled.out.split()) == 20 and "MASK" not in filled.out and filled.err == ""


def test_a_new_word_starts_as_the_one_that_the_parent_would_write(cli, tiny_run, own_photos):
    parent = shutil.copytree(tiny_run, "parent")
    run = load_run(parent, "cpu")
    circle = run.vocabulary.ids["circle"]
    run.transformer.word_bias.data[circle] = 50  # so it writes nothing else
    write_tensors(Path("parent/transformer.safetensors"), run.transformer.state_dict())
    still = ["--steps", 1, "--learning-rate", 0, "--task", "i2t"]
    cli("train", "--init", parent, "--data", own_photos, *still, *CPU)
    child = load_run("runs/mine", "cpu")
    model = child.transformer
    assert torch.cosine_similarity(model.words[-1], model.words[circle], dim=0) > 0.95
    uses = 1 + child.counts[-1]
    log_prior = model.word_bias[-1] - 50 * (1 - 1 / uses)
    assert log_prior.item() == pytest.approx(uses.log().item() / 2, abs=0.2)


def test_fine_tuning_trains_the_gan_too_and_ends_with_before_and_after(cli, tiny_run, own_photos):
    with patch("evaluate.report", REPORT):
        result = cli("train", "--init", tiny_run, "--data", own_photos, "--steps", 2, *CPU)
    assert result.out.splitlines()[1].split()[:2] == ["before", "after"]
    old, new = (load_run(run, "cpu").generator.blocks[0] for run in (tiny_run, "runs/mine"))
    assert not new.to_rgb.weight.equal(old.to_rgb.weight)
    assert "no photo has two captions" not in result.err


def test_fine_tuning_warns_of_photos_with_one_caption_and_can_leave_the_gan_alone(cli, tiny_run):
    write_dataset("few", range(4), "a red moon")
    err = cli("train", "--init", tiny_run, "--data", "few", "--steps", 1, "--gan-steps", 0).err
    assert "no photo has two captions" in err
    assert "1 of 2 steps" in cli("train", "--resume", "--steps", 2).err
    assert_equal(*(weights(run)["generator.safetensors"] for run in (tiny_run, "runs/few")))


# Many processes


def test_two_processes_see_other_photos_exchange_once_a_step_and_end_with_equal_weights():
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun = ["-m", "torch.distributed.run", *loopback, "--local-addr", "127.0.0.1"]
    # From this batch size on, any CPU convolves with the kernels that one with bfloat16 uses.
    flags = [*TINY, "--gan-batch-size", 16, "--accumulate", 2, "--steps", 5, "--gan-steps", 2]
    line = [sys.executable, *torchrun, "--nproc-per-node", 2, ROOT / "tests/spy_on_rank.py", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(list(map(str, line)), env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "strides" not in result.stderr, result.stderr

    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert len(first["photos"]) == 5 * 2
    assert sorted(first["photos"][0] + second["photos"][0]) == list(range(8))
    assert first["exchanges"]["Transformer"] == second["exchanges"]["Transformer"] == 5
    assert_equal(first["weights"], second["weights"])
    assert first["writes"] and not second["writes"]
    assert os.listdir("runs") == ["scenes"]
