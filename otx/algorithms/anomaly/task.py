"""One task for each method. The template's pipeline decides whether it classifies, detects or segments."""

from otx.algorithms.anomaly.padim import Padim
from otx.algorithms.anomaly.patchcore import PatchCore
from otx.algorithms.anomaly.stfpm import Stfpm
from otx.algorithms.task import OTXTask
from otx.training.learner import Blueprint, Learner


class PatchCoreTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return PatchCore(blueprint)


class PadimTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return Padim(blueprint)


class StfpmTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return Stfpm(blueprint)
