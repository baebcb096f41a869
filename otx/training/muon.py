"""Muon, an optimizer for weight matrices (Jordan et al., 2024), at AdamW's learning rate (Liu et al., 2025).

It moves a matrix equally far in all directions of its gradient, and so needs far fewer steps than AdamW. The versions
in torch and timm always compute in bfloat16, which is very slow on a CPU that lacks it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ADAMW_UPDATE_SIZE = 0.2  # the usual root mean square of its update, at a learning rate of 1
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_FACTORS = 5, (3.4445, -4.775, 2.0315)
# A narrower matrix is an output layer. For a wider one, the update would cost as much as the gradient does.
_LEAST_SIDE, _MOST_SIDE = 32, 384


def suits_muon(weight: Tensor) -> bool:
    is_depthwise = weight.ndim > 2 and weight.shape[1] == 1
    return weight.ndim > 1 and not is_depthwise and _LEAST_SIDE <= min(len(weight), weight[0].numel()) <= _MOST_SIDE


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values brought near to 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_FACTORS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon:
    """Takes over the suitable weights of another optimizer's groups, at those groups' rates and weight decay."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.momenta: dict[int, Tensor] = {}  # by the weight's position in the groups

    @torch.no_grad()
    def step(self, groups: Iterable[Mapping[str, Any]]) -> None:
        """Update those weights and remove their gradients, so that the other optimizer passes over them."""
        weights = [(weight, group) for group in groups for weight in group["params"]]
        for position, (weight, group) in enumerate(weights):
            if weight.grad is None or not suits_muon(weight):
                continue
            earlier = self.momenta[position].to(weight) if position in self.momenta else torch.zeros_like(weight)
            momentum = self.momenta[position] = earlier.lerp_(weight.grad, 1 - _MOMENTUM)
            nesterov = weight.grad.lerp(momentum, _MOMENTUM)
            update = orthogonalized(nesterov.flatten(1).to(self.dtype))
            size = _ADAMW_UPDATE_SIZE * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * size)
            weight.grad = None
