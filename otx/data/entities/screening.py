"""Finding the broken files, unknown labels and learned images among a host's items."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing

from otx.api.entities.annotation import labels_in
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label import label_positions
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError, nearest_hint
from otx.api.utils.image_files import UnreadableImage, verify_image
from otx.data.digests import with_digests
from otx.data.entities.from_entities import item_of_each
from otx.data.splitting.splits import select_for_scoring
from otx.runtime.items import Item
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import file_of
from otx.runtime.seen_images import SeenImages, image_ids

logger = logging.getLogger(__name__)


def readable_only(items: Sequence[Item], cancelled: Callable[[], bool]) -> list[Item]:
    """The items whose files decode, with one warning for the others. If cancelled, those found so far."""
    kept: list[Item] = []
    faults = []
    with closing(map_ahead(_fault, items, usable_cpus())) as verdicts:
        for item, fault in zip(items, verdicts, strict=True):
            if cancelled():
                return kept
            if fault:
                faults.append(fault)
            else:
                kept.append(item)
    if faults and not kept:
        raise InputError(f"None of the {len(faults)} images can be read. {faults[0]}")
    if faults:
        logger.warning("Skipped %d unreadable images. %s", len(faults), " ".join(faults[:3]))
    return kept


def check_known_labels(dataset: DatasetEntity, schema: LabelSchemaEntity) -> None:
    """A metric would pass over the truth of a class that the model lacks, and so look too good."""
    labels = schema.get_labels(include_empty=False)
    position_of, domains = label_positions(labels), {label.domain for label in labels}
    unknown: Counter[str] = Counter()
    for entity in dataset:
        own = labels_in([entity.roi, *entity.annotation_scene.annotations], include_empty=False)
        unknown.update({label.name for label in own if label.domain in domains and position_of(label) is None})
    for name, count in unknown.most_common(1):
        hint = nearest_hint(name, [label.name for label in labels])
        raise InputError(
            f"{count} items of the ground truth have the label '{name}', which the model does not know. "
            f"Leave those items out, or train on that class first. {hint}".strip()
        )


def without_learned(
    results: ResultSetEntity, seen: SeenImages, task: TaskType, include_training_images: bool
) -> ResultSetEntity:
    """The pairs that may score a model. A host that gives only learned TRAINING items means to score those."""
    truth, predictions = results.ground_truth_dataset, results.prediction_dataset
    if len(truth) != len(predictions):  # which the metric reports
        return results
    items = item_of_each(list(truth.with_empty_annotations()), LabelSchemaEntity(), task)
    distinct = list(dict.fromkeys(filter(None, items)))
    hashed = dict(zip(distinct, with_digests(distinct), strict=True))
    seen = seen.with_copies(hashed.values())
    is_meant = all(entity.subset is Subset.TRAINING for entity in truth) and image_ids(hashed.values()) <= seen.learned
    scored = set(select_for_scoring(list(hashed.values()), seen, include_training_images or is_meant).items)
    kept = [position for position, item in enumerate(items) if item is None or hashed[item] in scored]
    truth, predictions = (DatasetEntity([side[position] for position in kept]) for side in (truth, predictions))
    return ResultSetEntity(results.model, truth, predictions)


def _fault(item: Item) -> str:
    try:
        if file := file_of(item.source):
            verify_image(file.path)
    except UnreadableImage as error:
        return str(error)
    return ""
