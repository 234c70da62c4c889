import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from conftest import ROOT, TINY
from PIL import Image
from safetensors.torch import load_file

import features
import run_folder
import scenes
import train
from config import PRESETS
from data import load_dataset
from model import UnifiedTransformer
from older.transformer import Transformer as OlderTransformer
from run_folder import load_run


def weights(run):
    return [
        load_file(Path(run, f"{name}.safetensors"))
        for name in ("codebook", "transformer", "generator")
    ]


def python(*args):
    return subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize(("task", "commands"), [("both", 2), ("i2t", 1), ("t2i", 1)])
def test_training_ends_with_scores_a_figure_and_commands_that_work(cli, own_photos, task, commands):
    out = cli("train", *TINY, "--task", task, "--data", own_photos).out
    assert ("CIDEr-D" in out, "Frechet" in out) == (task != "t2i", task != "i2t")
    assert Image.open("runs/mine/figure.png").width > 1000
    suggested = [shlex.split(line)[2:] for line in out.splitlines() if "python sample.py" in line]
    assert len(suggested) == commands
    assert all(cli("sample", *args).out for args in suggested)


def test_a_run_is_never_overwritten(cli, no_report, photo):
    for _ in range(2):
        cli("train", *TINY, "--task", "i2t", "--steps", 1)
    assert sorted(os.listdir("runs")) == ["scenes", "scenes-2"]
    cli("train", *TINY, "--out", "runs/scenes", fails="never overwritten")
    cli("train", *TINY, "--out", photo, fails="this is a file")
    cli("train", "--resume", "--width", 32, fails="--width 16, which cannot change")


@pytest.mark.parametrize(
    ("owner", "function", "call"),
    [
        (features, "write_tensors", 3),
        (features, "nearest", 2),
        (train, "task_losses", 4),
        (train, "descend", 6),
    ],
    ids=["features", "k-means", "transformer", "gan"],
)
def test_resumed_run_equals_uninterrupted_run(
    cli, no_report, tiny_run, monkeypatch, owner, function, call
):
    original, calls = getattr(owner, function), []

    def interrupt(*args):
        calls.append(function)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(run_folder, "SAVE_SECONDS", 0)
    monkeypatch.setattr(owner, function, interrupt)
    with pytest.raises(SystemExit, match="130"):
        cli("train", *TINY)
    cli("train", "--resume", "--device", "cpu")
    torch.testing.assert_close(weights("runs/scenes"), weights(tiny_run), rtol=0, atol=0)


def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(cli, no_report, tiny_run):
    Path("killed.py").write_text(
        f"import os, sys; sys.path.insert(0, {str(ROOT)!r}); import run_folder, train\n"
        "run_folder.SAVE_SECONDS = 0\n"
        "log = 'runs/scenes/generator.log.jsonl'\n"
        "os.fsync = lambda _: os.path.exists(log) and os.kill(os.getpid(), 9)\n"
        "train.main()"
    )
    assert python("killed.py", *TINY).returncode != 0
    assert (
        "generator: 1 of 6 steps were already done"
        in cli("train", "--resume", "--device", "cpu").err
    )
    torch.testing.assert_close(weights("runs/scenes"), weights(tiny_run), rtol=0, atol=0)


def test_a_nan_stops_the_run_and_keeps_the_last_good_weights(cli, monkeypatch):
    monkeypatch.setattr(run_folder, "SAVE_SECONDS", 0)
    nan = torch.tensor(torch.nan, requires_grad=True)
    monkeypatch.setattr(train, "painting_loss", lambda *_: nan)
    cli(
        "train",
        *TINY,
        "--paint-every",
        3,
        fails="paint loss became NaN or infinite at transformer step 2",
    )
    assert len(Path("runs/scenes/transformer.log.jsonl").read_text().splitlines()) == 2
    assert all(
        weight.isfinite().all() for weight in load_run("runs/scenes").transformer.parameters()
    )


def test_fine_tuning_adds_new_words_and_starts_from_the_old_weights(
    cli, no_report, tiny_run, own_photos
):
    rates = ["--learning-rate", 0, "--generator-rate", 0]
    cli("train", "--init", tiny_run, "--data", own_photos, "--steps", 2, "--device", "cpu", *rates)
    old, new = load_run(tiny_run, "cpu"), load_run("runs/mine", "cpu")
    assert new.vocabulary.tokens == [*old.vocabulary.tokens, "moon"]
    assert new.transformer.words[:-1].equal(old.transformer.words)
    assert new.transformer.blocks[0].up.weight.equal(old.transformer.blocks[0].up.weight)
    assert new.generator.blocks[0].to_rgb.weight.equal(old.generator.blocks[0].to_rgb.weight)
    cli(
        "train",
        "--init",
        tiny_run,
        "--data",
        own_photos,
        "--layers",
        2,
        fails="--layers 1, which cannot change",
    )


def test_fine_tuning_is_as_short_as_its_photos_are_few(cli, no_report, own_photos):
    cli("train", *TINY, "--data", own_photos, "--steps", 1)
    cli("train", "--init", "runs/mine", "--data", own_photos, "--steps", 1, "--device", "cpu")
    first, tuned = (load_run(f"runs/{name}").config for name in ("mine", "mine-2"))
    whole = PRESETS["laptop"].transformer_steps
    assert first.transformer_steps == whole / 30
    assert tuned.transformer_steps == math.ceil(whole * len(load_dataset(tuned)["train"]) / 6000)


def test_resume_finds_the_run_of_its_own_data_and_may_lower_the_rates(cli, no_report, own_photos):
    for folder in (own_photos, shutil.copytree(own_photos, "other")):
        cli("train", *TINY, "--data", f"{folder}/metadata.jsonl", "--steps", 1)
    cli("train", "--resume", "--data", "mine/metadata.jsonl", "--generator-rate", 1e-4)
    assert [
        load_run(f"runs/{name}").config.generator_rate for name in ("metadata", "metadata-2")
    ] == [1e-4, PRESETS["laptop"].generator_rate]
    cli("train", "--resume", "--data", "third", fails="no run of")


def test_a_run_that_failed_to_start_can_go_on_with_other_settings(cli, no_report):
    Path("typo.pt").write_text("no weights")
    cli("train", *TINY[1:], "--weights", "typo.pt", fails="not a file of weights")
    cli("train", *TINY, "--resume", "--steps", 1)
    assert load_run("runs/scenes").config.weights == "random"


def test_twenty_photos_are_enough_for_more_clusters_than_they_have_cells(
    cli, no_report, own_photos
):
    cli("train", *TINY, "--data", own_photos, "--limit", 0, "--clusters", 10_000, "--steps", 3)
    assert 16 < len(load_run("runs/mine").codebook.centroids) < 20 * 64


def saved(folder):
    return json.loads(Path(folder, "config.json").read_bytes())


def lines_with(text, printed):
    return [line for line in printed.splitlines() if text in line]


def test_a_default_run_is_of_format_3_and_an_older_attention_trains_the_model_of_format_2(
    cli, no_report, tiny_run, photo
):
    assert saved(tiny_run)["format"] == 3
    assert type(load_run(tiny_run, "cpu").transformer) is UnifiedTransformer
    cli("train", *TINY, "--task", "i2t", "--steps", 2, "--attention", "causal", "--out", "run")
    assert (saved("run")["format"], saved("run")["settings"]["attention"]) == (2, "causal")
    assert type(load_run("run", "cpu").transformer) is OlderTransformer
    assert "next_word" in Path("run/transformer.log.jsonl").read_text()
    assert len(cli("sample", "--run", "run", "--image", photo).out.splitlines()) == 5


def test_a_new_run_cannot_be_fine_tuned_into_an_older_model(cli, tiny_run):
    flags = ["--init", tiny_run, "--attention", "causal", "--out", "run"]
    cli("train", *flags, fails="--attention full, which cannot change")
    assert not Path("run").exists()


@pytest.mark.parametrize("between", [["--data"], []], ids=["two flags", "one flag"])
def test_two_datasets_are_both_trained_on(cli, no_report, between):
    for folder, word, numbers in [("a", "moon", (0, 1)), ("b", "star", (2, 3))]:
        Path(folder).mkdir()
        with open(f"{folder}/metadata.jsonl", "w") as file:
            for number in numbers:
                scenes.draw(number).save(f"{folder}/{number}.png")
                print(json.dumps({"file_name": f"{number}.png", "text": word}), file=file)
    with patch("train.captioning_loss", wraps=train.captioning_loss) as loss:
        flags = ["--task", "i2t", "--steps", 1, "--out", "run"]
        cli("train", *TINY, *flags, "--data", "a", *between, "b")
    vocabulary = load_run("run", "cpu").vocabulary
    _, _, text, _ = loss.call_args.args
    assert sorted(map(vocabulary.decode, text[:, 0].tolist())) == ["moon", "moon", "star", "star"]
    assert "1 of 2 steps were already done" in cli("train", "--resume", *flags, "--steps", 2).err


def test_a_preset_with_resume_gets_a_note_and_changes_nothing(cli, no_report, tiny_run):
    shutil.copytree(tiny_run, "run")
    assert not lines_with("--preset", cli("train", "--resume", "--out", "run").err)
    err = cli("train", "--resume", "--out", "run", "--preset", "paper").err
    (note,) = lines_with("--preset", err)
    assert "no effect" in note
    assert saved("run") == saved(tiny_run)


def test_an_aid_of_older_runs_gets_a_note_on_a_new_run_and_changes_nothing(
    cli, no_report, tiny_run, photo
):
    training = cli("train", *TINY, "--fluency", 3, "--out", "run")
    torch.testing.assert_close(weights("run"), weights(tiny_run), rtol=0, atol=0)
    sampling = cli("sample", "--run", "run", "--image", photo, "--fluency", 3)
    assert sampling.out == cli("sample", "--run", tiny_run, "--image", photo).out
    for result in (training, sampling):
        (note,) = lines_with("--fluency", result.err)
        assert "no effect" in note


def test_damaged_runs_do_not_block_resuming_another(cli, no_report, own_photos):
    for number, text in enumerate(["{", "[]", '{"format": 99}', '{"format": 3, "settings": 1}']):
        Path(f"runs/{number}").mkdir(parents=True)
        Path(f"runs/{number}/config.json").write_text(text)
    cli("train", *TINY, "--task", "i2t", "--steps", 1, "--limit", 2, "--data", own_photos)
    assert "1 of 2 steps" in cli("train", "--resume", "--data", own_photos, "--steps", 2).err
    assert "2 of 3 steps" in cli("train", "--resume", "--steps", 3).err


@pytest.mark.parametrize("flag", ["--caption-steps", "--paint-steps", "--width"])
@pytest.mark.parametrize("huge", [10**9, 10**30])
def test_a_huge_setting_is_refused_in_one_line_before_any_work(cli, flag, huge):
    cli("train", *TINY, flag, huge, fails=f"{flag}: {huge} is out of range")
    assert os.listdir() == []


@pytest.fixture(scope="module", params=[("float32", 2), ("bfloat16", 1)], ids=str)
def two_processes(request, tmp_path_factory):
    """A training under torchrun: its folder, its standard error, and what each process did."""
    precision, accumulate = request.param
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun = ["-m", "torch.distributed.run", *loopback, "--local-addr", "127.0.0.1"]
    # From this batch size on, any CPU convolves with the kernels that one with bfloat16 uses.
    flags = [*TINY, "--gan-batch-size", 16, "--accumulate", accumulate]
    with chdir(tmp_path_factory.mktemp("two")):
        shutil.copy(ROOT / "tests" / "spy_on_rank.py", ".")
        result = python(*torchrun, "--nproc-per-node", 2, "spy_on_rank.py", ROOT, precision, *flags)
        assert result.returncode == 0, result.stderr
        ranks = [torch.load(f"rank{rank}.pt") for rank in range(2)]
        assert len(ranks[0]["photos"]) == 6 * accumulate  # batches, in TINY's six steps
        return Path.cwd(), result.stderr, ranks


def test_two_processes_see_different_photos_end_with_equal_weights_and_one_writes(two_processes):
    folder, stderr, (first, second) = two_processes
    assert "strides" not in stderr
    assert sorted(first["photos"][0] + second["photos"][0]) == list(range(8))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert first["writes"] and not second["writes"]
    assert os.listdir(folder / "runs") == ["scenes"]


def test_two_processes_exchange_gradients_once_a_step_however_many_batches_it_has(two_processes):
    *_, ranks = two_processes
    assert [rank["exchanges"]["UnifiedTransformer"] for rank in ranks] == [6, 6]
