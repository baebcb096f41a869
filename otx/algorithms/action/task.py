"""The tasks that the action templates name."""

from otx.algorithms.action.model import ActionClassifier, ActionDetector
from otx.algorithms.task import OTXTask
from otx.training.learner import Blueprint, Learner


class ActionClassificationTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return ActionClassifier(blueprint)


class ActionDetectionTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return ActionDetector(blueprint)
