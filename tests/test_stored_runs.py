"""A run that any release saved opens whole. stored/pins.py says how the pins were made."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from stored import pins

from data import load_dataset
from run_folder import Seen, load_run, read_config, steps_done
from support.checkpoints import Checkpoint

PHOTO = "cache/scenes/0.png"
LEGACY = [name for name in pins.runs() if name < "format_3"]
STOPPED = {"format_3/adamw": 40, "format_3/muon": 40, "format_3/tuned": 20, "format_4/stopped": 20}


@pytest.mark.parametrize("name", pins.runs())
def test_it_loads_every_tensor_and_gives_the_same_logits_and_pixels(name, capsys):
    run = load_run(pins.FOLDER / name, "cpu")
    assert "lacks the setting" not in capsys.readouterr().err
    loaded = {"transformer": run.transformer.state_dict(), "generator": run.generator.state_dict()}
    for part, state in (loaded | {"codebook": vars(run.codebook)}).items():
        for key, stored in load_file(run.folder / f"{part}.safetensors").items():
            assert state[key].flatten().tolist() == stored.flatten().tolist(), key
    pinned = load_file(pins.FOLDER / "pins.safetensors")
    for key, output in pins.outputs(name).items():
        torch.testing.assert_close(output, pinned[key], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", pins.runs())
def test_it_exports_captions_paints_and_edits(cli, name):
    pins.lay_out(name)
    cli("run_folder", name, "exported")
    for run in (name, "exported"):
        captions = cli("sample", "--run", run, "--image", PHOTO).out.splitlines()
        assert len(captions) == 5 and all(text and "[" not in text for text in captions)
    filled = cli("sample", "--run", name, "--image", PHOTO, "--text", "a [MASK] at [MASK]").out
    assert filled.split()[::2] == ["a", "at"] and len(filled.split()) == 4 and "[" not in filled
    for edit in ([], ["--edit", PHOTO, "--box", 0, 0.5, 1, 1]):
        out = f"{len(edit)}.png"
        cli("sample", "--run", name, "--text", "a red circle", "--out", out, *edit)
        assert Image.open(out).size == (Image.open(PHOTO).size if edit else (32, 32))


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes_from_its_own_state_and_data(cli, name, monkeypatch, no_report):
    pins.lay_out(name)
    has_gan = Path(name, "generator.log.jsonl").exists()
    if has_gan:
        Path(name, pins.GAN_CHECKPOINT).write_bytes(pins.gan_checkpoint())
    resume = ["train", "--resume", "--out", name, "--steps", STOPPED[name] + 2]
    Path("fewer.jsonl").write_text("\n".join(Path("mine.jsonl").read_text().splitlines()[1:]))
    cli(*resume, "--data", "fewer.jsonl", fails="has changed")

    def check_then_train(checkpoint, last, steps_until=Checkpoint.steps_until):
        for key, stored in load_file(checkpoint.path).items():
            part, index, field = key.split("/")
            holder = checkpoint.parts[part]
            if isinstance(holder, torch.nn.Module):
                assert holder.state_dict()[field].equal(stored), key
            else:
                parameter = [p for g in holder.param_groups for p in g["params"]][int(index)]
                assert holder.state[parameter][field].equal(stored), key
                assert stored.shape in ((), parameter.shape), key
        return steps_until(checkpoint, last)

    monkeypatch.setattr(Checkpoint, "steps_until", check_then_train)
    cli(*resume, *["--gan-steps", 6] * has_gan)
    assert steps_done(Path(name), "transformer") == STOPPED[name] + 2
    assert not has_gan or steps_done(Path(name), "generator") == 6


@pytest.mark.parametrize("name", LEGACY)
def test_formats_1_and_2_cannot_resume_but_start_a_new_run(cli, name, no_report):
    pins.lay_out(name)
    cli("train", "--resume", "--out", name, fails=f"--init {name}")
    cli("train", "--init", name, "--data", "mine.jsonl", "--steps", 1, "--out", "new")
    old, new = load_run(name, "cpu"), load_run("new", "cpu")
    assert list(new.vocabulary.words)[: len(old.vocabulary.words)] == list(old.vocabulary.words)
    assert new.transformer.codes.equal(old.transformer.codes)


@pytest.mark.parametrize("name", sorted(set(pins.runs()) - {"format_1"}))  # which kept no record
def test_what_it_and_its_parent_trained_on_is_still_seen(name):
    pins.lay_out(*{name, "format_3/muon"})
    seen = Seen(Path(name))
    dataset = load_dataset(read_config(Path(name)))
    known = {p.path.stem for s in dataset.values() for p in s if seen.has(p, Image.open(p.path))}
    own = {"3000", "3001", "3003", "3200", "3201"} if name == "format_3/tuned" else set()
    assert known == {"0", "1", "2", "3"} | own
