"""The routes, and the limits on what a request may cost."""

import asyncio
import base64
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import prometheus_client as prometheus
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message

from otx.api import __version__
from otx.api.errors import InputError
from otx.runtime.model import Model, check_threshold
from otx.runtime.serving.answers import Upload, answer_upload

MOST_MEGABYTES, UPLOAD_SECONDS = 64, 30
_FILE = {"type": "string", "format": "binary"}
_BODIES = {
    "application/octet-stream": {"schema": _FILE},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE}}},
}


class Service:
    """Only the event loop touches `under_way`, so it needs no lock."""

    def __init__(self, model: Model, workers: ThreadPoolExecutor, max_queue: int) -> None:
        self.model, self.workers, self.max_queue, self.under_way = model, workers, max_queue, 0
        self.registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Counter("otx_requests", "Calls of /predict.", ["status"], registry=registry)
        self.seconds = prometheus.Histogram("otx_answer_seconds", "From upload to answer.", registry=registry)
        prometheus.Gauge("otx_queue", "Requests under way.", registry=registry).set_function(lambda: self.under_way)

    def make_routes(self) -> APIRouter:
        routes = APIRouter()
        routes.post("/predict", openapi_extra={"requestBody": {"required": True, "content": _BODIES}})(self.predict)
        routes.get("/model")(self.describe_model)
        routes.get("/metrics")(self.report_metrics)
        return routes

    async def predict(
        self, request: Request, threshold: float | None = None, prompts: str | None = None, picture: bool = False
    ) -> Response:
        """An item of predictions.json, with `counts` by label. `prompts` is JSON, and `picture` adds a drawing."""
        status, self.under_way = 500, self.under_way + 1
        try:
            if self.under_way > self.max_queue:
                raise HTTPException(503, "The queue is full. Try again, or raise --max-queue.", {"Retry-After": "1"})
            self._check_options(request, threshold, prompts)
            upload = Upload(*await _read_file(request), threshold, prompts and json.loads(prompts), picture)
            with self.seconds.time():
                work = self.workers.submit(answer_upload, self.model, upload, self.under_way > 1)
                answer, status = await asyncio.wrap_future(work), 200
            return Response(answer, media_type="application/json")
        except (InputError, json.JSONDecodeError) as error:
            status = 400
            cause = str(error) if isinstance(error, InputError) else f"`prompts` is not JSON: {error}."
            raise HTTPException(status, cause) from error
        except Exception as error:
            status = getattr(error, "status_code", 500)
            raise
        finally:
            self.under_way -= 1
            self.requests.labels(status).inc()

    def _check_options(self, request: Request, threshold: float | None, prompts: str | None) -> None:
        check_threshold(threshold)
        if unknown := sorted(request.query_params.keys() - {"threshold", "prompts", "picture"}):
            raise InputError(f"There is no option {unknown[0]!r}. Use threshold, prompts or picture.")
        if prompts is not None and not self.model.pipeline.takes_prompts:
            raise InputError("Only a visual prompting model takes prompts. Leave them out.")
        if prompts is None and self.model.pipeline.needs_prompts:
            raise InputError('This model needs prompts. Add them as JSON, such as ?prompts=[{"points":[[40,60]]}].')

    async def describe_model(self) -> dict[str, object]:
        """Its labels, with their thresholds."""
        pipeline, template = self.model.pipeline, self.model.spec.template
        thresholds = dict(zip(pipeline.labels, pipeline.thresholds().tolist(), strict=True))
        facts = {"template": template.model_template_id, "task": str(template.task_type)}
        return facts | {"labels": self.model.labels, "thresholds": thresholds, **pipeline.legend()}

    async def report_metrics(self) -> Response:
        """In Prometheus's text format."""
        return Response(prometheus.generate_latest(self.registry), media_type="text/plain; version=0.0.4")


def create_app(routes: APIRouter, token: str | None, host: str) -> FastAPI:
    # Label Studio can send only a name and a password.
    accepted = f"Bearer {token}".encode(), b"Basic " + base64.b64encode(f"otx:{token}".encode())

    async def authorize(request: Request) -> None:
        if token is None:
            # A web page can point its own name at this machine, and would then be allowed to read the answers.
            if request.url.hostname not in (host.lower(), "localhost", "127.0.0.1", "::1"):
                raise HTTPException(403, "Call the server localhost, or start it with --token-file.")
        elif not any(
            secrets.compare_digest(request.headers.get("authorization", "").encode(), own) for own in accepted
        ):
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    async def check_health() -> dict[str, str]:
        """It answers once the model is ready, and needs no token."""
        return {"status": "ready"}

    # FastAPI's own pages would load their scripts from the internet.
    app = FastAPI(title="otx", version=__version__, docs_url=None, redoc_url=None)
    if not routes.prefix:  # those of Label Studio have its own pages
        page = Path(__file__).with_name("page.html").read_bytes()
        app.get("/", include_in_schema=False)(lambda: HTMLResponse(page))
    app.get("/health")(check_health)
    app.include_router(routes, dependencies=[Depends(authorize)])
    return app


async def _read_file(request: Request) -> tuple[bytes, str]:
    """Its content and its name."""
    stated, received = int(request.headers.get("content-length", 0)), 0

    async def receive_within_limit() -> Message:
        nonlocal received
        if max(stated, received) > MOST_MEGABYTES << 20:
            raise HTTPException(413, f"The upload is above {MOST_MEGABYTES} MB. Scale it down or compress it.")
        message = await request.receive()
        received += len(message.get("body", b""))
        return message

    limited = Request(request.scope, receive_within_limit)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if not request.headers.get("content-type", "").lower().startswith("multipart/"):
                return await limited.body(), "image"
            async with limited.form(max_files=1, max_fields=0) as form:
                if (file := form.get("file")) is None or isinstance(file, str):
                    raise InputError("The form has no file called `file`. Send one, or the image as the whole body.")
                return await file.read(), file.filename or "image"
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, f"The upload did not end within {UPLOAD_SECONDS} s.") from error
