"""Parameters for the methods that learn in one pass, without gradients. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from otx.algorithms.parameters import AugmentationParameters
from otx.exporting.options import OptimizationLimits

NO_EFFECT = "Has no effect, since this method does not train by gradient."
GRADIENT_PARAMETERS = (
    "num_iters",
    "learning_rate",
    "backbone_rate_factor",
    "learning_rate_warmup_iters",
    "weight_decay",
    "gradient_clip",
    "weight_averaging",
    "head_steps",
    "head_batch_size",
    "head_learning_rate",
    "head_views",
    "sampling",
    "train_fraction",
    "enable_early_stopping",
    "early_stop_start",
    "early_stop_patience",
    "mixed_precision",
    "auto_adapt_batch_size",
)
AUGMENTATIONS = tuple(each.name for each in fields(AugmentationParameters))


def without_effect(*names: str) -> Callable[[Any], Any]:
    """A class decorator, placed below `@dataclass`, that marks inherited parameters as unused.

    They keep their types, limits and defaults, so that stored models and settings which hold them still open.
    """

    def mark(cls: Any) -> Any:
        for name in names:
            inherited = cls.__dataclass_fields__[name]
            # A class that changes only a default leaves the limits with its base.
            declarations = (base.__dataclass_fields__[name].metadata for base in cls.__mro__)
            facts = {**next(filter(None, declarations)), "unused": True, "hpo": False, "description": NO_EFFECT}
            setattr(cls, name, field(default=inherited.default, metadata=facts))
            cls.__annotations__[name] = inherited.type
        return cls

    return mark


@dataclass(frozen=True)
@without_effect("max_epochs", "learning_rate_factor")
class OnePassOptimization(OptimizationLimits):
    """There is no quantization-aware training."""
