import json
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import otx
from otx.algorithms.detection.backends.mmdet_configs import library, read_config
from otx.algorithms.torch_model import TorchModel
from otx.api.errors import InputError
from otx.exporting.formats import open_files
from otx.exporting.options import ExportOptions
from otx.exporting.quantize import quantize
from otx.runtime.items import Annotations
from otx.testing.contract import TaskContract
from tests.support import tiny_backbone, whole_contract_only
from tests.test_released import SECOND_RELEASE, run_release

needs_mmdet = pytest.mark.skipif(not find_spec("mmdet"), reason="needs the environment of .ci/create-mmdet-env.sh")

ATSS, YOLOX = "detection-mmdet-atss", "detection-mmdet-yolox"
CONFIGS = [
    "atss/atss_r50_fpn_1x_coco.py",
    "yolox/yolox_tiny_8xb8-300e_coco.py",
    "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
    "retinanet/retinanet_r18_fpn_1x_coco.py",
    "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
]
STORE = """
import json, pathlib, sys
import numpy as np
import otx
assert pathlib.Path(otx.__file__).is_relative_to(pathlib.Path.cwd())
folder, params = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
params |= {"learning_parameters.head_steps": 3, "learning_parameters.input_size": "60x72"}
narrow = {"neck.out_channels": 64, "bbox_head.in_channels": 64, "bbox_head.feat_channels": 64}
own = {"model.backbone": "config", "model.pretrained": False, "learning_parameters.num_iters": 1}
image = np.random.default_rng(0).integers(0, 256, (1, 3, 60, 72), np.uint8)
for name, template, stated in (("atss", "mmdet-ATSS", {}), ("yolox", "mmdet-YOLOX", {}), ("own", "mmdet-YOLOX", own)):
    stated = params | stated | {"model.config_overrides": json.dumps(narrow)}
    run = otx.train(template, train_data_roots=folder / "bars", output=folder / name, params=stated)
    np.savez(folder / name, image=image, **otx.load(run).graphs()["model"]({"image": image}))
"""


@pytest.fixture
def tiny(new_model):
    return lambda template, **fields: new_model(template, **{"backbone": "test_resnet"} | fields)


def test_without_mmdet_the_error_says_how_to_install_it(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "mmcv", None)
    library.cache_clear()
    with pytest.raises(InputError, match=r"create-mmdet-env\.sh"):
        tiny(ATSS)


@needs_mmdet
@pytest.mark.parametrize("template", [ATSS, YOLOX])
def test_it_learns_exports_and_quantizes(tiny, scene, loss_of, template):
    model = tiny(template)
    optimizer = torch.optim.Adam(model.learner.parameters(), 0.003)
    for step in range(120):
        optimizer.zero_grad()
        loss_of(model.learner, [scene(4 * step + row) for row in range(4)]).backward()
        optimizer.step()
    model, unseen = TorchModel.restored(model.stored(), "the test"), [scene(seed) for seed in range(900, 916)]
    scores = model.score(unseen)
    assert scores["AP50"] > 0.9

    for export_type in ("onnx", "openvino"):
        exported = open_files(model.export(ExportOptions(export_type, dump_features=True)), "the test")
        assert exported.score(unseen)["mAP"] == pytest.approx(scores["mAP"], abs=0.005)
    quantized = quantize(exported, [scene(seed) for seed in range(16)], unseen, lambda *_: None)
    assert quantized.report["recipe"] == "all layers"
    assert quantized.model.score(unseen)["AP50"] > 0.9


@needs_mmdet
@pytest.mark.parametrize("config", CONFIGS)
def test_candidates_are_those_of_mmdets_own_decoding(tiny, scene, loss_of, config, capfd):
    from mmengine import ConfigDict

    model = tiny(ATSS, config=config, size=(60, 90))
    learner = model.learner
    assert capfd.readouterr() == ("", "")
    for objects in (0, 2):
        learner.zero_grad()
        loss_of(learner, [scene(0, objects), scene(1, 0)]).backward()
        assert all(weight.grad.isfinite().all() for weight in learner.parameters() if weight.requires_grad)
    torch.optim.Adam(learner.parameters(), 0.02).step()  # so that no two scores tie

    image = torch.from_numpy(scene(2).source.read()[:60, :90]).permute(2, 0, 1)[None].float()
    with torch.no_grad():
        found = learner.eval().graphs(False)["model"](image)
        outputs = learner.bbox_head(learner.neck(learner.backbone(image)))
        (wanted,) = learner.bbox_head.predict_by_feat(
            *outputs, batch_img_metas=[{"img_shape": None}], cfg=ConfigDict(score_thr=0, nms_pre=9999), with_nms=False
        )
    best = wanted.scores.argmax()
    assert found["labels"][0, 0] == wanted.labels[best]
    assert torch.allclose(found["boxes"][0, 0], torch.cat([wanted.bboxes[best], wanted.scores[best, None]]), atol=1e-4)
    assert model.export(ExportOptions("onnx"))["model.onnx"]


@needs_mmdet
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(("object_sides", "strides"), [((8, 40), [4, 8, 16]), ((32, 100), [8, 16])])
def test_the_pyramid_follows_the_sizes_of_the_objects(tiny, scene, loss_of, config, object_sides, strides):
    learner = tiny(ATSS, config=config, object_sides=object_sides).learner
    assert learner.backbone.network.strides == strides
    logits, *_ = learner.bbox_head(learner.neck(learner.backbone(torch.zeros(2, 3, 128, 128))))
    assert [128 // level.shape[2] for level in logits] == [x for x, _ in learner.bbox_head.prior_generator.strides]
    assert loss_of(learner, [scene(0), scene(1)]).isfinite()


@needs_mmdet
@pytest.mark.parametrize("config", CONFIGS)
def test_a_crowd_is_not_background_and_hides_no_object(tiny, scene, loss_of, config):
    learner, item = tiny(ATSS, config=config).learner, scene(0)
    boxes = np.array([[0, 0, 96, 64], [8, 8, 36, 36]], np.float32)
    truth = Annotations(np.array([0, 1]), boxes=boxes, crowd=np.array([True, False]))
    empty, crowded = (loss_of(learner, [replace(item, truth=truth[:rows])] * 2) for rows in (0, 1))
    assert crowded < 1e-4 * empty

    loss_of(learner, [replace(item, truth=truth)] * 2).backward()
    biases = [w for name, w in learner.named_parameters() if learner.has_class_rows(name, w) and w.ndim == 1]
    assert any(bias.grad.any() for bias in biases)


@needs_mmdet
def test_an_unchecked_label_is_not_taught_to_be_absent(tiny, scene, loss_of):
    learner = tiny(ATSS).learner
    loss_of(learner, [scene(seed, 1, ignored_labels=(1,)) for seed in (0, 1)]).backward()
    assert (learner.bbox_head.atss_cls.bias.grad != 0).tolist() == [True, False]


@needs_mmdet
def test_an_mmdet_checkpoint_predicts_as_in_mmdet(new_model, scene, tmp_path):
    from mmengine import ConfigDict, DefaultScope

    config = read_config(CONFIGS[1])
    config["bbox_head"]["num_classes"] = 3
    with DefaultScope.overwrite_default_scope("mmdet"):
        original = library().registry.MODELS.build(ConfigDict(type="YOLOX", **config)).eval()
    notes = {"dataset_meta": {"classes": ("dog", "car", "cat")}}
    torch.save({"meta": notes, "state_dict": original.state_dict()}, tmp_path / "yolox.pth")
    named = {"backbone": "config", "pretrained": True, "pretrained_weights": str(tmp_path / "yolox.pth")}

    learner = new_model(YOLOX, **named).learner

    image = torch.from_numpy(scene(0).source.read()).permute(2, 0, 1)[None].float()
    with torch.no_grad():
        wanted, found = original(image.flip(1)), learner.bbox_head(learner.neck(learner.backbone(image)))
    assert torch.allclose(found[0][0], wanted[0][0][:, [2, 0]])
    assert torch.allclose(found[1][0], wanted[1][0])
    with pytest.raises(InputError, match="Name the matching checkpoint"):
        new_model(ATSS, config=CONFIGS[3], **named)


@needs_mmdet
def test_adopting_keeps_class_rows_for_every_anchor(tiny):
    old, new = (tiny(ATSS, config=CONFIGS[3], labels=names).learner for names in (("a", "b", "c"), ("c", "d")))
    new.adopt(old.state_dict(), ("a", "b", "c"))
    assert torch.equal(new.bbox_head.retina_cls.weight[::2], old.bbox_head.retina_cls.weight[2::3])


@needs_mmdet
def test_configs_are_data(tiny, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps({"model": read_config(CONFIGS[0])}))
    stored = tiny(ATSS, config=str(tmp_path / "own.json")).stored()
    (tmp_path / "own.json").unlink()
    restored = TorchModel.restored(stored, "the file")
    assert (restored.labels, restored.learner.bbox_head.feat_channels) == (["cat", "dog"], 256)

    (tmp_path / "own.py").write_text("model = {}")
    with pytest.raises(InputError, match="is a program"):
        tiny(ATSS, config=str(tmp_path / "own.py"))
    for name in ("this", "collections.Counter", "KnowledgeDistillationSingleStageDetector"):
        stored.metadata.architecture["config"]["neck"]["type"] = name
        with pytest.raises(InputError, match="not one of mmdet's layers"):
            TorchModel.restored(stored, "the file")


@needs_mmdet
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"config": "atss/atss_r50_fpn.py"}, "Did you mean 'atss/atss_r50_fpn_1x_coco.py'"),
        ({"config": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"}, "single-stage"),
        ({"config": "gfl/gfl_r50_fpn_1x_coco.py"}, "GFLHead decodes"),
        ({"backbone": "test_vit"}, "no pyramid"),
        ({"overrides": {"nek.out_channels": 8}}, "no section 'nek'"),
    ],
)
def test_what_cannot_work_is_explained(tiny, fields, message):
    with pytest.raises(InputError, match=message):
        tiny(ATSS, **fields)


@needs_mmdet
class TestStoredModels:
    def test_they_keep_their_answers_and_resume(self, tmp_path):
        run_release(SECOND_RELEASE, STORE, tmp_path)
        for name in ("atss", "yolox", "own"):
            wanted = np.load(tmp_path / f"{name}.npz")
            found = otx.load(tmp_path / name).graphs()["model"]({"image": wanted["image"]})
            np.testing.assert_allclose(found["boxes"], wanted["boxes"], rtol=1e-5)
            np.testing.assert_array_equal(found["labels"], wanted["labels"])
        resumed = otx.train(resume_from=tmp_path / "atss", params={"learning_parameters.num_iters": 3})
        assert len(resumed.metrics["epochs"]) == 3


@needs_mmdet
class TestAtss(TaskContract):
    template = ATSS
    params = tiny_backbone()


@whole_contract_only
class TestYolox(TestAtss):
    template = YOLOX
    # Its scores start at 0.0001, so it has to learn something before it has any candidate.
    params = TestAtss.params | {"learning_parameters.head_steps": 100, "learning_parameters.head_learning_rate": 0.01}
