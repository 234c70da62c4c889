import pytest
import torch

import train
from borrowed.muon import Muon, orthogonalise
from run_folder import load_run


@pytest.mark.parametrize("rows", [4, 12])
def test_weak_and_strong_directions_come_out_about_as_long(rows):
    left, _, right = torch.linalg.svd(torch.randn(rows, 8), full_matrices=False)
    strengths = torch.logspace(0, -1.5, len(right))
    after = left.T @ orthogonalise(left * strengths @ right) @ right.T
    torch.testing.assert_close(after, after.diag().diag(), atol=1e-4, rtol=0)
    assert after.diag().min() > 0.6 and after.diag().max() < 1.25


def test_a_step_goes_downhill_by_the_learning_rate_and_remembers_the_last_gradient():
    matrix = torch.zeros(16, 16)
    optimizer = Muon([matrix], weight_decay=0)
    optimizer.param_groups[0]["lr"] = 0.01
    matrix.grad = 1000 * torch.eye(16)
    optimizer.step()
    first = matrix.clone()
    assert (first.diag() < 0).all()
    assert first.square().mean().sqrt() == pytest.approx(0.006, rel=0.35)
    matrix.grad = torch.zeros(16, 16)
    optimizer.step()
    torch.testing.assert_close(matrix, 2 * first)


def test_every_weight_has_one_optimizer_and_the_blocks_matrices_have_muon(tiny_run):
    run = load_run(tiny_run, "cpu")
    held = {
        name: [id(weight) for group in optimizer.param_groups for weight in group["params"]]
        for name, optimizer in train.make_optimizers(run.transformer, run.config).items()
    }
    (block,) = run.transformer.blocks
    assert held["muon"] == [id(x.weight) for x in (block.qkv, block.mix, block.up, block.down)]
    assert sorted(held["muon"] + held["optimizer"]) == sorted(map(id, run.transformer.parameters()))
