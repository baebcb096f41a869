"""`otx serve`: a model's answers over HTTP."""

from collections.abc import Mapping
from pathlib import Path

from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.api.parameters import flatten
from otx.api.templates import find_template
from otx.commands.label_studio.client import Client
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, optional_path
from otx.experiments.workspace import Workspace
from otx.runtime.files import check_folder_writable
from otx.runtime.model import Model
from otx.runtime.serving.server import HOST, MAX_QUEUE, PORT, read_token, serve_model, serve_routes


def serve(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    host: str = HOST,
    port: int = PORT,
    token_file: PathLike | None = None,
    max_queue: int = MAX_QUEUE,
    label_studio: str | None = None,
    label_studio_token_file: PathLike | None = None,
    output: PathLike | None = None,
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
        label_studio: Be the model backend of the Label Studio at this address instead, and learn from its projects.
        label_studio_token_file: Holds an access token of Label Studio.
        output: Where its projects' runs are kept. Default: otx-label-studio.
        params: Parameters of inference, or with `label_studio` of training, by dotted name.
    """

    def load() -> Model:
        stored = open_model(load_weights, template, Workspace.find(workspace), params, device)
        return create_task(stored).inference_model()

    if label_studio is None and not (label_studio_token_file or output):
        serve_model(load, host, port, optional_path(token_file), max_queue)
        return
    if not (label_studio and label_studio_token_file) or device or workspace:
        raise InputError("Give both --label-studio and --label-studio-token-file, and no --device or --workspace.")
    from otx.commands.label_studio.backend import Backend  # which imports torch

    client = Client(label_studio, read_token(Path(label_studio_token_file)))
    check_folder_writable(folder := Path(output or "otx-label-studio").expanduser())
    named, start = find_template(template) if template else None, None
    if load_weights:
        if (start := open_model(load_weights, template, None, None)).is_export:
            raise InputError(f"{start.path}: is an export, which cannot learn. Give the run that it came from.")
        named = start.template
    routes = Backend(client, folder, named, start, flatten(params or {})).open_routes()
    serve_routes(routes, host, port, optional_path(token_file))
