"""A second optimizer, not in the paper: Muon (Jordan et al. 2024), for the blocks' matrices.

A matrix's gradient is mostly a few strong directions. Muon steps as far along the weak ones, so a
small model learns rare things, such as which colour stands where, in far fewer steps than by AdamW.
On a CPU, `torch.optim.Muon` takes over ten times as long as this.
"""

import torch
from torch import Tensor

from support.devices import mixed_precision

_MOMENTUM = 0.9
_STEP = 0.6  # a weight's typical step, in learning rates: three times AdamW's, of about 0.2


def orthogonalise(matrices: Tensor) -> Tensor:
    """U S V' -> about U V' for each of a stack, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # the same result, with smaller products
        return orthogonalise(matrices.mT).mT
    a, b, c = 3.4445, -4.7750, 2.0315  # Jordan's: five rounds bring each singular value near 1
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G G
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a x + that x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        trained = [matrix for matrix in group["params"] if matrix.grad is not None]
        for shape in {matrix.shape for matrix in trained}:  # a stack takes fewer operations
            matrices = [matrix for matrix in trained if matrix.shape == shape]
            updates = []
            for matrix in matrices:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                updates.append(matrix.grad.lerp(momentum, _MOMENTUM))  # Nesterov's
            with mixed_precision(matrices[0].device):
                directions = orthogonalise(torch.stack(updates))
            size = _STEP * max(shape) ** 0.5  # U V' has entries of about 1 / that root
            for matrix, direction in zip(matrices, directions, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(direction, alpha=group["lr"] * size)
