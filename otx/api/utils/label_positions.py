"""Matching the labels on annotations to a list of labels."""

from collections.abc import Callable, Sequence

from otx.api.entities.label import LabelEntity


def label_positions(labels: Sequence[LabelEntity]) -> Callable[[LabelEntity], int | None]:
    """A function giving a label's position: of the label itself, else of its exact name, else None.

    The name serves for data that was loaded apart from the model, whose labels have other ids and colours.
    """
    by_label = {label: position for position, label in enumerate(labels)}
    by_name = {label.name: position for label, position in reversed(by_label.items())}
    return lambda label: by_label.get(label, by_name.get(label.name))
