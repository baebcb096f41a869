"""The edge between the entity API and the items that tasks compute on."""

from otx.data.entities.from_entities import item_of_each, items_from_entities
from otx.data.entities.to_entities import attach, entities_from_items, load_dataset

__all__ = ["attach", "entities_from_items", "item_of_each", "items_from_entities", "load_dataset"]
