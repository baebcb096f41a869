"""The task that the visual prompting templates name."""

from otx.algorithms.prompting.learner import PromptingLearner
from otx.algorithms.task import OTXTask
from otx.training.learner import Blueprint, Learner


class PromptingTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return PromptingLearner(blueprint)
