"""No run is lost, overwritten, or silently continued on other data."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchvision
from conftest import TINY
from safetensors.torch import load_file

import processes
import scenes
import train
from console import InputError
from files.runs import locked
from model import Transformer
from phrases import Phrases, count_triples
from run_folder import load_run, save_run

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = [*TINY, "--task", "i2t", "--steps", 1]


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}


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
def test_resuming_on_a_changed_dataset_is_refused_and_names_the_change(
    cli, own_photos, change, named
):
    cli("train", *QUICK, "--data", own_photos, "--limit", 0)
    change(own_photos)
    cli("train", "--resume", "--steps", 2, fails=named)


def test_a_dataset_that_was_only_moved_resumes(cli, own_photos):
    cli("train", *QUICK, "--data", own_photos)
    own_photos.rename("moved")
    result = cli("train", "--resume", "--out", "runs/mine", "--data", "moved", "--steps", 2)
    assert "1 of 2 steps were already done" in result.err


def test_two_trainings_cannot_share_a_folder(cli, tiny_run):
    shutil.copytree(tiny_run, "run")
    before = contents("run")
    with locked(Path("run")):
        cli("train", "--resume", "--out", "run", "--steps", 9, fails="another training")
    assert contents("run") == before


def test_a_run_that_stopped_before_its_first_checkpoint_does_not_caption(cli, photo, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(train, "task_losses", interrupt)
        cli("train", *QUICK)
    cli("sample", "--run", "runs/scenes", "--image", photo, fails="untrained")
    cli("run_folder", "runs/scenes", "exported", fails="untrained")
    cli("train", "--resume", "--device", "cpu")
    assert cli("sample", "--run", "runs/scenes", "--image", photo).out


def test_a_torn_file_in_the_cache_is_computed_again(cli):
    cli("train", *QUICK)
    file = next(Path("cache").rglob("*.safetensors"))
    whole = load_file(file)
    whole = {name: tensor.clone() for name, tensor in whole.items()}
    os.truncate(file, file.stat().st_size // 2)
    cli("train", *QUICK)
    torch.testing.assert_close(load_file(file), whole, atol=1e-2, rtol=1e-2)


def test_features_that_are_not_finite_are_refused_and_never_cached(cli):
    state = torchvision.models.resnet18().state_dict()
    state["conv1.weight"][0] = torch.nan
    torch.save(state, "bad.pth")
    cli("train", *QUICK[1:], "--weights", "bad.pth", fails="bad.pth: gives NaN")
    assert not list(Path("cache").rglob("*.safetensors"))


def test_a_detector_with_a_dead_channel_is_not_run_at_epsilon_zero():
    state = torchvision.models.resnet18().state_dict()
    state = {f"backbone.body.{key}": x for key, x in state.items() if "num_batches" not in key}
    state["backbone.body.bn1.running_var"][0] = 0
    torch.save(state, "detector.pth")
    backbone = train.Backbone("resnet18", "detector.pth")
    assert backbone(torch.rand(1, 3, 64, 64))[-1].isfinite().all()


def test_an_export_holds_no_path_and_works_after_its_sources_are_gone(cli, own_photos, photo):
    torch.save(torchvision.models.resnet18().state_dict(), "own.pth")
    cli("train", *QUICK[1:], "--bert", "random", "--weights", "own.pth", "--out", "first")
    cli("train", "--init", "first", "--data", own_photos, "--steps", 1, "--out", "second")
    cli("run_folder", "second", "exported")
    saved = json.loads(Path("exported/config.json").read_text())["settings"]
    assert (saved["init"], saved["data"], saved["weights"]) == ("first", "mine", "backbone.pth")
    Path("own.pth").unlink()
    Path("exported").rename("elsewhere")
    assert cli("sample", "--run", "elsewhere", "--image", photo).out


def test_a_loaded_run_does_not_keep_its_files_mapped(tiny_run):
    """Windows cannot replace a mapped file. A mapped tensor would change along with its file."""
    shutil.copytree(tiny_run, "run")
    run = load_run("run", "cpu")
    before = run.codebook.centroids.clone()
    with open("run/codebook.safetensors", "r+b") as file:
        file.write(bytes(os.path.getsize(file.name)))
    assert run.codebook.centroids.equal(before)


def test_training_first_says_what_it_understood(cli, own_photos):
    err = cli("train", *QUICK, "--data", own_photos, "--limit", 0).err
    told, _ = err.split("features", 1)
    assert "file_name" in told and "text" in told
    assert told.count(".jpg: ") == 3
    counts = [line.split() for line in told.splitlines() if line.endswith(" captions")]
    assert [words[0] for words in counts] == ["train:", "val:", "test:"]
    assert sum(int(words[1]) for words in counts) == 20
    assert sum(int(words[3]) for words in counts) == 77  # 1 to 7 in turn: 28 + 28 + 21


def test_processes_do_not_share_one_named_gpu_or_ask_for_a_missing_nccl(monkeypatch):
    monkeypatch.setattr(processes, "WORLD_SIZE", 2)
    with pytest.raises(InputError, match="every process on one GPU"):
        processes.own_device("cuda:0")
    for has_nccl, backend in [(True, "nccl"), (False, "gloo")]:
        monkeypatch.setattr("torch.distributed.is_nccl_available", lambda has=has_nccl: has)
        assert processes._backend(torch.device("cuda")) == backend
        assert processes._backend(torch.device("cpu")) == "gloo"


def test_a_run_resumes_and_is_scored_on_the_splits_that_it_recorded(cli, monkeypatch):
    """Release 0.2 hashed whole names as soon as two photos shared a file name."""
    names = [f"a/{number}.png" for number in range(30)] + ["b/0.png"]
    for number, name in enumerate(names):
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        scenes.draw(number).save(Path("mine", name))
    Path("mine/captions.csv").write_text("image,caption\n" + ",a shape\n".join([*names, ""]))
    with monkeypatch.context() as patch:
        patch.setattr("data._file_names_tell_apart", lambda _: False)
        cli(
            "train", *QUICK, "--data", "mine", "--limit", 0, "--attention", "causal", "--out", "old"
        )
    assert "1 of 2 steps" in cli("train", "--resume", "--out", "old", "--steps", 2).err
    assert "trained on 0 of" in cli("evaluate", "--run", "old").err
    assert "trained on 0 of" not in cli("evaluate", "--run", "old", "--data", "mine").err


def test_a_tuned_run_has_trained_on_its_parents_photos(cli, tiny_run, own_photos):
    scenes.draw(99).save("mine/0.jpg")
    cli("train", "--init", tiny_run, "--data", own_photos, "--task", "i2t", "--steps", 1)
    Path("seen.csv").write_text(f"image,caption,split\n{scenes.scene_file(0)},a shape,test\n")
    assert "trained on 1 of" in cli("evaluate", "--run", "runs/mine", "--data", "seen.csv").err


def test_resume_passes_over_a_newer_folder_that_is_no_run(cli):
    cli("train", *QUICK)
    Path("runs/other").mkdir()
    Path("runs/other/config.json").write_text('{"lr": 1}')
    assert "1 of 2 steps" in cli("train", "--resume", "--steps", 2).err


def test_a_run_that_a_program_gives_the_older_model_is_saved_as_an_older_run(tiny_run):
    run = load_run(tiny_run, "cpu")
    model = Transformer(run.config, run.transformer.words.data, run.transformer.codes, 128)
    phrases = Phrases(count_triples([[3, 4]]), len(model.words))
    save_run(replace(run, transformer=model, phrases=phrases), Path("built"))
    assert load_run("built", "cpu").transformer.words.equal(model.words)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--gan-steps", 5], "--gan-steps has no effect"),
        (["--paint-every", 2], "--paint-every has no effect"),
        (["--task", "t2i", "--unlikelihood", 1], "--unlikelihood has no effect"),
        (["--images", "nowhere"], "--images has no effect"),
        (["--bert", "minilm"], "--bert has no effect"),
        (["--seed", 1, "--seed", 2], "the earlier --seed has no effect"),
        (["--seen-cells", 15], "read as 3 x 3"),
        (["--cell-masking", "uniform"], "the model of release 0.2"),
    ],
)
def test_a_setting_that_does_not_act_as_given_gets_a_note(cli, flags, said):
    assert said in cli("train", *QUICK, *flags).err
