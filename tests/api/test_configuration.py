import copy
import json
import pickle

import pytest

from otx.api.configuration import ConfigurableParameters, cfg_helper
from otx.api.configuration.helper import config_to_bytes, convert, create, substitute_values, validate
from otx.api.configuration.helper.utils import ids_to_strings
from otx.api.entities.model_template import parse_model_template
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError

LAYOUT = """
header: Test
learning:
  type: PARAMETER_GROUP
  epochs: {type: INTEGER, default_value: 10, value: 12, min_value: 1, max_value: 100}
  rate: {type: FLOAT, default_value: 1e-3, min_value: 1e-7, max_value: 1}
  stop: {type: BOOLEAN, default_value: yes}
  scale: {type: FLOAT_SELECTABLE, default_value: 1, options: [0.5, 1]}
  adapt: {type: SELECTABLE, enum_name: Adapt, default_value: None, options: {NONE: None, SAFE: Safe}}
"""


@pytest.fixture
def config():
    return create(LAYOUT)


def test_output_matches_otx_1_6(golden):
    config = cfg_helper.create(parse_model_template(golden / "template.yaml").hyper_parameters.data)
    config.learning_parameters.num_iters = 3
    config.pot_parameters.preset = "Mixed"
    assert json.loads(config_to_bytes(config)) == json.loads((golden / "hyper_parameters.json").read_text())
    values = convert(config, dict, enum_to_str=True, id_to_str=True, values_only=True)
    assert values == json.loads((golden / "hyper_parameters_values.json").read_text())
    assert create(str(golden / "hyper_parameters.json")) == config


def test_values_have_their_declared_types(config):
    learning = config.learning
    assert (learning.epochs, learning.rate, learning.stop) == (12, 0.001, True)
    assert (learning.adapt.name, learning.adapt.value, str(learning.adapt)) == ("NONE", "None", "None")
    assert (config.groups, learning.parameters[:2]) == (["learning"], ["epochs", "rate"])
    assert learning.get_metadata("rate")["min_value"] == 1e-7
    learning.rate = 1
    assert isinstance(learning.rate, float)
    assert validate(config)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("epochs", 0, ValueError, "epochs must be from 1 to 100"),
        ("epochs", "5", TypeError, "takes int"),
        ("epochs", 5.0, TypeError, "takes int"),
        ("epochs", True, TypeError, "takes int"),
        ("rate", float("nan"), ValueError, "finite"),
        ("stop", 1, TypeError, "takes bool"),
        ("scale", 0.7, ValueError, "one of"),
        ("adapt", "Save", ValueError, "Did you mean 'Safe'"),
        ("epoch", 5, AttributeError, "Did you mean 'epochs'"),
    ],
)
def test_assignments_are_checked(config, name, value, error, message):
    with pytest.raises(error, match=message):
        setattr(config.learning, name, value)
    assert config == create(LAYOUT)


def test_every_form_reads_back(config):
    config.learning.adapt = "Safe"
    forms = [convert(config, dict), convert(config, str), json.loads(config_to_bytes(config))]
    for duplicate in [*map(create, forms), copy.deepcopy(config), pickle.loads(pickle.dumps(config))]:
        assert config_to_bytes(duplicate) == config_to_bytes(config)
        duplicate.learning.epochs = 1
    assert config.learning.epochs == 12
    assert type(ids_to_strings(convert(config, dict))["id"]) is str


def test_substitution_is_all_or_nothing(config):
    substitute_values(config, {"learning": {"epochs": {"value": 3}}}, allow_missing_values=True)
    with pytest.raises(ValueError, match=r"no value for learning\.rate"):
        substitute_values(config, {"learning": {"epochs": {"value": 4}}})
    with pytest.raises(AttributeError, match="no parameter 'speed'"):
        substitute_values(config, {"learning": {"speed": {"value": 4}}}, allow_missing_values=True)
    assert config.learning.epochs == 3
    substitute_values(config, create(LAYOUT))
    assert config.learning.epochs == 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("value: 12", "value: 0", r"learning\.epochs must be from"),
        ("max_value: 100", "max_valeu: 100", "Did you mean 'max_value'"),
        ("type: INTEGER", "type: INT", "Did you mean 'INTEGER'"),
        ("default_value: yes", "value: yes", "needs a default_value"),
        ("stop:", "groups:", "name that the group itself uses"),
    ],
)
def test_a_faulty_layout_names_the_file_and_the_parameter(tmp_path, old, new, message):
    (tmp_path / "configuration.yaml").write_text(LAYOUT.replace(old, new))
    with pytest.raises(InputError, match=rf"configuration\.yaml.*{message}"):
        create(tmp_path / "configuration.yaml")


def test_an_environment_passes_its_parameters_to_models(config):
    environment = TaskEnvironment(None, None, ConfigurableParameters(header="Empty"), None)
    environment.set_hyper_parameters(config)
    assert environment.get_model_configuration().configurable_parameters is environment.get_hyper_parameters() is config
    with pytest.raises(ValueError, match="Expected ConfigurableParameters"):
        environment.set_hyper_parameters({})
