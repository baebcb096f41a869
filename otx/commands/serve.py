"""`otx serve`: a model's answers over HTTP."""

from collections.abc import Mapping

from otx.algorithms.task_adapter import create_task
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, optional_path
from otx.experiments.workspace import Workspace
from otx.runtime.model import Model
from otx.runtime.serving.server import HOST, MAX_QUEUE, PORT, serve_model


def serve(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    host: str = HOST,
    port: int = PORT,
    token_file: PathLike | None = None,
    max_queue: int = MAX_QUEUE,
    device: str | None = None,
    workspace: PathLike | None = None,
    params: Mapping[str, object] | None = None,
) -> None:
    """Answer the images that are posted to /predict, until Ctrl-C or SIGTERM.

    Args:
        host: Where to listen. Any but a loopback address needs a token.
        port: 0 takes a free one.
        token_file: Holds the secret that clients must send as a bearer token.
        max_queue: The most requests under way. More get status 503.
    """

    def load() -> Model:
        stored = open_model(load_weights, template, Workspace.find(workspace), params, device)
        return create_task(stored).inference_model()

    serve_model(load, host, port, optional_path(token_file), max_queue)
