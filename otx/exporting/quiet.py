"""Keeps NNCF and torch's exporters from printing, and from changing the logging of the host program."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_NNCF_IN_USE = threading.Lock()


@contextmanager
def quiet_nncf() -> Iterator[Any]:
    """Yield the `nncf` module, which prints nothing meanwhile. The host's logging is left as it was."""
    with _NNCF_IN_USE, mute_loggers("torch.utils.cpp_extension"):  # on import, that one warns of a missing CUDA
        logger_class = logging.getLoggerClass()
        import nncf
        from nncf.common.logging import track_progress

        logging.setLoggerClass(logger_class)  # NNCF's import replaces it for the whole process
        bars = {name: getattr(track_progress, name) for name in ("Progress", "WeightedProgress")}
        for name, bar in bars.items():  # NNCF has no switch for its progress bars
            setattr(track_progress, name, partial(_make_disabled_bar, bar))
        try:
            with mute_loggers("nncf"):
                yield nncf
        finally:
            for name, bar in bars.items():
                setattr(track_progress, name, bar)


@contextmanager
def mute_loggers(*names: str) -> Iterator[None]:
    """Disable loggers for a while.

    Args:
        names: The loggers' names. Their children are not affected.
    """
    before = {logger: logger.disabled for logger in map(logging.getLogger, names)}
    for logger in before:
        logger.disabled = True
    try:
        yield
    finally:
        for logger, was_disabled in before.items():
            logger.disabled = was_disabled


def _make_disabled_bar(bar: Any, *columns: Any, **options: Any) -> Any:
    return bar(*columns, **options | {"disable": True})
