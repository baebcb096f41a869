"""NNCF, kept from printing, from changing the logging of its host and from importing torch."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

_IN_USE = threading.Lock()


class _WithoutTorch:
    """NNCF imports torch wherever it is installed, only to ask whether a model is torch's. That takes seconds."""

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # NNCF also looks torch up without importing it, and that must not fail.
        importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if name in ("torch", "nncf.torch") and importing and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(f"{name} is not needed to quantize an OpenVINO model", name=name)


@contextmanager
def quiet_nncf(with_torch: bool = False) -> Iterator[Any]:
    with _IN_USE, nullcontext() if with_torch else _WithoutTorch():
        logger_class = logging.getLoggerClass()
        with _muted("torch.utils.cpp_extension"):  # it remarks on a missing CUDA when it is imported
            import nncf
        from nncf.common.logging import track_progress

        logging.setLoggerClass(logger_class)  # the import replaces it for everyone
        bars = {name: getattr(track_progress, name) for name in ("Progress", "WeightedProgress")}
        for name, bar in bars.items():  # NNCF has no switch for its progress bars
            setattr(track_progress, name, partial(_hidden, bar))
        try:
            with _muted("nncf"), _muted("torch.utils.cpp_extension"):
                yield nncf
        finally:
            for name, bar in bars.items():
                setattr(track_progress, name, bar)


@contextmanager
def _muted(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _hidden(bar: Any, *columns: Any, **options: Any) -> Any:
    return bar(*columns, **options | {"disable": True})
