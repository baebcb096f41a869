"""NNCF, without its habit of printing and of changing the host's logging."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_IN_USE = threading.Lock()


@contextmanager
def quiet_nncf() -> Iterator[Any]:
    with _IN_USE:
        logger_class = logging.getLoggerClass()
        import nncf
        from nncf.common.logging import track_progress

        logging.setLoggerClass(logger_class)  # the import replaces it for everyone
        logger = logging.getLogger("nncf")
        bars = {name: getattr(track_progress, name) for name in ("Progress", "WeightedProgress")}
        was_disabled, logger.disabled = logger.disabled, True
        for name, bar in bars.items():  # NNCF has no switch for its progress bars
            setattr(track_progress, name, partial(_hidden, bar))
        try:
            yield nncf
        finally:
            logger.disabled = was_disabled
            for name, bar in bars.items():
                setattr(track_progress, name, bar)


def _hidden(bar: Any, *columns: Any, **options: Any) -> Any:
    return bar(*columns, **options | {"disable": True})
