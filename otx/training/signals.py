"""What signals do to the programs of otx: the command line and the ranks. The library installs no handler itself."""

import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

logger = logging.getLogger(__name__)

DEBUGGER_PORT = "OTX_DEBUGGER_PORT"
HAS_USER_SIGNALS = hasattr(signal, "SIGUSR1")

_stop_requests: list[threading.Event] = []  # one for each piece of work that can save itself before it stops
stack_relays: list[Callable[[], None]] = []  # each asks some other processes for their stacks too


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler sends it. It unwinds a run as Ctrl-C does."""


@contextmanager
def deferring_termination() -> Iterator[threading.Event]:
    """Within this, SIGTERM sets the event and raises nothing."""
    _stop_requests.append(request := threading.Event())
    try:
        yield request
    finally:
        _stop_requests.remove(request)


@contextmanager
def handling_signals() -> Iterator[None]:
    """SIGTERM stops the work, SIGUSR1 logs the stacks, and SIGUSR2 opens a debugger if that was asked for."""
    is_stopping = False

    def terminate(*_: object) -> None:
        nonlocal is_stopping
        was_stopping, is_stopping = is_stopping, True
        for request in _stop_requests:
            request.set()
        if not (_stop_requests or was_stopping):  # a scheduler may send it twice
            raise Terminated

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
            if HAS_USER_SIGNALS:
                undo.enter_context(_logging_stacks())
                undo.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, lambda *_: _debug_here()))
        yield


def open_debugger(rank: int = 0) -> str:
    """Listen for a debugger without waiting for it, and say what came of that."""
    port = os.environ.get(DEBUGGER_PORT, "")
    if not port.isdecimal():
        return f"To open a debugger on SIGUSR2, start the run with {DEBUGGER_PORT} set to a port, or 0 for a free one."
    try:
        import debugpy

        host, bound = debugpy.listen(("127.0.0.1", int(port) and int(port) + rank))
    except ImportError:
        return 'The debugger needs debugpy. Run `pip install ".[debug]"` in the folder with the source of otx.'
    except (RuntimeError, OSError, ValueError) as error:
        return f"Process {os.getpid()} opened no debugger: {error}"
    return f"Process {os.getpid()} listens for a debugger at {host}:{bound}."


def _debug_here() -> None:
    logger.warning("%s", open_debugger())


@contextmanager
def _logging_stacks() -> Iterator[None]:
    """faulthandler answers even while the main thread is stuck in native code, but it writes only to a descriptor."""
    reading, writing = os.pipe()

    def relay() -> None:
        while text := os.read(reading, 1 << 16):
            closed.wait(0.1)  # a dump comes in many small writes
            os.set_blocking(reading, False)
            with suppress(BlockingIOError):
                text += os.read(reading, 1 << 16)
            os.set_blocking(reading, True)
            message = f"The stacks of process {os.getpid()}:\n{text.decode(errors='replace').rstrip()}"
            record = logger.makeRecord(logger.name, logging.WARNING, __file__, 0, message, (), None)
            for handler in list(logging.getLogger("otx").handlers):
                if not isinstance(handler, logging.NullHandler):
                    handler.emit(record)  # past the filter by which a run's log keeps to its own thread
            for ask in list(stack_relays):
                ask()
        os.close(reading)

    closed = threading.Event()
    (thread := threading.Thread(target=relay, name="stacks", daemon=True)).start()
    faulthandler.register(signal.SIGUSR1, writing)
    try:
        yield
    finally:
        faulthandler.unregister(signal.SIGUSR1)
        closed.set()
        os.close(writing)
        thread.join(1)  # a forked child may hold the pipe open
