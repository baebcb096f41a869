from dataclasses import dataclass
from enum import Enum

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.api.configuration import ConfigurableParameters
from otx.api.configuration.helper import create
from otx.api.errors import InputError
from otx.api.parameters import (
    declared,
    describe,
    flatten,
    from_configurable,
    group,
    setting,
    to_configurable,
    values_of,
    with_values,
)
from otx.api.utils.settings_files import parse_settings


def kibibytes(text):
    return int(text.removesuffix("KiB")) * 1024


@dataclass(frozen=True)
class Learning:
    num_iters: int = setting(10, "Epochs.", low=1, high=1000)
    learning_rate: float = setting(0.01, "Step.", low=1e-7, high=1, hpo=True)
    stop_early: bool = setting(True, "Stop.")
    adapt: str = setting("Safe", "Batch size.", options=("None", "Safe"))
    resize: str = setting("yes", "Resize.", options=("yes", "no", "JPEG/75"))
    weights: str = setting("", "A path.")
    size: str = setting("AUTO", "A size.", parse=str.upper)
    cache: int = setting(0, "Bytes.", low=0, parse=kibibytes)
    legacy: bool = setting(False, "Old.", unused=True)


@dataclass(frozen=True)
class Parameters:
    learning: Learning = group(Learning, "How to learn.")


def value_after(name, value):
    return getattr(with_values(Parameters(), {f"learning.{name}": value}, "the test").learning, name)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("num_iters", "7", 7),
        ("num_iters", "1e2", 100),
        ("learning_rate", "1e-3", 0.001),
        ("learning_rate", 1, 1.0),
        ("stop_early", "No", False),
        ("stop_early", 0, False),
        ("adapt", None, "None"),
        ("adapt", "NONE", "None"),
        ("resize", False, "no"),
        ("weights", 7, "7"),
        ("size", "big", "BIG"),
        ("cache", "7KiB", 7168),
        ("cache", 2**60 + 1, 2**60 + 1),
    ],
)
def test_values_are_converted_by_declared_type(name, given, expected):
    value = value_after(name, given)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("num_iters", True, "whole number"),
        ("num_iters", 2.5, "whole number"),
        ("num_iters", 1001, "from 1 to 1000"),
        ("learning_rate", "nan", "finite"),
        ("learning_rate", float("inf"), "finite"),
        ("stop_early", "maybe", "true or false"),
        ("adapt", "Save", "Did you mean 'Safe'"),
        ("weights", ["a"], "must be text"),
        ("cache", "lots", "is not valid"),
        ("cache", -1, "at least 0"),
        ("num_iter", 1, "Did you mean 'learning.num_iters'"),
    ],
)
def test_faults_name_the_source_and_the_key(name, given, message):
    with pytest.raises(InputError, match=f"In the test.*learning.{name}.*{message}"):
        value_after(name, given)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"learning": 3}, "is a group"),
        ({"size": "big"}, "Did you mean 'learning.size'"),
        ({"learning": {"num_iters": 2}, "learning.num_iters": 3}, "given twice"),
        ({"learning": {"num_iters": {}}}, "whole number"),
        ({"lerning": {}}, "no parameter 'lerning'"),
    ],
)
def test_misplaced_keys(values, message):
    with pytest.raises(InputError, match=message):
        with_values(Parameters(), values, "the test")


@pytest.mark.parametrize("values", [{}, {"learning": None}, {"learning": {}}])
def test_empty_groups_change_nothing(values):
    assert with_values(Parameters(), values, "the test") == Parameters()


def test_unused_parameters_are_hidden_and_warn_once(caplog):
    changed = with_values(Parameters(), {"learning.legacy": True}, "the test")
    with_values(changed, values_of(changed), "the test")
    assert len(caplog.messages) == 1
    assert "learning.legacy" in caplog.text
    layout = describe(changed, "Test")["learning"]["legacy"]
    assert not layout["visible_in_ui"]
    assert "no effect" in layout["description"]


def test_a_subclass_may_change_only_a_default():
    @dataclass(frozen=True)
    class Longer(Learning):
        num_iters: int = 50

    epochs = declared(Longer(num_iters=60))["num_iters"]
    assert (epochs.type, epochs.default, epochs.value, epochs.high, epochs.header) == (int, 50, 60, 1000, "Num iters")
    assert list(declared(Parameters())) == list(flatten(values_of(Parameters())))


def test_a_host_edits_parameters_as_in_otx_1_6():
    config = to_configurable(Parameters(), "Test")
    config.learning.size = Enum("Preset", {"_256": "256x256"})._256
    config.learning.resize = "JPEG/75"
    assert config.learning.resize.name == "JPEG_75"
    assert config.learning.get_metadata("learning_rate")["auto_hpo_state"] == "possible"
    assert from_configurable(Parameters(), config) == Parameters(Learning(size="256X256", resize="JPEG/75"))


def test_a_hosts_own_configuration_overrides_what_it_shares(caplog):
    leaf = {"type": "INTEGER", "default_value": 3}
    config = create({"learning": {"type": "PARAMETER_GROUP", "num_iters": leaf, "a": leaf, "b": leaf}})
    changed = from_configurable(Parameters(), config)
    assert changed == from_configurable(changed, ConfigurableParameters(header="")) == Parameters(Learning(num_iters=3))
    assert len(caplog.messages) == 1
    assert "learning.a, learning.b" in caplog.text


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.builds(
        Learning,
        num_iters=st.integers(1, 1000),
        learning_rate=st.floats(1e-7, 1),
        stop_early=st.booleans(),
        adapt=st.sampled_from(["None", "Safe"]),
        resize=st.sampled_from(["yes", "no"]),
        weights=st.text(max_size=10) | st.sampled_from(["007", "1.10", "no", "null", "1e3"]),
    )
)
def test_values_survive_yaml_and_the_configuration_object(learning):
    chosen = Parameters(learning)
    written = yaml.safe_dump(values_of(chosen)).encode()
    assert with_values(Parameters(), parse_settings(written, "text"), "text") == chosen
    assert from_configurable(Parameters(), create(yaml.safe_dump(describe(chosen, "Test")))) == chosen
