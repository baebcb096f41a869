"""A page from which to train, try and quantize models on the datasets in a folder. It listens on loopback only."""

import argparse
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from forms import FaultyFields, form
from guards import MOST_UPLOADED, REPORT_POLICY, RESPONSE_HEADERS, Refused, check_request
from pydantic import BaseModel
from store import Store
from studio import REPORT_PAGE, Studio

from otx.api.errors import OTXError


class Choice(BaseModel):
    dataset: str


class Form(BaseModel):
    template: str
    parameters: dict[str, bool | int | float | str] = {}


class Training(Choice, Form):
    pass


def training_routes(studio: Studio) -> APIRouter:
    routes = APIRouter(prefix="/api")

    @routes.get("/choices")
    def choices() -> dict[str, Any]:
        templates = [
            {
                "id": template.model_template_id,
                "name": template.name,
                "task": str(template.task_type),
                "summary": template.summary,
                "licence": template.weights_licence,
                "default": template.is_default_for_task,
            }
            for template in studio.usable_templates()
        ]
        return {"datasets": studio.datasets(), "templates": templates, "most_uploaded": MOST_UPLOADED}

    @routes.post("/check")
    def check(choice: Choice) -> dict[str, Any]:
        return studio.check(choice.dataset)

    @routes.get("/templates/{template}/form")
    def parameters(template: str) -> list[dict[str, Any]]:
        return form(studio.template(template))

    @routes.post("/check-form")
    def check_form(filled: Form) -> None:
        studio.parameters(filled.template, filled.parameters)

    @routes.post("/train", status_code=202)
    def train(training: Training) -> None:
        studio.train(training.dataset, training.template, training.parameters)

    routes.get("/job")(studio.worker.state)
    routes.post("/cancel", status_code=202)(studio.worker.cancel)
    return routes


def model_routes(studio: Studio) -> APIRouter:
    routes = APIRouter(prefix="/api/models")
    routes.get("")(studio.store.models)
    routes.post("/{model_id}/int8", status_code=202)(studio.quantize)
    routes.post("/{model_id}/test", status_code=202)(studio.test)
    routes.get("/{model_id}/settings")(studio.settings)
    routes.delete("/{model_id}")(studio.delete)

    @routes.post("/{model_id}/try")
    async def try_image(model_id: int, request: Request) -> dict[str, Any]:
        return await run_in_threadpool(studio.try_image, model_id, await request.body())

    @routes.get("/{model_id}/int8")
    def download(model_id: int) -> Response:
        precision, package = studio.package(model_id)
        name = f"model-{model_id}-{precision.lower().replace(' ', '-')}.zip"
        return Response(package, headers=_saved_as(name), media_type="application/zip")

    @routes.get("/{model_id}/{kind}/{name}")
    def report(model_id: int, kind: str, name: str) -> Response:
        content = studio.report_file(model_id, kind, name)
        if name == REPORT_PAGE:
            return Response(content, headers={"Content-Security-Policy": REPORT_POLICY}, media_type="text/html")
        return Response(content, headers=_saved_as(f"model-{model_id}-{name}"), media_type="text/csv")

    return routes


def _saved_as(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def application(studio: Studio) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        logging.getLogger("otx").setLevel(logging.INFO)
        logging.getLogger("otx").addHandler(studio.worker)
        yield
        await run_in_threadpool(studio.worker.finish)  # a training that is under way keeps its best epoch
        logging.getLogger("otx").removeHandler(studio.worker)

    app = FastAPI(lifespan=lifespan, openapi_url=None)  # its documentation page would load scripts from the internet

    @app.middleware("http")
    async def guarded(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            check_request(request.method, request.url.path, request.headers)
            response = await handle(request)
        except FaultyFields as error:
            response = JSONResponse({"detail": str(error), "problems": error.problems}, error.status)
        except (Refused, OTXError) as error:
            response = JSONResponse({"detail": str(error)}, getattr(error, "status", 400))
        for name, value in RESPONSE_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    app.include_router(training_routes(studio))
    app.include_router(model_routes(studio))
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder whose subfolders are datasets.")
    parser.add_argument("--database", type=Path, default=Path("otx-host.sqlite"), help="Default: otx-host.sqlite.")
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. With 0, any free one.")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data}: is not a folder. Give the one that holds your datasets.")
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
        studio = Studio(options.data, Store(options.database))
    except (OSError, OverflowError) as error:
        parser.error(f"Port {options.port} cannot be used ({error}). Give another --port.")
    except Refused as error:
        parser.error(str(error))
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(application(studio), log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
