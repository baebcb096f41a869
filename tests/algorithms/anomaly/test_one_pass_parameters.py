"""PatchCore, PaDiM and zero-shot SAM offer no parameters of gradient training."""

import pickle

import pytest

import otx
from otx.algorithms.anomaly.parameters import AnomalyParameters
from otx.algorithms.visual_prompting.parameters import PromptingParameters
from otx.api.errors import InputError
from otx.api.parameters import declared, values_of, with_values
from otx.api.templates import installed_template
from tests.support import tiny_backbone

WITH_ALL_PARAMETERS = {
    "anomaly-classification-patchcore": AnomalyParameters,
    "anomaly-segmentation-padim": AnomalyParameters,
    "prompting-sam2-zero-shot": PromptingParameters,
}
one_pass = pytest.mark.parametrize("template_id", WITH_ALL_PARAMETERS)


@one_pass
def test_the_gui_is_offered_only_what_has_an_effect(template_id):
    schema = installed_template(template_id).hyper_parameters.data
    learning = schema["learning_parameters"]
    assert not learning["learning_rate"]["visible_in_ui"] and not schema["augmentation"]["visible_in_ui"]
    offered = {name for name, entry in learning.items() if isinstance(entry, dict) and entry["visible_in_ui"]}
    assert {"batch_size", "input_size"} <= offered
    assert not offered & {"use_muon", "megapixels", "head_int8", "head_steps"}
    assert ("effort" in offered) == ("patchcore" in template_id)


@one_pass
def test_setting_one_warns_and_is_still_checked(template_id, caplog):
    defaults = installed_template(template_id).default_settings()
    settings = with_values(defaults, {"learning_parameters": {"num_iters": 7, "batch_size": 3}}, "params")
    (message,) = caplog.messages
    assert message.endswith("no effect here: learning_parameters.num_iters")
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(InputError, match="from 1 to 1000"):
        with_values(defaults, {"learning_parameters.num_iters": 0}, "params")


@one_pass
def test_a_stored_file_that_lists_every_default_opens_silently(template_id, caplog):
    stored = values_of(WITH_ALL_PARAMETERS[template_id]())
    with_values(installed_template(template_id).default_settings(), stored, "configuration.yaml")
    assert not caplog.messages


@pytest.mark.parametrize("template_id", ["anomaly-detection-stfpm", "prompting-sam2-tiny"])
def test_their_relatives_that_do_train_keep_them(template_id):
    leaves = declared(installed_template(template_id).default_settings())
    assert not leaves["learning_parameters.num_iters"].unused and not leaves["augmentation.max_zoom"].unused


def test_a_workspace_hides_them_and_only_stating_one_warns(colours, tmp_path, caplog):
    good, workspace = colours / "train" / "grün", tmp_path / "workspace"
    params = {name: value for name, value in tiny_backbone().items() if name.startswith("model.")}
    otx.build("anomaly-classification-patchcore", workspace=workspace, train_data_roots=good, params=params)
    offered = (workspace / "configuration.yaml").read_text(encoding="utf-8")
    assert "batch_size" in offered and "learning_rate" not in offered
    run = otx.train(workspace=workspace, params={"learning_parameters.num_iters": 7})
    otx.load(run)
    (warning,) = [message for message in caplog.messages if "no effect" in message]
    assert warning.endswith("here: learning_parameters.num_iters")
