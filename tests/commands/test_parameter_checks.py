from dataclasses import replace

import pytest

import otx
from otx.api.errors import InputError
from otx.api.templates import find_template, installed_templates


def test_text_is_read_as_the_command_line_reads_it_and_every_fault_is_listed():
    typed = {
        "learning_parameters": {"time_budget": "10m", "input_size": "banana", "num_iters": "3"},
        "model.backbone": "resnet19",
        "augmentation.min_zoom": 2,
        "augmentation.max_zoom": "1.5",
    }
    values, problems = otx.check_parameters("ConvNeXt-Atto", typed)
    assert (values["learning_parameters.time_budget"], values["learning_parameters.num_iters"]) == (600, 3)
    assert problems.keys() == {"learning_parameters.input_size", "model.backbone", "augmentation.min_zoom"}
    assert problems["augmentation.min_zoom"] == "must be at most the maximum zoom, 1.5, not 2."
    with pytest.raises(InputError, match=r"Did you mean 'model\.backbone'"):
        otx.check_parameters("ConvNeXt-Atto", {"model.backbon": "resnet18"})


def test_no_template_has_a_fault_of_its_own():
    for template in installed_templates():
        assert otx.check_parameters(template, {}).problems == {}, template.model_template_id


@pytest.mark.parametrize(
    ("template", "backbone"),
    [
        ("classification-convnext-atto", "facebook/dinov2-base"),
        ("classification-dinov2-small", "timm/resnet50.a1_in1k"),
        ("action-classification-resnet18", "r3d_18"),
        ("detection-mmdet-atss", "config"),
        ("detection-detr-resnet50", "someone/detector"),
        ("prompting-sam2-tiny", "facebook/sam-vit-base"),
    ],
)
def test_each_kind_of_backbone_that_a_template_takes_passes(template, backbone):
    assert otx.check_parameters(template, {"model.backbone": backbone}).problems == {}


def test_a_plugin_may_have_backbones_of_its_own():
    shipped = find_template("ConvNeXt-Atto")
    plugin = replace(shipped, entrypoints=replace(shipped.entrypoints, base="my_plugin.Task"))
    assert otx.check_parameters(plugin, {"model.backbone": "my-network"}).problems == {}
