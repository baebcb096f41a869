"""One project of Label Studio: a workspace whose latest model answers, and learns from the project's annotations."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import OTXError
from otx.commands.label_studio.client import Client
from otx.commands.train import train
from otx.data.documents import Record
from otx.data.label_studio import CONFIG_FILE, LabelConfig
from otx.experiments.labelling import with_shapes
from otx.experiments.models import load
from otx.experiments.outputs import LATEST, OUTPUTS, follow_latest
from otx.experiments.run.provenance import read_record
from otx.runtime.files import write_bytes, write_json
from otx.runtime.inputs import IMAGE_SUFFIXES
from otx.runtime.model import Model
from otx.training.events import Listener

logger = logging.getLogger(__name__)

_FEWEST_NEW, _NEW_SHARE = 5, 0.1  # of the annotations, before it trains again
_RECIPE = {
    "learning_parameters.effort": "fast",
    "learning_parameters.num_iters": 1,  # only the head learns, which takes seconds where fine-tuning takes minutes
    "algo_backend.keep_old_classes": "Never",
}


class Project:
    """`start` answers until the first training. One thread trains, while others predict."""

    def __init__(
        self,
        number: int,
        config: LabelConfig,
        template: ModelTemplate,
        folder: Path,
        client: Client,
        start: Path | None,
    ) -> None:
        self.number, self.config, self.template, self.folder, self.client = number, config, template, folder, client
        latest = follow_latest(folder / OUTPUTS / LATEST)
        self.weights = latest.resolve() if latest.exists() else start
        self.is_asked_to_train = False
        self._tried = int(read_record(latest).get("notes", {}).get("annotations", 0)) if latest.exists() else 0
        self._loaded: tuple[Path, Model] | None = None

    @property
    def version(self) -> str:
        """Label Studio asks again for an image once this has changed."""
        return self.weights.name if self.weights else "untrained"

    def predict(self, task: Record) -> list[Record]:
        """One prediction, or none while there is no model."""
        if (weights := self.weights) is None:
            return []
        if self._loaded is None or self._loaded[0] != weights:
            self._loaded = weights, load(weights)
        model = self._loaded[1]
        record = with_shapes(model.predict(self.fetch_image(task)), model.labels)
        record["annotations"] = [entry for entry in record["annotations"] if entry["label"] in self.config.labels]
        return [self.config.write_prediction(record, weights.name)]

    def fetch_image(self, task: Record) -> bytes:
        return self.client.fetch(self._find_address(task))

    def train_if_due(self, params: Mapping[str, object], progress: Listener) -> None:
        """It starts from the latest model, which is kept unless the new one beats it on validation."""
        count = json.loads(self.client.fetch(f"api/projects/{self.number}/"))["total_annotations_number"] or 0
        if not (self.is_asked_to_train or abs(count - self._tried) >= max(_FEWEST_NEW, _NEW_SHARE * self._tried)):
            return
        self.is_asked_to_train = False
        data, self._tried = self._download_dataset(), count
        run = train(
            self.template.model_template_path,
            train_data_roots=data,
            params={**_RECIPE, **params},
            progress=progress,
            workspace=self.folder,
            load_weights=self.weights,
            note={"annotations": str(count)},
        )
        self.weights = run.output.resolve()
        logger.info("Project %d now answers with %s, after %d annotations.", self.number, run.output, count)

    def _download_dataset(self) -> Path:
        """Each task's newest annotation, with the regions of the model's control. An image is fetched once."""
        data, config, tasks = self.folder / "data", self.config, []
        for task in json.loads(self.client.fetch(f"api/projects/{self.number}/export?exportType=JSON")):
            if not (submitted := [each for each in task["annotations"] if not each["was_cancelled"]]):
                continue
            name = re.sub(r"[^\w.]", "_", self._find_address(task).rpartition("/")[2], flags=re.ASCII)[-80:]
            name = f"{int(task['id'])}_{name}" + ("" if name.lower().endswith(tuple(IMAGE_SUFFIXES)) else ".jpg")
            try:
                if not (data / "images" / name).exists():
                    write_bytes(data / "images" / name, self.fetch_image(task))
            except OTXError as error:
                logger.warning("Task %d is left out. %s", task["id"], error)
                continue
            newest = max(submitted, key=lambda each: (each["ground_truth"], each["updated_at"]))
            regions = [each for each in newest["result"] if each.get("from_name") == config.options["name"]]
            annotation = {"completed_by": newest["completed_by"], "result": regions}
            tasks.append({"data": {"image": name}, "annotations": [annotation]})
        write_bytes(data / CONFIG_FILE, config.to_xml())
        write_json(data / "export.json", tasks)
        return data

    def _find_address(self, task: Record) -> str:
        """An uploaded file's task may still have Label Studio's placeholder as its key."""
        return str(task["data"].get(self.config.data_key) or task["data"].get("$undefined$"))
