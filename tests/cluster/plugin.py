"""An extra code directory, with a template, its task and tests, as a user would send it with a job."""

from pathlib import Path

from otx.api.templates import installed_template

TASK = """
import os, time
from pathlib import Path
from otx.algorithms.classification.task import ClassificationLearner
from otx.algorithms.task import OTXTask

class Learner(ClassificationLearner):
    def after_epoch(self, ranks):
        where = os.environ.get("SLURMD_NODENAME") or os.environ.get("RAY_NODE_ID") or os.environ.get("RAY_RAYLET_PID")
        if ranks.size > 1:
            assert len(set(ranks.gather(where))) == ranks.size, "the ranks share a node"
        if failure := os.environ.get("FAIL_WITH"):
            raise ValueError(failure)
        if needed := os.environ.get("NEEDS"):
            assert os.environ[needed].endswith("sesame")
        if "RAY_RAYLET_PID" in os.environ and "OTX_JOB_RECORD" in os.environ:
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "", "the job sees GPUs that it has not reserved"
        time.sleep(float(os.environ.get("EPOCH_SECONDS", 0)))

class Task(OTXTask):
    @classmethod
    def build_learner(cls, blueprint):
        return Learner(blueprint)
"""
TESTS = """
import os
from pathlib import Path
import pytest

@pytest.mark.after_training
def test_there_is_a_model():
    assert Path(os.environ["OTX_RUN_FOLDER"], "models", "weights.pth").is_file()

@pytest.mark.hopeless
def test_hopeless():
    assert 1 == 2
"""


def write_plugin(folder):
    """Its template's id is `travelling`."""
    text = Path(installed_template("classification-convnext-atto").model_template_path).read_text()
    text = text.replace("classification-convnext-atto", "travelling").replace("name: ConvNeXt-Atto", "name: Travelling")
    (folder / "travelling").mkdir(parents=True)
    (folder / "travelling" / "template.yaml").write_text(
        text.replace("otx.algorithms.classification.task.ClassificationTask", "travelling_task.Task")
    )
    (folder / "travelling_task.py").write_text(TASK)
    (folder / "test_model.py").write_text(TESTS)
    return folder
