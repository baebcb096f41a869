"""The routes that Label Studio calls, and the thread that trains."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from fastapi import APIRouter, HTTPException

from otx.algorithms.task import OTXTask
from otx.api.entities.annotation import Annotation
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.keypoints import Keypoint, Keypoints
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError, OTXError
from otx.api.parameters import with_values
from otx.api.templates import default_template
from otx.commands.label_studio.client import Client
from otx.commands.label_studio.project import Project
from otx.commands.label_studio.tasks import infer, open_task
from otx.data.checks.problems import MALFORMED, cause_of
from otx.data.documents import Record
from otx.data.label_studio import BRUSH, CHOICES, POLYGON, RECTANGLE, LabelConfig

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5
# The tasks that can answer each control, with the default first.
_TASKS = {
    CHOICES: (TaskType.CLASSIFICATION,),
    RECTANGLE: (TaskType.DETECTION, TaskType.ROTATED_DETECTION),
    POLYGON: (TaskType.INSTANCE_SEGMENTATION, TaskType.SEGMENTATION),
    BRUSH: (TaskType.SEGMENTATION, TaskType.INSTANCE_SEGMENTATION),
}


@dataclass
class Backend:
    """Serves any number of projects. `template` and the model `start` apply to all of them."""

    client: Client
    folder: Path
    template: ModelTemplate | None
    start: ModelEntity | None
    params: Mapping[str, object]

    def __post_init__(self) -> None:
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
                prompts = context["result"]
                return {"results": [self._segment(project, body["tasks"][0], prompts) if prompts else {"result": []}]}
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
        tasks = (TaskType.KEYPOINT_DETECTION,) if config.points else _TASKS[config.tag]
        is_rotated = TaskType.ROTATED_DETECTION in tasks and config.options.get("canRotate") == "true"
        template = self.template or default_template(tasks[is_rotated], "CPU")
        if template.task_type not in tasks:
            control = (config.points or config).tag
            raise InputError(f"The {template.task_type} model cannot answer {control}. Serve another, or none.")
        known = [label.name for label in self.start.configuration.label_schema.get_labels(False)] if self.start else []
        if known and not set(known) & set(config.labels):
            raise InputError(f"The config has none of the labels {', '.join(known[:10])} of the model.")
        folder = self.folder / f"project-{uid}-{template.model_template_id}"
        if uid not in self._projects or self._projects[uid].folder != folder:
            with_values(template.default_settings(), self.params, "params")
            number = int(uid.partition(".")[0])
            self.client.fetch(f"api/projects/{number}/")  # a wrong token shows now
            self._projects[uid] = Project(number, config, template, folder, self.client, self.start, self.params)
        self._projects[uid].config = config
        return self._projects[uid]

    @cached_property
    def _sam(self) -> OTXTask:
        schema = LabelSchemaEntity.from_labels([LabelEntity("object", Domain.VISUAL_PROMPTING)])
        return open_task(default_template(TaskType.VISUAL_PROMPTING, "CPU"), schema, None, {})

    def _segment(self, project: Project, task: Record, regions: list[Record]) -> Record:
        """The mask for the clicks and the box that a user has drawn for one object."""
        name, box, clicks = project.config.labels[0], (0.0, 0.0, 1.0, 1.0), list[Keypoint]()
        for region in regions:
            value = region["value"]
            x, y, name = value["x"] / 100, value["y"] / 100, next(iter(value.get(region["type"], ())), name)
            if "height" in value:
                box = x, y, x + value["width"] / 100, y + value["height"] / 100
            else:
                clicks.append(Keypoint(str(len(clicks)), x, y, region.get("is_positive", True)))
        prompt = Annotation(Keypoints(*box, clicks), [ScoredLabel(self._sam.task_environment.get_labels()[0])])
        record = infer(self._sam, project.fetch_image(task), [prompt])
        record["annotations"] = [entry | {"label": name} for entry in record["annotations"]]
        return project.config.write_prediction(record, "SAM")

    def _keep_training(self) -> None:
        last_errors: dict[Project, str] = {}
        while not self._stop.wait(_POLL_SECONDS):
            for project in list(self._projects.values()):
                try:
                    project.train_if_due(self._stop)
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
        address = f"refused?cause={quote(cause.replace(' ', '_'), ',:')}"
        raise HTTPException(303, cause, {"Location": address}) from error


def _refuse(cause: str) -> None:
    raise HTTPException(400, cause.replace("_", " "))
