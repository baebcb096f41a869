"""Running a job: in this process, in ranks on this machine, or with the ranks of other nodes too."""

from collections.abc import Callable

from otx.training.callbacks import run_job
from otx.training.devices import Devices
from otx.training.distributed.supervisor import run_in_ranks
from otx.training.events import Listener
from otx.training.job import Job
from otx.training.ranks import Ranks
from otx.training.signals import Terminated, deferring_termination
from otx.training.state import CANCELLED, RunState


def launch(job: Job, devices: Devices, listener: Listener, cancel_requested: Callable[[], bool]) -> RunState:
    """Train a job, and return its final state.

    Args:
        job: What to train.
        devices: Where to train. A single rank runs in this process. A host's several ranks run in child processes.
        listener: Receives the run's events, in the calling thread.
        cancel_requested: Polled during the run. Once it is true, the run stops with the reason `CANCELLED`.

    Raises:
        Terminated: After SIGTERM, in a program that handles signals. The checkpoint is written first.
    """
    with deferring_termination() as termination:

        def stop() -> bool:
            return termination.is_set() or cancel_requested()

        if devices.is_alone:
            state = run_job(job, Ranks(devices.of_rank(), listener=listener, cancel_requested=stop))
        else:
            state = run_in_ranks(job, devices, listener, stop)
    if termination.is_set() or (state.stop_reason == CANCELLED and not cancel_requested()):
        if state.epoch == 0 and not state.first_model_seconds:
            job.weights_path.unlink(missing_ok=True)  # it has learned too little to be taken for a model
        raise Terminated
    return state
