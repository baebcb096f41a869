"""A classifier that fails in a way of its own at each of some values of label_smoothing."""

import os
import signal
import time

import torch

from otx.algorithms.classification.task import ClassificationLearner
from otx.algorithms.task import OTXTask

KILLED, HANGS, OUT_OF_MEMORY = 0.2, 0.3, 0.4


class UnluckyLearner(ClassificationLearner):
    def forward(self, batches):
        smoothing = self.settings.learning_parameters.label_smoothing
        if smoothing == KILLED:
            os.kill(os.getpid(), signal.SIGKILL)
        if smoothing == HANGS:
            time.sleep(600)
        if smoothing == OUT_OF_MEMORY:
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(batches)


class Unlucky(OTXTask):
    @classmethod
    def build_learner(cls, blueprint):
        return UnluckyLearner(blueprint)
