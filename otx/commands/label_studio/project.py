"""One project of Label Studio: a folder of runs, whose latest answers, and learns from the project's annotations."""

import json
import logging
import math
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from otx.api.entities.metrics import NullPerformance
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.subset import Subset
from otx.api.entities.train_parameters import TrainParameters
from otx.api.errors import OTXError
from otx.api.parameters import declared
from otx.commands.label_studio.client import Client
from otx.commands.label_studio.tasks import MODEL_FILES, infer, open_task, read_model
from otx.data import load_dataset
from otx.data.documents import Record, read_json
from otx.data.label_studio import CONFIG_FILE, LabelConfig
from otx.runtime.files import write_bytes, write_json
from otx.runtime.inputs import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

_FEWEST_NEW, _NEW_SHARE = 5, 0.1  # of the annotations, before it trains again
_FAST_SHARE = 0.25  # of the steps of a head that takes long to fit
_LATEST = "outputs/latest_trained_model"  # names a run, as in a workspace
# Only the head learns, and on views that stay the same as images are added. So their features are computed once.
_RECIPE = {
    "learning_parameters.effort": "fast",
    "learning_parameters.num_iters": 1,
    "learning_parameters.head_plain_view": True,
    **{f"augmentation.{name}": 0 for name in ("mosaic", "horizontal_flip", "vertical_flip")},
}


@dataclass(eq=False)
class Project:
    """`start` answers until the first training. One thread trains, while others predict."""

    number: int
    config: LabelConfig
    template: ModelTemplate
    folder: Path
    client: Client
    start: ModelEntity | None
    params: Mapping[str, object]
    is_asked_to_train: bool = False

    def __post_init__(self) -> None:
        # Label Studio asks again for an image once the version has changed.
        self.version, self._loaded, self._learned = "start", "", 0
        if (self.folder / _LATEST).exists():
            self.version = (self.folder / _LATEST).read_text(encoding="utf-8").strip()
            self._learned = int(read_json(self.folder / "outputs" / self.version / "run.json")["notes"]["annotations"])
        self._tried = self._learned

    def predict(self, task: Record) -> list[Record]:
        """One prediction, or none while there is no model."""
        if (version := self.version) != self._loaded:
            if (model := self._read_model(version)) is None:
                return []
            self._task, self._loaded = (
                open_task(self.template, model.configuration.label_schema, model, self.params),
                version,
            )
        record = infer(self._task, self.fetch_image(task))
        record["annotations"] = [entry for entry in record["annotations"] if entry["label"] in self.config.labels]
        return [self.config.write_prediction(record, version)]

    def fetch_image(self, task: Record) -> bytes:
        return self.client.fetch(self._find_address(task))

    def train_if_due(self, stop: threading.Event) -> None:
        count = json.loads(self.client.fetch(f"api/projects/{self.number}/"))["total_annotations_number"] or 0
        is_asked, self.is_asked_to_train = self.is_asked_to_train, False
        if not (is_asked or abs(count - self._tried) >= max(_FEWEST_NEW, _NEW_SHARE * self._tried)):
            return
        data, self._tried, began = self._download_dataset(), count, datetime.now()
        if model := self._train(data, 1 - self._learned / count if self._learned < count and not is_asked else 1, stop):
            self._save_run(model, count, f"{began:%Y%m%d_%H%M%S}_train")
        news = "Project %d answers with %s after %d annotations, on which it trained for %.1f s."
        logger.info(news, self.number, self.version, count, (datetime.now() - began).total_seconds())

    def _train(self, data: Path, new_share: float, stop: threading.Event) -> ModelEntity | None:
        """It goes on from the latest model. None if that one is no worse on validation, or if `stop` was set."""
        dataset, schema = load_dataset(data, task=self.template.task_type)
        for item in dataset.get_subset(Subset.VALIDATION):  # the task divides them, as it knows what was learned
            item.subset = Subset.TRAINING
        defaults = self.template.default_settings()
        params = {name: value for name, value in _RECIPE.items() if name in declared(defaults)}
        learning = defaults.learning_parameters
        steps = learning.head_steps * (_FAST_SHARE if learning.head_preview else 1)
        params["learning_parameters.head_steps"] = math.ceil(steps * new_share)
        if not self.start:
            params["algo_backend.keep_old_classes"] = "Never"
        task = open_task(self.template, schema, self._read_model(self.version), {**params, **self.params})
        model, is_better = ModelEntity(None, task.task_environment.get_model_configuration()), threading.Event()
        options = TrainParameters(
            update_progress=lambda *_: task.cancel_training() if stop.is_set() else None,
            save_model=is_better.set,
            feature_cache=self.folder / "features",
        )
        task.train(dataset, model, options)
        task.unload()
        return model if is_better.is_set() and model.model_adapters else None

    def _read_model(self, version: str) -> ModelEntity | None:
        folder = self.folder / "outputs" / version / "models"
        return self.start if version == "start" else read_model(folder, self.template)

    def _save_run(self, model: ModelEntity, count: int, name: str) -> None:
        """It becomes the latest only once it is whole."""
        run, common = self.folder / "outputs" / name, {"format_version": 1, "template": self.template.model_template_id}
        for file in MODEL_FILES:
            write_bytes(run / "models" / file, model.get_data(file))
        score = model.performance.score
        validation = {} if isinstance(model.performance, NullPerformance) else {score.name: score.value}
        write_json(run / "metrics.json", common | {"validation": validation, "seconds": model.training_duration})
        write_json(run / "config.yaml", common | {"train_data_roots": "../../data"})
        write_json(
            run / "run.json", common | {"run_id": name, "status": "finished", "notes": {"annotations": str(count)}}
        )
        write_bytes(self.folder / _LATEST, name.encode())
        self.version, self._learned = name, count

    def _download_dataset(self) -> Path:
        """Each task's newest annotation, with the regions of the model's controls. An image is fetched once."""
        data, tasks = self.folder / "data", {}
        controls = [each.options["name"] for each in (self.config, self.config.points) if each]
        for task in json.loads(self.client.fetch(f"api/projects/{self.number}/export?exportType=JSON")):
            if not (submitted := [each for each in task["annotations"] if not each["was_cancelled"]]):
                continue
            # A later annotation comes last, since an image's views depend on its position.
            name = re.sub(r"[^\w.]", "_", self._find_address(task).rpartition("/")[2], flags=re.ASCII)[-80:]
            name = f"{min(each['id'] for each in submitted):09d}_{name}"
            name += "" if name.lower().endswith(tuple(IMAGE_SUFFIXES)) else ".jpg"
            try:
                if not (data / "images" / name).exists():
                    write_bytes(data / "images" / name, self.fetch_image(task))
            except OTXError as error:
                logger.warning("Task %d is left out. %s", task["id"], error)
                continue
            newest = max(submitted, key=lambda each: (each["ground_truth"], each["updated_at"]))
            regions = [each for each in newest["result"] if each.get("from_name") in controls]
            annotation = {"completed_by": newest["completed_by"], "result": regions}
            tasks[name] = {"id": task["id"], "data": {"image": name}, "annotations": [annotation]}
        write_bytes(data / CONFIG_FILE, self.config.to_xml())
        write_json(data / "export.json", [tasks[name] for name in sorted(tasks)])
        return data

    def _find_address(self, task: Record) -> str:
        """An uploaded file's task may still have Label Studio's placeholder as its key."""
        return str(task["data"].get(self.config.data_key) or task["data"].get("$undefined$"))
