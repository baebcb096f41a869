"""The kinds of task, and the devices that they run on."""

from enum import IntEnum

from otx.api.entities.id import NamedEnum
from otx.api.entities.label import Domain


class TaskType(NamedEnum):
    NULL = 1
    DATASET = 2
    CLASSIFICATION = 3
    SEGMENTATION = 4
    DETECTION = 5
    ANOMALY_DETECTION = 6
    CROP = 7
    TILE = 8
    INSTANCE_SEGMENTATION = 9
    ACTIVELEARNING = 10
    ANOMALY_SEGMENTATION = 11
    ANOMALY_CLASSIFICATION = 12
    ROTATED_DETECTION = 13
    ACTION_CLASSIFICATION = 14
    ACTION_DETECTION = 15
    VISUAL_PROMPTING = 16
    KEYPOINT_DETECTION = 17

    @property
    def domain(self) -> Domain:
        return Domain.__members__.get(self.name, Domain.NULL)

    @property
    def is_trainable(self) -> bool:
        return self.domain != Domain.NULL

    @property
    def is_anomaly(self) -> bool:
        return self.name.startswith("ANOMALY_")

    @property
    def is_global(self) -> bool:
        """Whether the task labels whole images only."""
        return self in (TaskType.CLASSIFICATION, TaskType.ANOMALY_CLASSIFICATION)

    @property
    def is_local(self) -> bool:
        return self.is_trainable and not self.is_global


class TargetDevice(IntEnum):
    UNSPECIFIED = 1
    CPU = 2
    GPU = 3
    VPU = 4


def task_type_to_label_domain(task_type: TaskType) -> Domain:
    if not task_type.is_trainable:
        raise ValueError(f"A {task_type} task has no labels, and so no label domain.")
    return task_type.domain
