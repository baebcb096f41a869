"""Labelled folders as the dataset and the label schema that a task takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.cache import ImageCache
from otx.data.discovery import Roots
from otx.data.entities.item_dataset import ItemDataset, Row
from otx.data.labelled import LabelledData
from otx.data.loading import check_data, load_test_data, read_training_data
from otx.data.splitting.splits import SplitOptions, split_data
from otx.runtime.items import Item
from otx.runtime.machine import parse_size
from otx.runtime.seen_images import SeenImages

SUBSETS = {"train": Subset.TRAINING, "val": Subset.VALIDATION, "test": Subset.TESTING, "unlabeled": Subset.UNLABELED}


@dataclass
class DatasetAdapter:
    """Data that was read and checked. `seen` lists the images of the model for which it was divided."""

    data: LabelledData
    seen: SeenImages | None = None
    validation_sets: Mapping[str, Sequence[Item]] = field(default_factory=dict)  # scored beside "val"

    def get_otx_dataset(self) -> ItemDataset:
        return self.dataset_of(self.data.subsets)

    def dataset_of(self, subsets: Mapping[str, Sequence[Item]]) -> ItemDataset:
        rows = (Row(item, SUBSETS[name]) for name, items in subsets.items() for item in items)
        return ItemDataset(rows, self.data.schema, self.data.task, self.seen)


def load_dataset(
    train_data_roots: Roots | None = None,
    val_data_roots: Roots | None = None,
    test_data_roots: Roots | None = None,
    task: TaskType | str | None = None,
    *,
    seed: int = 0,
    mem_cache_size: int | str = "100MB",
    schema: LabelSchemaEntity | None = None,
    skip_unknown_classes: bool = False,
) -> tuple[DatasetEntity, LabelSchemaEntity]:
    """Read labelled folders as one dataset, whose images are decoded on use, and its labels.

    Args:
        train_data_roots: A dataset or one subset's folder, or several.
        val_data_roots: Validation data. Default: the dataset's own, else a split of the training images.
        test_data_roots: Test data.
        task: The task type. Default: detected from the data, as the format is.
        seed: Decides the split.
        mem_cache_size: Memory for decoded images.
        schema: A model's labels, to which the data's are matched by name.
        skip_unknown_classes: Leave out what the test data has of other classes, which is otherwise an error.
    """
    if isinstance(task, str):
        if task.upper() not in TaskType.__members__:
            raise InputError(f"'{task}' is not a task. Choose from {', '.join(TaskType.__members__)}.")
        task = TaskType[task.upper()]
    loaded = []
    if train_data_roots:
        training = read_training_data(train_data_roots, val_data_roots, task, schema=schema)
        loaded.append(split_data(training, SplitOptions(seed)))
        task, schema = loaded[0].task, loaded[0].schema
    elif val_data_roots or not test_data_roots:
        raise InputError("Give train_data_roots, or test_data_roots alone.")
    if test_data_roots:
        if task is None or schema is None:
            whole = check_data(test_data_roots, task)
            task, schema = whole.task, schema or whole.schema
        seen = SeenImages().extended(item for data in loaded for item in data.subsets["train"])
        loaded.append(load_test_data(test_data_roots, task, schema, seen=seen))
        if not skip_unknown_classes:
            loaded[-1].check_known_classes("test")
    for data in loaded:
        data.raise_or_warn()

    cache, adapter = ImageCache(parse_size(mem_cache_size)), DatasetAdapter(loaded[0])
    subsets = {name: cache.wrap(items) for data in loaded for name, items in data.subsets.items()}
    dataset = adapter.dataset_of(subsets)
    dataset.problems = [problem for data in loaded for problem in data.problems]
    return dataset, adapter.data.schema
