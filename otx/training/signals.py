"""How the system stops a process: by signals, or for lack of memory.

Only the command line and the ranks handle signals; the library installs no handler. Nothing here imports torch.
"""

import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

logger = logging.getLogger(__name__)

DEBUGGER_PORT = "OTX_DEBUGGER_PORT"
HAS_USER_SIGNALS = hasattr(signal, "SIGUSR1")
SIGKILL = 9  # Windows has no name for it
_STDERR = 2  # `sys.stderr` may be a wrapper without a descriptor

_stop_requests: list[threading.Event] = []  # one for each run that saves a checkpoint before it stops
_stack_forwarders: list[Callable[[], None]] = []
_program_threads: list[threading.Thread] = []  # the main thread, while it handles signals
MEMORY_ADVICE = (
    "Lower --batch-size, --input-size or --mem-cache-size, choose a smaller template, or close other programs."
)
KILLED = "was killed, most often for lack of memory"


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
def forwarding_stack_requests(forward: Callable[[], None]) -> Iterator[None]:
    """Within this, SIGUSR1 also calls `forward`, which passes the signal on to child processes."""
    _stack_forwarders.append(forward)
    try:
        yield
    finally:
        _stack_forwarders.remove(forward)


@contextmanager
def handling_signals() -> Iterator[None]:
    """SIGTERM stops the work, SIGUSR1 prints the stacks, and SIGUSR2 opens a debugger if that was asked for."""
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
            _program_threads.append(threading.main_thread())
            undo.callback(_program_threads.pop)
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
            if HAS_USER_SIGNALS:
                undo.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, _forward_stack_request))
                # Unlike a Python handler, faulthandler answers while the main thread is stuck in native code.
                faulthandler.register(signal.SIGUSR1, _STDERR, chain=True)
                undo.callback(faulthandler.unregister, signal.SIGUSR1)
                undo.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, lambda *_: _debug_here()))
        yield


def is_otx_program() -> bool:
    """Whether the caller runs in a program of otx, which owns its process, and not in a host."""
    return threading.current_thread() in _program_threads


def open_debugger() -> str:
    """Listen for a debugger without waiting for it. Returns a message with the address, or with what went wrong."""
    port, rank = os.environ.get(DEBUGGER_PORT, ""), os.environ.get("RANK", "0")
    if not port.isdecimal():
        return f"To open a debugger on SIGUSR2, start the run with {DEBUGGER_PORT} set to a port, or 0 for a free one."
    try:
        import debugpy

        host, bound = debugpy.listen(("127.0.0.1", int(port) and int(port) + int(rank)))
    except ImportError:
        return 'The debugger needs debugpy. Run `pip install ".[debug]"` in the folder with the source of otx.'
    except (RuntimeError, OSError, ValueError) as error:
        return f"Process {os.getpid()} opened no debugger: {error}"
    return f"Process {os.getpid()} listens for a debugger at {host}:{bound}."


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU or a GPU. torch raises several kinds of RuntimeError for it."""
    by_torch = any(text in str(error) for text in ("out of memory", "can't allocate memory"))
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and by_torch)


def raise_oom_score() -> None:
    """When memory runs out, Linux should kill this process and not its parent, which can then say what happened."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("800")


def _debug_here() -> None:
    logger.warning("%s", open_debugger())


def _forward_stack_request(*_: object) -> None:
    for forward in list(_stack_forwarders):
        forward()
