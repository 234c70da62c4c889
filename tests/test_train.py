"""train.py: its loops, stopping and going on, several seeds, fine-tuning, and many processes."""

import os
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from conftest import QUICK, ROOT, TINY, contents, dataset, interrupted, python
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file

import train
from config import Config
from extras.scenes import Scene
from run_folder import load_run, read_config, steps_done
from support.train_cli import report

pytestmark = pytest.mark.usefixtures("no_report", "quick_resnets")
CPU = ["--device", "cpu"]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def weights(run):
    return {file.name: load_file(file) for file in Path(run).glob("*.safetensors")}


@pytest.mark.parametrize(("every", "tasks"), [(2, "CPCPCP"), (3, "CCPCCP"), (1.5, "CPPCPP")])
def test_the_directions_take_turns(every, tasks):
    taken = [train.task_at(step, Config(paint_every=every)) for step in range(1, 7)]
    assert taken == [{"C": "i2t", "P": "t2i"}[letter] for letter in tasks]


def test_the_learning_rate_warms_up_for_a_twentieth_and_then_falls_as_a_cosine():
    ratios = [train.warmup_then_cosine(step, 200) for step in (1, 10, 106, 200)]
    assert ratios == pytest.approx([0.1, 1, 0.5, 0], abs=1e-4)


def test_a_nan_stops_the_run_and_keeps_the_last_good_weights(cli, monkeypatch):
    monkeypatch.setattr("support.checkpoints._SAVE_SECONDS", -1)
    monkeypatch.setattr(train, "warmup_then_cosine", lambda step, _: 1 if step < 3 else torch.nan)
    cli("train", *QUICK, "--steps", 6, fails="diverged by step 3")
    assert all(x.isfinite().all() for x in load_run("runs/scenes").transformer.parameters())


def test_compiling_takes_each_block_alone_and_changes_no_weight(cli):
    flags = [*QUICK, "--layers", 2]
    with patch("torch.compile", side_effect=lambda forward, **_: Mock(wraps=forward)) as compiler:
        cli("train", *flags, "--compile", "--out", "compiled")
    asked = [(call.args[0].__qualname__, call.kwargs) for call in compiler.call_args_list]
    assert asked == [("Block.forward", {"dynamic": True})] * 2
    cli("train", *flags, "--out", "eager")
    assert_equal(weights("compiled"), weights("eager"))


def test_training_first_says_its_device_and_what_it_read(cli, own_photos):
    told, _ = cli("train", *QUICK, "--data", own_photos, "--limit", 0).err.split("features", 1)
    assert "device cpu" in told and told.count(".jpg: ") == 3
    counts = [line.split() for line in told.splitlines() if line.endswith(" captions")]
    assert [words[0] for words in counts] == ["train:", "val:", "test:"]
    assert sum(int(words[1]) for words in counts) == 20
    assert sum(int(words[3]) for words in counts) == 77  # 1 to 7 in turn: 28 + 28 + 21


@pytest.mark.parametrize(("task", "commands"), [("both", 2), ("i2t", 1), ("t2i", 1)])
def test_training_ends_with_scores_a_figure_and_commands_that_work(cli, own_photos, task, commands):
    flags = ["--task", task, "--data", own_photos, "--steps", 1, "--out", "my $run"]
    with patch("support.train_cli.report", report):
        out = cli("train", *TINY, *flags).out
    assert ("CIDEr-D" in out, "Frechet" in out) == (task != "t2i", task != "i2t")
    assert Image.open("my $run/figure.png").height > 3 * 160
    suggested = [shlex.split(line)[2:] for line in out.splitlines() if "python sample.py" in line]
    assert len(suggested) == commands and all(cli("sample", *args).out for args in suggested)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--learning-rate nan", "out of range"),
        ("--heads 3", "no multiple of --heads"),
        ("--gan-steps 0", "--task i2t"),
        ("--resume", "to resume"),
        ("--init nowhere", "not a run"),
        ("--device abacus", "--device abacus"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line_and_leaves_no_run(cli, flags, cause):
    cli("train", *TINY, *flags.split(), fails=cause)
    assert not Path("runs").exists()


def test_two_datasets_are_both_trained_on_with_the_schedule_of_few_photos(cli):
    first = dataset("a", (0, 1), captions=["moon"])
    second = dataset("b", (2, 3), captions=["star"])
    with patch("train.captioning_losses", wraps=train.captioning_losses) as losses:
        cli("train", *QUICK, "--data", first, second, "--batch-size", 32, "--clusters", 10_000)
    run = load_run("runs/a", "cpu")
    text = losses.call_args_list[0].args[2]
    assert set(map(run.vocabulary.decode, text[:, 0].tolist())) == {"moon", "star"}
    assert len(run.codebook.centroids) <= 4 * 64 / 4
    assert run.config.transformer_steps == pytest.approx(Config().transformer_steps / 30, abs=1)


@pytest.mark.parametrize("captions_file", ["", "labels.csv"])
def test_a_dataset_that_holds_its_own_runs_is_read_the_same_again(cli, captions_file):
    names = [f"{number}.png" for number in range(9)]
    for number, name in enumerate(names):
        Scene(number).draw().save(name)
        if not captions_file:
            Path(f"{number}.txt").write_text("a moon")
    if captions_file:
        Path(captions_file).write_text("image,caption\n" + ",a moon\n".join([*names, ""]))
    before = cli("data", ".")
    for _ in range(2):
        cli("train", *QUICK, "--data", ".")
    assert cli("data", ".") == before and len(before.out.splitlines()) == 9


# No run is lost, overwritten, or continued as something else


def test_a_run_is_never_overwritten(cli, photo):
    for _ in range(2):
        cli("train", *QUICK)
    assert sorted(os.listdir("runs")) == ["scenes", "scenes-2"]
    before = contents("runs")
    for taken in ("runs/scenes", photo):
        cli("train", *QUICK, "--out", taken, fails="not empty")
    with FileLock("runs/scenes/.lock"):
        cli("train", "--resume", "--out", "runs/scenes", "--steps", 9, fails=".lock")
    assert contents("runs") == before


@pytest.mark.parametrize("function", ["features.nearest", "train.task_at", "train.update_ema"])
def test_resumed_run_equals_uninterrupted_run(cli, tiny_run, function):
    interrupted(function, 4, *TINY)
    cli("train", "--resume", *CPU)
    assert_equal(weights("runs/scenes"), weights(tiny_run))
    for log in ("transformer.log.jsonl", "generator.log.jsonl"):
        assert Path("runs/scenes", log).read_text() == (tiny_run / log).read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 40", "--transformer-steps 2"),
        ("--learning-rate 0.5", "--transformer-steps 2"),
        ("--width 32", "--width 16"),
        ("--seed 1", "--seed 0"),
    ],
)
def test_a_flag_that_a_resumed_run_cannot_obey_is_refused_and_changes_nothing(cli, flags, cause):
    cli("train", *QUICK, "--steps", 0, "--transformer-steps", 2)
    before = contents("runs")
    cli("train", "--resume", *flags.split(), fails=cause)
    assert contents("runs") == before


def test_resuming_passes_over_an_export_and_leaves_a_finished_run_as_it_is(cli):
    cli("train", *QUICK)
    cli("run_folder", "runs/scenes", "runs/exported")
    written = {path: path.stat().st_mtime_ns for path in contents("runs")}
    said = cli("train", "--resume", "--preset", "paper").err
    assert "--preset" in said and "runs/scenes: has finished" in said
    assert {path: path.stat().st_mtime_ns for path in contents("runs")} == written


def test_a_run_that_lacks_memory_goes_on_with_the_smaller_batch_that_is_advised(cli):
    with patch("train.painting_losses", side_effect=torch.OutOfMemoryError):
        error = cli("train", *TINY, "--paint-every", 2, "--steps", 2, fails="--batch-size").error
    assert "--resume" in error and "cpu" not in error
    with patch("train.painting_losses", wraps=train.painting_losses) as losses:
        cli("train", "--resume", "--batch-size", 3, "--gan-batch-size", 1, *CPU)
    assert len(losses.call_args_list[0].args[1]) == 3


@pytest.mark.parametrize("lost", ["transformer", "generator"])
def test_resuming_a_trained_run_without_its_checkpoint_changes_nothing(cli, tiny_run, lost):
    shutil.copytree(tiny_run, "run", ignore=shutil.ignore_patterns(f"{lost}.checkpoint.*"))
    before = contents("run")
    cli("train", "--resume", "--out", "run", fails="--init run --data")
    assert contents("run") == before


def test_a_dataset_resumes_after_a_move_and_not_after_a_change(cli):
    for name in ("mine", "later"):
        cli("train", *QUICK, "--data", dataset(name, range(4)))
    cli("train", "--resume", "--data", "mine", "--steps", 2)
    Path("mine").rename("moved")
    resume = ["train", "--resume", "--out", "runs/mine", "--data", "moved", "--steps", 3]
    cli(*resume)
    assert [steps_done(Path("runs", name), "transformer") for name in ("mine", "later")] == [3, 1]
    Scene(99).draw().save("moved/3.png")
    cli(*resume, fails="has changed")
    dataset("later", [0], captions=["one more caption"])
    cli("train", "--resume", "--out", "runs/later", fails="has changed")


def test_several_seeds_train_a_run_each_and_resume_goes_on_with_all(cli):
    flags = [*QUICK, "--steps", 3]
    interrupted("train.task_at", 5, *flags, "--seed", 0, 1, 2, "--out", "runs/base")
    cli("train", "--resume", *CPU)
    for seed in (1, 2):
        cli("train", *flags, "--seed", seed, "--out", f"alone/{seed}")
        assert_equal(weights(f"runs/base/{seed}"), weights(f"alone/{seed}"))
    assert not torch.equal(*(load_run(f"runs/base/{seed}").transformer.words for seed in (0, 1)))


def test_fine_tuning_starts_from_the_old_weights_with_new_words_and_longer_captions(
    cli, tiny_run, own_photos
):
    tune = ["train", "--init", tiny_run, "--data", own_photos, "--steps", 1, *CPU]
    cli(*tune, "--layers", 2, fails="--layers 1")
    cli(*tune, "--length", 20, "--learning-rate", 0, "--generator-rate", 0)
    old, new = load_run(tiny_run, "cpu"), load_run("runs/mine", "cpu")
    assert new.vocabulary.tokens == [*old.vocabulary.tokens, "moon"]
    assert new.transformer.words[:-1].equal(old.transformer.words)
    assert new.transformer.position[:13].equal(old.transformer.position)
    assert_equal(new.transformer.blocks.state_dict(), old.transformer.blocks.state_dict())
    assert_equal(list(new.generator.parameters()), list(old.generator.parameters()))
    cli("train", "--init", "runs/mine", fails="--data")  # or it would learn the drawn scenes


@pytest.mark.parametrize("steps", [0, 1])
def test_fine_tuning_trains_the_gan_too_or_leaves_it_alone(cli, tiny_run, own_photos, steps):
    cli("train", "--init", tiny_run, "--data", own_photos, "--steps", 1, "--gan-steps", steps, *CPU)
    old, new = (load_run(run, "cpu").generator.blocks[0] for run in (tiny_run, "runs/mine"))
    assert new.to_rgb.weight.equal(old.to_rgb.weight) == (steps == 0)


def torchrun(*args):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    launcher = ["-m", "torch.distributed.run", *loopback, "--nproc-per-node", 2]
    return python(*launcher, *args, PYTHONPATH=str(ROOT), **interface).stdout


def test_a_notebooks_matplotlib_backend_does_not_stop_training():
    python(ROOT / "train.py", *QUICK, MPLBACKEND="no_such_backend")
    assert Path("runs/scenes/figure.png").exists()


@pytest.mark.parametrize(("flags", "runs"), [("--task both", [""]), ("--seed 0 1", ["0", "1"])])
def test_torchrun_ends_with_one_report_for_each_seed(flags, runs):
    out = torchrun(ROOT / "train.py", *QUICK, "--steps", 2, "--limit", 2, *flags.split())
    assert out.count("Saved") == len(runs) and os.listdir("runs") == ["scenes"]
    for folder in (Path("runs/scenes", run) for run in runs):
        stages = read_config(folder).stages
        assert {network: steps_done(folder, network) for network in stages} == stages


SPY = """
import os, torch, train
from unittest.mock import patch
with (
    patch("support.devices.parallel", wraps=train.devices.parallel) as parallel,
    patch("train.captioning_losses", wraps=train.captioning_losses) as losses,
    patch("evaluate.draw_progress"),
    patch("support.train_cli.report"),
):
    train.main()
weights = [list(call.args[0].parameters()) for call in parallel.call_args_list]
torch.save((losses.call_args_list[0].args[1], weights), os.environ["RANK"])
"""


def test_two_processes_see_other_photos_and_end_with_equal_weights():
    Path("spy.py").write_text(SPY)
    torchrun("spy.py", *TINY, "--accumulate", 2, "--steps", 2, "--paint-every", 2)
    (photos, networks), (other_photos, other_networks) = map(torch.load, "01")
    assert not photos.equal(other_photos) and len(networks) == 3
    assert_equal(networks, other_networks)
