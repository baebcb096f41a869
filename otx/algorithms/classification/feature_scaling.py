"""How features are scaled for the head: all by one factor, or each channel by its own deviation.

Scaling each channel amplifies early layers, which see colour, texture and background. That gains where new images
resemble those of training, and loses where they show other scenes. Only validation can tell which holds.
"""

import torch
from torch import Tensor

_SMALLEST_DEVIATION = 0.1  # of the mean one: a channel that is silent on the training set must not be amplified
_RIDGE = 0.1
_FEWEST_VALIDATION_IMAGES = 20
_STANDARD_ERRORS = 2  # by which scaling each channel has to win, since one factor is the safer choice


def common_divisor(deviation: Tensor) -> Tensor:
    return deviation.square().mean().sqrt().expand_as(deviation)


def channel_divisor(deviation: Tensor) -> Tensor:
    return deviation.clamp(min=_SMALLEST_DEVIATION * float(deviation.mean()))


def channel_scaling_wins(train: Tensor, train_truth: Tensor, val: Tensor, val_truth: Tensor) -> bool:
    """Whether ridge regression has a clearly lower Brier score with `channel_divisor` than with `common_divisor`.

    The features are images x channels, and the truth is images x labels.
    """
    if len(train) < 2 or len(val) < _FEWEST_VALIDATION_IMAGES:
        return False
    centre, deviation = train.mean(0), train.std(0)
    errors = []
    for divisor in (common_divisor(deviation), channel_divisor(deviation)):
        to_unit_length = 1 / (divisor.clamp(1e-6) * len(divisor) ** 0.5)
        predicted = _ridge((train - centre) * to_unit_length, train_truth, (val - centre) * to_unit_length)
        errors.append((predicted.clamp(0, 1) - val_truth).square().sum(1))
    gains = errors[0] - errors[1]
    return bool(gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)


def _ridge(train: Tensor, truth: Tensor, val: Tensor) -> Tensor:
    """The predictions for `val`. The dual form is the cheaper one, since there are fewer images than channels."""
    prior = truth.mean(0)
    weights = torch.linalg.solve(train @ train.T + _RIDGE * torch.eye(len(train)), truth - prior)
    return val @ train.T @ weights + prior
