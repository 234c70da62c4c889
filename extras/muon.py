"""A second optimizer, not in the paper: Muon (Jordan et al. 2024), for the blocks' matrices.

A matrix's gradient is mostly a few strong directions. Muon steps as far along the weak ones, so a
small model learns rare things, such as which colour stands where, in far fewer steps than by AdamW.
"""

import torch
from torch import Tensor

from support.devices import mixed_precision

_MOMENTUM = 0.9
_ITERATIONS = 5  # with these coefficients, Jordan's, they bring each singular value near 1
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_STEP = 0.6  # a weight's typical step, in learning rates: three times AdamW's, of about 0.2


def orthogonalise(matrix: Tensor) -> Tensor:
    """U S V' -> about U V', by Newton-Schulz iteration, which needs only multiplications."""
    if matrix.shape[0] > matrix.shape[1]:  # the same result, with smaller products
        return orthogonalise(matrix.T).T
    a, b, c = _COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=1e-7)  # no singular value is now above 1
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G G
        x = torch.addmm(x, polynomial, x, beta=a)  # a x + that x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            with mixed_precision(matrix.device):
                direction = orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM))  # Nesterov's
            size = _STEP * max(matrix.shape) ** 0.5  # U V' has entries of about 1 / that root
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(direction, alpha=group["lr"] * size)
