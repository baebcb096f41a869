import copy
import json
import pickle
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.api.entities.color import Color
from otx.api.entities.id import ID
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelGroup, LabelGroupExistsException, LabelSchemaEntity
from otx.api.errors import InputError
from otx.api.serialization.label_mapper import LabelSchemaMapper, label_schema_to_bytes


def label(name, id=None):
    return LabelEntity(name, Domain.CLASSIFICATION, id=id)


def read_back(schema):
    return LabelSchemaMapper.backward(json.loads(label_schema_to_bytes(schema)))


def test_ids_are_normalised_text():
    assert (ID(3), ID(), ID(" AB ")) == ("3", "", "ab")
    assert re.fullmatch("[0-9a-f]{24}", LabelGroup("group", []).id)


def test_colours():
    colour = Color.from_hex_str("#0a141e")
    assert (colour.rgb_tuple, colour.bgr_tuple, colour.hex_str) == ((10, 20, 30), (30, 20, 10), "#0a141eff")
    with pytest.raises(ValueError, match="not a colour"):
        Color.from_hex_str("#0a")


def test_making_labels_leaves_the_hosts_generator_alone():
    state = random.getstate()
    LabelSchemaEntity.from_labels([label("cat")])
    assert random.getstate() == state


def test_class_order_is_numbers_and_then_text():
    schema = LabelSchemaEntity.from_labels([label(f"n{id}", id) for id in ("b", 10, 2, "a", 1)])
    assert schema.get_label_ids(False) == ["1", "2", "10", "a", "b"]


def test_labels_without_ids_get_distinct_ones_in_the_order_given():
    labels = [label(name) for name in "zyxwvutsrqponmlkjihg"]
    counts = dict.fromkeys(labels, 0)
    assert labels[0].id == ""
    schema = LabelSchemaEntity(label_groups=[LabelGroup("a", labels[:9]), LabelGroup("b", labels[9:])])
    assert read_back(schema).get_labels(False) == labels
    assert all(each in counts for each in labels)


def test_labels_that_share_an_id_are_refused_rather_than_lost():
    with pytest.raises(InputError, match="'cat' and 'dog' share the id"):
        label_schema_to_bytes(LabelSchemaEntity.from_labels([label("cat", 1), label("dog", 1)]))


def test_groups_have_distinct_names():
    cat = label("cat")
    schema = LabelSchemaEntity.from_labels([cat])
    assert schema.get_group_containing_label(cat) is schema.get_label_group_by_name("from_label_list")
    with pytest.raises(LabelGroupExistsException):
        schema.add_group(LabelGroup("from_label_list", []))


def test_hierarchy():
    animal, dog, pug, car = labels = [label(name) for name in ("animal", "dog", "pug", "car")]
    schema = LabelSchemaEntity.from_labels(labels)
    schema.add_child(animal, dog)
    schema.add_child(dog, pug)
    assert schema.get_ancestors(pug) == [pug, dog, animal]
    assert (schema.get_children(animal), schema.get_descendants(animal)) == ([dog], [dog, pug])
    assert (schema.get_parent(car), schema.get_children(car), schema.get_ancestors(car)) == (None, [], [car])
    with pytest.raises(ValueError, match="its own ancestor"):
        schema.add_child(pug, animal)
    with pytest.raises(ValueError, match="already a child"):
        schema.add_child(car, pug)


@pytest.mark.parametrize("kind", ["flat", "multilabel", "hierarchical"])
def test_schemas_of_otx_1_6_are_written_back_unchanged(golden, kind):
    stored = json.loads((golden / f"label_schema_{kind}.json").read_text())
    schema = LabelSchemaMapper().backward(stored)
    assert json.loads(label_schema_to_bytes(schema)) == stored
    assert not any(each.is_empty for each in schema.get_labels(False))


@pytest.mark.parametrize("damaged", [{}, [], {"all_labels": {"0": {"name": "cat"}}}, {"all_labels": 3}])
def test_a_damaged_schema_is_an_input_error(damaged):
    with pytest.raises(InputError, match="label schema is damaged"):
        LabelSchemaMapper.backward(damaged)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.text(max_size=8), min_size=1, max_size=8), st.data())
def test_any_schema_survives_json_pickle_and_deepcopy(names, data):
    labels = [label(name) for name in names]
    schema = LabelSchemaEntity.from_labels(labels)
    for position in range(1, len(labels)):
        schema.add_child(data.draw(st.sampled_from(labels[:position])), labels[position])
    assert pickle.loads(pickle.dumps(schema)) == copy.deepcopy(schema) == read_back(schema) == schema
