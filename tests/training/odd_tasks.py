"""Classifiers that misbehave in the ways that real models do, as a plugin would declare them."""

import os
import signal
import time
from pathlib import Path

import torch

from otx.algorithms.classification.task import ClassificationLearner
from otx.algorithms.task import OTXTask
from otx.api.templates import installed_template


def template_for(task, folder):
    text = Path(installed_template("classification-convnext-atto").model_template_path).read_text()
    text = text.replace("classification-convnext-atto", f"odd-{task.__name__}")
    path = folder / "template.yaml"
    path.write_text(
        text.replace("otx.algorithms.classification.task.ClassificationTask", f"{__name__}.{task.__name__}")
    )
    return path


class Meddled(ClassificationLearner):
    """`meddle` sees each fine-tuning step."""

    def __init__(self, blueprint, meddle):
        super().__init__(blueprint)
        self.meddle, self.calls = meddle, 0

    def forward(self, batches):
        loss = super().forward(batches)["loss"]
        if "image" not in batches["labeled"]:
            return {"loss": loss}
        self.calls += 1
        return {"loss": self.meddle(loss, self.calls, len(batches["labeled"]["image"]))}


class OddTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint):
        return Meddled(blueprint, cls.meddle)


class SometimesNan(OddTask):
    @staticmethod
    def meddle(loss, call, size):
        return loss * float("nan") if call % 3 == 0 else loss


class AlwaysNan(OddTask):
    @staticmethod
    def meddle(loss, call, size):
        return loss * float("nan")


class Greedy(OddTask):
    @staticmethod
    def meddle(loss, call, size):
        if size > 2:
            torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error
        return loss


class TakesHalfAGibibyteEach(OddTask):
    @staticmethod
    def meddle(loss, call, size):
        torch.empty(size * 2**29, dtype=torch.uint8, device=loss.device)
        return loss


class SecondRankFails(OddTask):
    @staticmethod
    def meddle(loss, call, size):
        if os.environ["RANK"] == "1" and call == 3:
            raise ValueError("the first cause")
        return loss


class SecondRankIsKilled(OddTask):
    @staticmethod
    def meddle(loss, call, size):
        if os.environ["RANK"] == "1" and call == 3:
            os.write(1, b"said by rank 1\n")
            os.kill(os.getpid(), signal.SIGKILL)
        return loss


class FirstRankIsStuck(OddTask):
    """As in a kernel of NCCL that waits for the rank that has failed."""

    @staticmethod
    def meddle(loss, call, size):
        if os.environ["RANK"] == "0" and call == 3:
            time.sleep(3600)
        return SecondRankFails.meddle(loss, call, size)


class Counting(ClassificationLearner):
    """Nothing requires a gradient, as in a memory bank."""

    def __init__(self, blueprint):
        super().__init__(blueprint)
        self.requires_grad_(False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, batches):
        self.seen += len(batches["labeled"]["image"])
        return {}


class WithoutGradients(OTXTask):
    @classmethod
    def build_learner(cls, blueprint):
        return Counting(blueprint)
