"""A cache of what a transformer's frozen blocks give for the validation images, which is the same in every epoch."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn


@dataclass(frozen=True)
class FrozenBlocks:
    """The first blocks of a transformer. Each takes the tokens of the one before it."""

    blocks: Sequence[nn.Module]
    tapped: Collection[int]  # the positions of those whose output is also a feature map


@runtime_checkable
class HasFrozenBlocks(Protocol):
    def frozen_blocks(self) -> FrozenBlocks | None: ...


class FrozenBlockCache:
    """For one thread on the CPU. Once it holds `most_bytes`, further batches are computed each time."""

    def __init__(self, learner: nn.Module, most_bytes: int) -> None:
        found = (module.frozen_blocks() for module in learner.modules() if isinstance(module, HasFrozenBlocks))
        self.frozen = next(filter(None, found), None)
        self.free_bytes = most_bytes
        self._by_input: dict[bytes, dict[int, Tensor]] = {}
        self._outputs: dict[int, Tensor] = {}  # of the batch that is passing through, by the block's position

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this, the frozen blocks answer from the cache."""
        with ExitStack() as undo:
            for position, block in enumerate(self.frozen.blocks if self.frozen else ()):
                block.forward = partial(self._forward, position)
                undo.callback(delattr, block, "forward")
            yield

    def _forward(self, position: int, tokens: Tensor, **options: Any) -> Tensor:
        if position == 0:
            key = hashlib.sha256(tokens.numpy().tobytes()).digest()
            self._outputs = self._by_input.get(key) or self._compute(key, tokens, options)
        return self._outputs.get(position, tokens)  # nothing reads the output of a block that is not in there

    def _compute(self, key: bytes, tokens: Tensor, options: dict[str, Any]) -> dict[int, Tensor]:
        assert self.frozen is not None
        outputs, last = {}, len(self.frozen.blocks) - 1
        for position, block in enumerate(self.frozen.blocks):
            tokens = type(block).forward(block, tokens, **options)
            if position == last or position in self.frozen.tapped:
                outputs[position] = tokens
        size = sum(output.nbytes for output in outputs.values())
        if size <= self.free_bytes:
            self._by_input[key] = outputs
            self.free_bytes -= size
        return outputs
