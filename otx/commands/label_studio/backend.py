"""The routes that Label Studio calls, and the thread that trains."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from fastapi import APIRouter, HTTPException

from otx.algorithms.task_adapter import create_task
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError, OTXError
from otx.api.templates import default_template
from otx.commands.label_studio.client import Client
from otx.commands.label_studio.project import Project
from otx.data.checks.problems import MALFORMED, cause_of
from otx.data.documents import Record
from otx.data.label_studio import BRUSH, CHOICES, POLYGON, RECTANGLE, LabelConfig
from otx.experiments.models import open_model
from otx.runtime.model import Model
from otx.training.events import Event

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5
# The tasks that can answer each control, with the default first.
_TASKS = {
    CHOICES: (TaskType.CLASSIFICATION,),
    RECTANGLE: (TaskType.DETECTION, TaskType.ROTATED_DETECTION),
    POLYGON: (TaskType.INSTANCE_SEGMENTATION, TaskType.SEGMENTATION),
    BRUSH: (TaskType.SEGMENTATION, TaskType.INSTANCE_SEGMENTATION),
}


class Backend:
    """Serves any number of projects. `template` and the model at `start` apply to all of them."""

    def __init__(
        self,
        client: Client,
        folder: Path,
        template: ModelTemplate | None,
        start: Path | None,
        params: Mapping[str, object],
    ) -> None:
        self.client, self.folder, self.template, self.start, self.params = client, folder, template, start, params
        self._start_labels = []
        if start:
            stored = open_model(start, template.model_template_path if template else None, None, None)
            self.template, self._start_labels = (
                stored.template,
                [each.name for each in stored.environment().get_labels()],
            )
        self._projects: dict[str, Project] = {}
        self._answering, self._stop = threading.Lock(), threading.Event()

    @contextmanager
    def open_routes(self) -> Iterator[APIRouter]:
        routes = APIRouter(prefix="/label-studio")
        routes.get("/health")(lambda: {"status": "UP"})
        routes.get("/refused")(_refuse)
        routes.post("/setup")(self.set_up)
        routes.post("/predict")(self.predict)
        for path in ("/train", "/webhook"):
            routes.post(path)(self.ask_to_train)
        (trainer := threading.Thread(target=self._keep_training, name="otx-train")).start()
        try:
            yield routes
        finally:
            self._stop.set()
            trainer.join()

    def set_up(self, body: Record) -> Record:
        with _showing_errors():
            return {"model_version": self._open_project(body["project"], body["schema"]).version}

    def predict(self, body: Record) -> Record:
        with _showing_errors(), self._answering:
            project = self._open_project(body["project"], body["label_config"])
            if context := (body.get("params") or {}).get("context"):
                return {"results": [self._segment(project, body["tasks"][0], context["result"])]}
            results = []
            for task in body["tasks"]:
                try:
                    results.append(project.predict(task))
                except OTXError as error:
                    logger.warning("Task %s gets no answer. %s", task.get("id"), error)
                    results.append([])
            return {"results": results}

    def ask_to_train(self, body: Record) -> Record:
        if body.get("action", "START_TRAINING") != "START_TRAINING":  # the webhook gets every event of the project
            return {}
        number = body["project"]["id"] if isinstance(body.get("project"), dict) else body.get("project")
        for project in list(self._projects.values()):
            project.is_asked_to_train |= str(project.number) == str(number).partition(".")[0]
        return {}

    def _open_project(self, uid: str, config_text: str) -> Project:
        """The id is the project's number and the time of its creation."""
        if not re.fullmatch(r"\d{1,18}\.\d{1,18}", uid, re.ASCII):
            raise InputError("That is not the id of a project.")
        config = LabelConfig.parse(ElementTree.fromstring(config_text))
        is_rotated = config.tag == RECTANGLE and config.options.get("canRotate") == "true"
        template = self.template or default_template(_TASKS[config.tag][is_rotated], "CPU")
        if template.task_type not in _TASKS[config.tag]:
            raise InputError(f"The {template.task_type} model cannot answer {config.tag}. Serve another, or none.")
        if self.start and not set(self._start_labels) & set(config.labels):
            raise InputError(f"The config has none of the labels {', '.join(self._start_labels[:10])} of the model.")
        folder = self.folder / f"project-{uid}-{template.model_template_id}"
        if uid not in self._projects or self._projects[uid].folder != folder:
            self._projects[uid] = Project(int(uid.partition(".")[0]), config, template, folder, self.client, self.start)
        self._projects[uid].config = config
        return self._projects[uid]

    @cached_property
    def _sam(self) -> Model:
        template = default_template(TaskType.VISUAL_PROMPTING, "CPU").model_template_id
        return create_task(open_model(None, template, None, None)).inference_model()

    def _segment(self, project: Project, task: Record, regions: list[Record]) -> Record:
        """The clicks and the box that a user has drawn for one object."""
        prompt: Record = {"label": project.config.labels[0], "points": [], "background_points": []}
        for region in regions:
            value, width, height = region["value"], region["original_width"] / 100, region["original_height"] / 100
            place = [value["x"] * width, value["y"] * height]
            prompt["label"] = next(iter(value.get(region["type"], ())), prompt["label"])
            if "height" in value:
                prompt["bbox"] = [*place, value["width"] * width, value["height"] * height]
            else:
                prompt["points" if region.get("is_positive", True) else "background_points"].append(place)
        if not regions:
            return {"result": []}
        return project.config.write_prediction(self._sam.predict(project.fetch_image(task), prompts=[prompt]), "SAM")

    def _keep_training(self) -> None:
        def stop_if_asked(event: Event) -> None:
            if self._stop.is_set():
                raise KeyboardInterrupt

        last_errors: dict[Project, str] = {}
        with suppress(KeyboardInterrupt):
            while not self._stop.wait(_POLL_SECONDS):
                for project in list(self._projects.values()):
                    try:
                        project.train_if_due(self.params, stop_if_asked)
                    except Exception as error:  # no failure may end the training of later annotations
                        if last_errors.get(project) != str(error):
                            logger.warning("Project %d keeps its model. %s", project.number, error)
                        last_errors[project] = str(error)


@contextmanager
def _showing_errors() -> Iterator[None]:
    """Of a failed call, Label Studio shows only the status and the last address. So that is made to hold the cause."""
    try:
        yield
    except (OTXError, *MALFORMED) as error:
        cause = str(error) if isinstance(error, OTXError) else f"The config or request does not fit: {cause_of(error)}."
        logger.warning("%s", cause)
        raise HTTPException(
            303, cause, {"Location": f"refused?cause={quote(cause.replace(' ', '_'), ',:')}"}
        ) from error


def _refuse(cause: str) -> None:
    raise HTTPException(400, cause.replace("_", " "))
