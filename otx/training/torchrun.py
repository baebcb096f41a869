"""torchrun, tied to the command that starts it. It imports torch only once it is safe from signals."""

import os
import signal
import sys
import threading
import traceback


def ignore_signals() -> None:
    """A scheduler signals every process of a job. The command and the ranks act on that, and need torchrun to."""
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _run() -> None:
    try:
        from torch.distributed.run import main

        main(sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    ignore_signals()
    threading.Thread(target=_run, daemon=True).start()  # outside the main thread, it installs no handlers of its own
    end_with_parent()
