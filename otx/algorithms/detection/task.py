"""The tasks that the anchor-free detector serves."""

from otx.algorithms.detection.model import Detector, RotatedDetector
from otx.algorithms.detection.segmenter import Segmenter
from otx.algorithms.task import OTXTask


class DetectionTask(OTXTask):
    build_learner = Detector


class RotatedDetectionTask(OTXTask):
    build_learner = RotatedDetector


class InstanceSegmentationTask(OTXTask):
    build_learner = Segmenter
