import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from otx.algorithms.classification.parameters import ClassificationParameters
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.api.parameters import with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.runtime.export_spec import single_words
from otx.runtime.geometry.input_sizes import choose_input_size
from otx.runtime.items import Annotations, Item, Prediction
from otx.runtime.media.images import ArraySource
from tests.support import SHARED, needs_shared, read_json

PROPERTY = settings(derandomize=True, max_examples=30, deadline=None)
HIERARCHY = ClassificationPipeline(
    labels=["animal", "vehicle", "dog", "cat", "blurred"],
    input_size=(32, 32),
    exclusive=[[0, 1], [3, 2]],
    independent=[4],
    parents=[-1, -1, 0, 0, -1],
)


def item(*labels, width=8, height=8):
    return Item(ArraySource(np.zeros((8, 8, 3), np.uint8)), "", width, height, Annotations(np.array(labels, int)))


@needs_shared
def test_a_hierarchy_is_described_to_model_api_as_otx_1_6_does():
    golden = SHARED / "compat" / "golden"
    schema = LabelSchemaMapper.backward(read_json(golden / "label_schema_hierarchical.json"))
    pipeline = ClassificationPipeline.from_dataset(ClassificationParameters(), schema, [item(0)])
    info = pipeline.export_spec().metadata("model", schema)
    expected = read_json(golden / "model_info_hierarchical.json")
    assert json.loads(info["hierarchical_config"]) == json.loads(expected.pop("hierarchical_config"))
    assert {key: info[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("logits", "names"),
    [
        ([3, 0, 2, 0, -1], {"animal", "cat"}),
        ([3, 0, 0, 2, 1], {"animal", "dog", "blurred"}),
        ([0, 3, 9, 0, -1], {"vehicle"}),
    ],
)
def test_a_group_winner_counts_only_under_a_winning_parent(logits, names):
    (found,) = HIERARCHY.predict([item()], {"model": lambda inputs: {"logits": np.array([logits], np.float32)}})
    assert {HIERARCHY.labels[label] for label in HIERARCHY.apply_threshold(found).annotations.labels} == names
    assert len(HIERARCHY.apply_threshold(found, 0).annotations) == 5


@PROPERTY
@given(st.integers(0, 10**6))
def test_multi_label_metrics_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    present = np.vstack([np.ones(4, bool), random.random((20, 4)) < 0.3])
    scores = random.random(present.shape).round(1)  # with ties
    pipeline = ClassificationPipeline(
        labels=list("abcd"), input_size=(8, 8), exclusive=[], independent=range(4), parents=[-1] * 4
    )
    found = pipeline.evaluator().score(
        [item(*np.flatnonzero(row)) for row in present], [Prediction(probabilities=row) for row in scores]
    )
    assert list(found.items()) == [
        ("mAP", pytest.approx(metrics.average_precision_score(present, scores))),
        ("Accuracy", pytest.approx(metrics.accuracy_score(present.ravel(), scores.ravel() > 0.5))),
        ("F1", pytest.approx(metrics.f1_score(present, scores > 0.5, average="macro"))),
        *(
            (f"AP/{name}", pytest.approx(metrics.average_precision_score(present[:, label], scores[:, label])))
            for label, name in enumerate("abcd")
        ),
    ]


@PROPERTY
@given(st.lists(st.text("a _\t\u00a0é", min_size=1, max_size=3), unique=True, max_size=8))
def test_label_names_stay_apart_in_model_api(names):
    words = single_words(names)
    assert " ".join(words).split() == words
    assert len(set(words)) == len(names)
    assert all(word == name for word, name in zip(words, names, strict=True) if name.split() == [name])


@pytest.mark.parametrize(
    ("values", "shape", "size"),
    [
        ({}, (500, 500), (224, 224)),
        ({}, (100, 1600), (64, 640)),
        ({"model.backbone": "facebook/dinov2-small", "model.input_scale": 160}, (300, 400), (140, 182)),
        ({"learning_parameters.input_size": "100X300"}, (500, 500), (100, 300)),
        ({"learning_parameters.input_size": 256, "model.backbone": "facebook/dinov2-small"}, (9, 9), (252, 252)),
    ],
)
def test_the_input_size_follows_the_data_and_the_backbone(values, shape, size):
    chosen = with_values(ClassificationParameters(), values, "the test")
    assert choose_input_size(chosen, [item(height=shape[0], width=shape[1])]) == size
