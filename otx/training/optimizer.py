"""The optimizer step, the learning rate schedule and the exponential moving average (EMA) of the weights."""

import logging
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from otx.api.errors import OTXError
from otx.training.hardware import half_precision_type
from otx.training.learner import Learner
from otx.training.loaders import StepExamples, collate
from otx.training.parameters import TrainerParameters
from otx.training.ranks import FlatCopy, Ranks
from otx.training.seeding import seeded_torch
from otx.training.signals import is_out_of_memory

logger = logging.getLogger(__name__)

_EXPORTER = threading.Lock()
_USERS_CHANGED = threading.Condition()
_users: list[int] = []
BAD_STEPS_BEFORE_FP32 = 5
BAD_STEPS_BEFORE_FAILING = 15
_SHORTEST_HORIZON = 10
_FINAL_FACTOR = 0.02
_MOMENTUM = 0.9
_ADAMW_UPDATE_SIZE = 0.2  # the usual root mean square of its update, at a learning rate of 1
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_FACTORS = 5, (3.4445, -4.775, 2.0315)
# A narrower matrix is an output layer. For a wider one, the update would cost as much as the gradient does.
_LEAST_SIDE, _MOST_SIDE = 32, 384


@contextmanager
def exclusive_export() -> Iterator[None]:
    """Wait for other exports and for every `outside_export` block to end, and hold back new ones.

    A host may run tasks in several threads. torch's exporters keep their state in globals, and an optimizer that is
    called meanwhile writes to that state, and crashes.
    """
    with _EXPORTER:
        with _USERS_CHANGED:
            _USERS_CHANGED.wait_for(lambda: not _users)
        yield


@contextmanager
def outside_export() -> Iterator[None]:
    """For code that calls an optimizer. Any number of threads may be inside at once. Do not nest it."""
    with _EXPORTER, _USERS_CHANGED:
        _users.append(threading.get_ident())
    try:
        yield
    finally:
        with _USERS_CHANGED:
            _users.remove(threading.get_ident())
            _USERS_CHANGED.notify_all()


def suits_muon(weight: Tensor) -> bool:
    is_depthwise = weight.ndim > 2 and weight.shape[1] == 1
    return weight.ndim > 1 and not is_depthwise and _LEAST_SIDE <= min(len(weight), weight[0].numel()) <= _MOST_SIDE


def orthogonalize(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values brought near to 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_FACTORS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon:
    """An optimizer for weight matrices (Jordan et al., 2024), at AdamW's learning rate (Liu et al., 2025).

    It takes over the suitable weights of another optimizer's groups, at those groups' rates and weight decay.
    It moves a matrix equally far in all directions of its gradient, and so needs far fewer steps than AdamW. The
    versions in torch and timm always compute in bfloat16, which is very slow on a CPU that lacks it.
    """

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
            update = orthogonalize(nesterov.flatten(1).to(self.dtype))
            size = _ADAMW_UPDATE_SIZE * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * size)
            weight.grad = None


def warmup_cosine(step: int, warmup_steps: int, done: float) -> float:
    """The factor on the peak learning rate: a linear warm-up, and a cosine decay over the fraction `done`."""
    decay = _FINAL_FACTOR + (1 - _FINAL_FACTOR) * (1 + math.cos(math.pi * min(1.0, done))) / 2
    return min(1.0, (step + 1) / (warmup_steps + 1)) * decay


class OptimizerWrapper:
    """Updates the weights that require a gradient, with mixed precision, clipping and gradient accumulation."""

    @outside_export()
    def __init__(self, learner: Learner, settings: TrainerParameters, ranks: Ranks) -> None:
        self.learner = learner
        self.settings = settings
        self.ranks = ranks
        self.weights = [weight for weight in learner.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(_group_parameters(learner, settings), fused=True)
        self.autocast_type = half_precision_type(ranks.device) if settings.mixed_precision else None
        self.muon = Muon(torch.bfloat16 if self.autocast_type == torch.bfloat16 else torch.float32)
        self.scaler = torch.amp.GradScaler(ranks.device.type, 1024, enabled=self.autocast_type == torch.float16)
        self.accumulation_steps = 1  # the parts into which a batch is split to fit in memory
        self.skipped_in_a_row = 0
        self.skipped = 0
        self._ddp: DistributedDataParallel | None = None

    @outside_export()
    def step(self, inputs: StepExamples, learning_rate: float, keys: tuple[int, ...]) -> dict[str, float] | None:
        """One optimizer step, seeded by `keys`. Returns its losses, or None if a gradient was not finite."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        self.learner.train()
        buffers = FlatCopy(self.learner.buffers())  # a step that is skipped or tried again must leave no trace
        if self.ranks.size == 1:
            losses = self._backward_within_memory(inputs, keys, buffers)
        else:
            losses = self._backward_on_ranks(inputs, keys, buffers)
        self.scaler.unscale_(self.optimizer)
        # Gradients are already averaged over the ranks, so all of them skip the same steps.
        norm = nn.utils.clip_grad_norm_(self.weights, self.settings.gradient_clip or math.inf)
        norm_value, *loss_values = torch.stack([norm, *losses.values()]).tolist()  # the step's one wait for a GPU
        is_finite = math.isfinite(norm_value)
        if is_finite:
            if self.settings.use_muon:
                self.muon.step(self.optimizer.param_groups)
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.skipped_in_a_row = 0 if is_finite else self.skipped_in_a_row + 1
        if not is_finite:
            buffers.write_back()
            self._count_skipped_step()
        return dict(zip(losses, loss_values, strict=True)) if is_finite else None

    @outside_export()
    def state_dict(self) -> dict[str, Any]:
        return {
            "moments": self.optimizer.state_dict()["state"],
            "momenta": self.muon.momenta,
            "scaler": self.scaler.state_dict(),
            "parts": self.accumulation_steps,
        }

    @outside_export()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups stay as they were just built, so that settings given with a resume apply.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})
        self.muon.momenta = state["momenta"]
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.accumulation_steps = state["parts"]

    def _backward_on_ranks(self, inputs: StepExamples, keys: tuple[int, ...], buffers: FlatCopy) -> dict[str, Tensor]:
        if self._ddp is None:
            # A rank cannot retry in the middle of an all-reduce, so the size that fits is found before the first.
            self._backward_within_memory(inputs, keys, buffers)
            buffers.write_back()
            self.accumulation_steps = int(self.ranks.all_reduce_max(self.accumulation_steps)[0])
            self._ddp = DistributedDataParallel(self.learner, broadcast_buffers=False)
            if self.ranks.size > 2:  # DDP reorders its sums after one pass, so a resumed run would round differently
                self._backward(self._ddp, inputs, keys)
                buffers.write_back()
        return self._backward(self._ddp, inputs, keys)

    def _backward_within_memory(
        self, inputs: StepExamples, keys: tuple[int, ...], buffers: FlatCopy
    ) -> dict[str, Tensor]:
        size = min(len(examples) for examples in inputs.values())
        while True:
            try:
                return self._backward(self.learner, inputs, keys)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.accumulation_steps >= size or self.settings.auto_adapt_batch_size == "None":
                    raise OTXError(
                        f"Out of memory with {math.ceil(size / self.accumulation_steps)} examples at a time. Lower "
                        "learning_parameters.batch_size or input_size, or choose a smaller template."
                    ) from error
            buffers.write_back()
            self.accumulation_steps = min(size, self.accumulation_steps * 2)
            logger.warning("Out of memory: each batch of %d now runs in %d parts.", size, self.accumulation_steps)

    def _backward(self, module: Any, inputs: StepExamples, keys: tuple[int, ...]) -> dict[str, Tensor]:
        device = self.ranks.device
        size = len(next(iter(inputs.values())))
        parts = min(self.accumulation_steps, size)
        totals: dict[str, Tensor] = {}
        self.optimizer.zero_grad()
        for part in range(parts):
            batches = {name: collate(examples[part::parts], device) for name, examples in inputs.items()}
            share = len(range(part, size, parts)) / size
            skips_sync = isinstance(module, DistributedDataParallel) and part < parts - 1
            with module.no_sync() if skips_sync else nullcontext():
                with (
                    seeded_torch(device, *keys, self.ranks.rank, part),
                    # Any thread can empty autocast's cache of weights, which would change the gradients.
                    torch.autocast(
                        device.type, self.autocast_type, self.autocast_type is not None, cache_enabled=False
                    ),
                ):
                    losses = module(batches)
                total: Tensor = sum(losses.values(), torch.zeros((), device=device))
                self.scaler.scale(share * total).backward()
            totals = {name: totals.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
        return totals

    def _count_skipped_step(self) -> None:
        self.skipped += 1
        if self.skipped == 1:
            logger.warning("The loss or its gradient is not a number. Such steps are skipped.")
        if self.skipped_in_a_row == BAD_STEPS_BEFORE_FP32 and self.autocast_type is not None:
            logger.warning("Mixed precision keeps overflowing, so training goes on in FP32.")
            self.autocast_type = None
        if self.skipped_in_a_row >= BAD_STEPS_BEFORE_FAILING:
            raise OTXError(
                f"The loss was not a number for {self.skipped_in_a_row} steps in a row. The last good checkpoint is "
                "kept. Lower learning_parameters.learning_rate, and look for damaged images or annotations."
            )


def _group_parameters(learner: Learner, settings: TrainerParameters) -> list[dict[str, object]]:
    """The backbone has a learning rate of its own, and biases and norms have no weight decay."""
    in_backbone = {id(weight) for weight in learner.backbone_parameters()}
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for weight in learner.parameters():
        if weight.requires_grad:
            groups.setdefault((id(weight) in in_backbone, weight.ndim > 1), []).append(weight)
    return [
        {
            "params": weights,
            "rate_factor": settings.backbone_rate_factor if pretrained else 1.0,
            "weight_decay": settings.weight_decay if decays else 0.0,
        }
        for (pretrained, decays), weights in groups.items()
    ]


class EMA:
    """An exponential moving average of the trainable weights: a settled model, however early a run stops."""

    def __init__(self, module: nn.Module) -> None:
        # Checkpoints store these by position, so a new floating-point buffer in a model needs a migration.
        self._model_tensors = [weight.data for weight in module.parameters() if weight.requires_grad]
        self._model_tensors += [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        self.values = [tensor.clone() for tensor in self._model_tensors]

    def update(self, step: int, horizon: int) -> None:
        """Average over about `horizon` steps; over fewer at first, or the starting weights would dominate."""
        torch._foreach_lerp_(
            self.values, self._model_tensors, max(1 / max(_SHORTEST_HORIZON, horizon), 9 / (10 + step))
        )

    def load(self, values: list[Tensor]) -> None:
        torch._foreach_copy_(self.values, [value.to(self._model_tensors[0].device) for value in values])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this, the module holds the averaged weights."""
        own = [tensor.clone() for tensor in self._model_tensors]
        torch._foreach_copy_(self._model_tensors, self.values)
        try:
            yield
        finally:
            torch._foreach_copy_(self._model_tensors, own)
