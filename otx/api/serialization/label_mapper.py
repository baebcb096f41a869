"""A label schema to and from the layout of label_schema.json."""

import json
from dataclasses import asdict
from datetime import UTC, datetime

from otx.api.entities.color import Color
from otx.api.entities.id import ID
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelGroup, LabelGroupType, LabelSchemaEntity, LabelTree
from otx.api.errors import InputError
from otx.api.utils.values import JsonObject


class LabelMapper:
    @staticmethod
    def forward(instance: LabelEntity) -> JsonObject:
        created = instance.creation_date
        return {
            "_id": str(instance.id_),
            "name": instance.name,
            "color": {channel: int(value) for channel, value in asdict(instance.color).items()},
            "hotkey": instance.hotkey,
            "domain": instance.domain.name,
            "creation_date": (created.astimezone(UTC) if created.tzinfo else created).strftime("%Y-%m-%dT%H:%M:%S.%f"),
            "is_empty": instance.is_empty,
            "is_anomalous": instance.is_anomalous,
        }

    @staticmethod
    def backward(instance: JsonObject) -> LabelEntity:
        created = datetime.fromisoformat(instance["creation_date"])
        return LabelEntity(
            name=instance["name"],
            domain=Domain[instance["domain"]],
            color=Color(**instance["color"]),
            hotkey=instance.get("hotkey", ""),
            creation_date=created if created.tzinfo else created.replace(tzinfo=UTC),
            is_empty=instance.get("is_empty", False),
            id=instance["_id"],
            is_anomalous=instance.get("is_anomalous", False),
        )


class LabelSchemaMapper:
    @staticmethod
    def forward(instance: LabelSchemaEntity) -> JsonObject:
        tree = instance.label_tree
        labels: dict[str, LabelEntity] = {}
        for label in [*instance.get_labels(include_empty=True), *tree.nodes]:
            if (other := labels.setdefault(str(label.id_), label)) != label:
                raise InputError(f"The labels '{other.name}' and '{label.name}' share the id '{label.id_}'.")
        return {
            "label_tree": {
                "type": "tree",
                "directed": True,
                "nodes": [str(label.id_) for label in tree.nodes],
                "edges": [[str(child.id_), str(parent.id_)] for child, parent in tree.edges],
            },
            "label_groups": [
                {
                    "_id": str(group.id_),
                    "name": group.name,
                    "label_ids": [str(label.id_) for label in group.labels],
                    "relation_type": group.group_type.name,
                }
                for group in instance.get_groups(include_empty=True)
            ],
            "all_labels": {id_: LabelMapper.forward(label) for id_, label in labels.items()},
        }

    @staticmethod
    def backward(instance: JsonObject) -> LabelSchemaEntity:
        try:
            labels = {ID(id_): LabelMapper.backward(label) for id_, label in instance["all_labels"].items()}
            tree = LabelTree()
            for id_ in instance["label_tree"]["nodes"]:
                tree.add_node(labels[ID(id_)])
            for child, parent in instance["label_tree"]["edges"]:
                tree.add_child(labels[ID(parent)], labels[ID(child)])
            groups = [
                LabelGroup(
                    group["name"],
                    [labels[ID(id_)] for id_ in group["label_ids"]],
                    LabelGroupType[group["relation_type"]],
                    group["_id"],
                )
                for group in instance["label_groups"]
            ]
        except KeyError as error:
            raise InputError(f"The label schema is damaged: {error} is missing or unknown.") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"The label schema is damaged: {error}") from error
        return LabelSchemaEntity(tree, groups)


def label_schema_to_bytes(label_schema: LabelSchemaEntity) -> bytes:
    """The content of label_schema.json."""
    return json.dumps(LabelSchemaMapper.forward(label_schema), indent=4).encode()
