"""The tests that every template must pass. Subclass `TaskContract` in a test file and name the template:

class TestMyModel(TaskContract):
    template = "path/to/template.yaml"
    params = {"learning_parameters.input_size": "64x64"}  # whatever makes it quick
"""

import re
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import pytest
import torch

import otx
from otx.algorithms.task_adapter import create_task
from otx.api.entities.model import ModelEntity, ModelFormat, ModelPrecision
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.entities.train_parameters import TrainParameters
from otx.api.errors import InputError
from otx.api.usecases.adapters.model_adapter import ModelAdapter
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.utils.importing import get_impl_class
from otx.data.loading import load_training_data
from otx.experiments.models import open_model
from otx.exporting.formats import ONNX, OPENVINO
from otx.runtime.drawing.saliency import ACTIVATION_MAP, CLASS_WISE, EIGEN_CAM
from otx.testing.bench import Bench, check_package, read_json
from otx.testing.predictions import assert_same_answers, without_nms
from otx.training.checkpoints import load_checkpoint
from otx.training.distributed.group import NCCL_RULES
from otx.training.events import EpochResult, Event


def check_export(bench: Bench, *flags: str, tolerance: float) -> None:
    """The export with these flags predicts what the trained model does."""
    params, limit = without_nms(bench.pipeline)
    export = bench.export(*flags, params=params)
    assert_same_answers(bench.predict(bench.run, params), bench.predict(export), tolerance, limit)


class TrainsAndExports:
    """The first part of the contract: enough for a template whose classes another template has proved."""

    template: ClassVar[str]
    params: ClassVar[Mapping[str, Any]] = {}

    @pytest.fixture(scope="class")
    @classmethod
    def bench(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Bench]:
        """Override this to bring your own data."""
        folder = tmp_path_factory.mktemp("contract")
        yield Bench(cls.template, cls.params, folder)
        shutil.rmtree(folder)

    def test_training_writes_a_whole_run(self, bench: Bench) -> None:
        names = ("models/weights.pth", "models/label_schema.json", "config.yaml", "config.json", "cli_report.log")
        assert [name for name in names if not (bench.run / name).is_file()] == []
        metrics = read_json(bench.run / "metrics.json")
        assert 1 <= metrics["best_epoch"] <= len(metrics["epochs"]) <= bench.params["learning_parameters.num_iters"]
        assert all(0 <= value <= 1 for value in metrics["validation"].values())
        assert bench.template.weights_licence

    def test_openvino_gives_the_answers_of_torch(self, bench: Bench) -> None:
        check_export(bench, "--dump-features", tolerance=2e-3)


class TaskContract(TrainsAndExports):
    def test_check_counts_what_training_used(self, bench: Bench) -> None:
        report = read_json(bench.otx("check", "check", bench.data, "--task", bench.template.task_type) / "check.json")
        used = read_json(bench.run / "metrics.json")["images"]
        assert {name: report["subsets"][name]["images"] for name in used} == used

    def test_scores_agree_between_torch_and_openvino(self, bench: Bench) -> None:
        scores = bench.score(bench.run)
        assert next(iter(scores)) == read_json(bench.run / "metrics.json")["main_metric"]
        assert bench.score(bench.export("--dump-features")) == pytest.approx(scores, abs=0.005)

    def test_predictions_follow_the_interface(self, bench: Bench) -> None:
        content = read_json(bench.predict(bench.run) / "predictions.json")
        names = list(dict.fromkeys(item["image"] for item in content["items"]))
        assert names == sorted(file.name for file in bench.images.iterdir())
        for item in content["items"]:
            pixels = bench.pipeline.input_reader().item_of(bench.images / item["image"]).source.read()
            assert pixels.shape[:2] == (item["height"], item["width"])
            scores = [annotation["score"] for annotation in item["annotations"]]
            assert scores == sorted(scores, reverse=True)
            assert {annotation["label"] for annotation in item["annotations"]} <= set(content["labels"])
        assert any(item["annotations"] or "mask" in item for item in content["items"])

    @pytest.mark.parametrize(
        ("flags", "tolerance"), [("--export-type onnx", 2e-3), ("--half-precision", 5e-2)], ids=["onnx", "fp16"]
    )
    def test_other_exports_give_the_answers_of_torch(self, bench: Bench, flags: str, tolerance: float) -> None:
        check_export(bench, *flags.split(), tolerance=tolerance)

    def test_int8_keeps_within_the_allowed_drop(self, bench: Bench) -> None:
        words = ("--load-weights", bench.export("--dump-features"), "--train-data-roots", bench.data, "--max-drop", 0.2)
        output = bench.otx("optimize", "int8", *words)
        report = read_json(output / "metrics.json")
        before, after = (report[side]["metrics"][report["main_metric"]] for side in ("before", "after"))
        trained = read_json(bench.run / "metrics.json")["validation"][report["main_metric"]]
        assert before == pytest.approx(trained, abs=0.005)
        assert after >= before - 0.2
        assert any(re.search(rb'element_type="[iu]8"', file.read_bytes()) for file in output.glob("*.xml"))
        assert bench.score(output).keys() == bench.score(bench.run).keys()

    @pytest.mark.parametrize("flags", ["--dump-features", "--export-type onnx"])
    def test_model_api_opens_the_export_without_arguments(self, bench: Bench, flags: str) -> None:
        models = pytest.importorskip("model_api.models", reason="openvino-model-api is not installed")
        folder, pipeline = bench.export(*flags.split()), bench.pipeline
        spec = otx.load(folder, bench.template).spec
        infos = {name: pipeline.export_spec().model_info(name, spec.schema) for name in spec.metadata.graphs}
        if not (wrapped := {name: info["model_type"] for name, info in infos.items() if "model_type" in info}):
            pytest.skip("Model API has no wrapper for this task")
        engine = (ONNX if "onnx" in flags else OPENVINO).engine
        for name, stated in wrapped.items():
            wrapper = models.Model.create_model(str(folder / engine.file_names(name)[0]))
            assert wrapper.__model__.lower() == str(stated).lower()
        if len(wrapped) == 1:
            assert {name.replace(" ", "_") for name in pipeline.labels} <= set(wrapper.params.labels)
            assert wrapper(pipeline.view(pipeline.input_reader().item_of(next(bench.images.iterdir())))) is not None

    def test_a_blank_frame_is_unfamiliar(self, bench: Bench) -> None:
        is_own = bench.template.entrypoints.base.startswith("otx.")
        if not (bench.pipeline.familiar or (is_own and bench.pipeline.can_judge_novelty)):
            pytest.skip("the model takes prompts or clips, or has no feature vector")
        for folder in (bench.run, bench.export("--export-type", "onnx")):
            model = otx.load(folder, bench.template)
            assert all(model.predict_item(item)["unfamiliar"] for item in model.pipeline.blank_items())
            assert not all(result["unfamiliar"] for result in model.predict(bench.images))

    def test_explain_writes_a_map_for_each_class(self, bench: Bench) -> None:
        """Or one map for the whole image; or the task says that it has none."""
        output = bench.folder / "explain"
        explain = partial(otx.explain, load_weights=bench.run, input=bench.images, output=output)
        if not bench.pipeline.explainable:
            with pytest.raises(InputError, match="no saliency maps"):
                explain()
            return
        explain(explain_all_classes=True)
        named = {re.sub(r"0_(\d{6}_)?|_saliency_map.tiff", "", file.name) for file in output.glob("0_*")}
        assert named == ({CLASS_WISE} if bench.template.task_type.is_anomaly else set(bench.pipeline.labels))

    def test_class_agnostic_maps_are_their_own_or_refused(self, bench: Bench) -> None:
        model = otx.load(bench.run, bench.template)
        item = next(model.pipeline.input_reader().items(bench.images))
        try:
            answers = [next(model.explanations([item], name))[1] for name in (CLASS_WISE, ACTIVATION_MAP, EIGEN_CAM)]
        except InputError as error:
            assert re.search("no saliency maps|no timm backbone", str(error))
            return
        assert len({found.saliency[0].tobytes() for found in answers if found.saliency is not None}) == 3

    def test_training_and_scoring_leave_a_report(self, bench: Bench) -> None:
        bench.score(bench.run)
        for folder in (bench.run, bench.folder / "eval_run"):
            page = (folder / "report.html").read_text(encoding="utf-8")
            rows = (folder / "mistakes.csv").read_text(encoding="utf-8").splitlines()
            assert ("<img" in page) == (len(rows) > 1)
            assert "Curves and threshold" in page or not type(bench.pipeline).__module__.startswith("otx.")

    def test_the_deployment_package_gives_the_predictions_of_otx(self, bench: Bench) -> None:
        check_package(bench, bench.export("--dump-features"))

    def test_two_ranks_validate_as_one_process_does(self, bench: Bench, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv(NCCL_RULES, "1")  # a collective call that NCCL would refuse fails
        run = bench.train("two_ranks", "--processes", 2)
        model = create_task(open_model(run, None, None, None)).loaded_model()  # training never calls `infer`
        val = load_training_data(bench.data, task=bench.template.task_type).subsets["val"]
        assert model.score(val) == pytest.approx(read_json(run / "metrics.json")["validation"], abs=1e-4)

    def test_an_interrupted_run_resumes_to_the_same_weights(self, bench: Bench) -> None:
        epochs = len(read_json(bench.run / "metrics.json")["epochs"])

        def interrupt(event: Event) -> None:
            if isinstance(event, EpochResult) and event.epoch == max(1, epochs - 1):
                raise KeyboardInterrupt

        folder = bench.folder / "resumed"
        with pytest.raises(KeyboardInterrupt):
            otx.train(config=bench.run / "config.yaml", output=folder, progress=interrupt)
        otx.train(resume_from=folder)
        resumed, unbroken = (load_checkpoint(run / "checkpoints" / "last.pth")[1] for run in (folder, bench.run))
        torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)

    def test_a_host_trains_stores_exports_and_scores_through_entities(self, bench: Bench) -> None:
        environment, dataset = bench.environment()
        entrypoints, percents = bench.template.entrypoints, []
        trained, exported = (ModelEntity(dataset, environment.get_model_configuration()) for _ in range(2))
        task = get_impl_class(entrypoints.base)(task_environment=environment)
        task.train(
            dataset, trained, TrainParameters(update_progress=lambda percent, score=None: percents.append(percent))
        )
        task.unload()
        assert percents == sorted(percents)
        assert percents[-1] == 100

        adapters = {key: ModelAdapter(trained.get_data(key)) for key in ("weights.pth", "label_schema.json")}
        environment.model = ModelEntity(None, environment.get_model_configuration(), model_adapters=adapters)
        task = get_impl_class(entrypoints.base)(task_environment=environment)
        task.export(ExportType.OPENVINO, exported)
        assert (exported.model_format, exported.precision) == (ModelFormat.OPENVINO, [ModelPrecision.FP32])
        environment.model = exported
        scores = []
        for each in (task, get_impl_class(entrypoints.openvino or "")(task_environment=environment)):
            truth = dataset.get_subset(Subset.TESTING)
            given = truth if bench.pipeline.needs_prompts else truth.with_empty_annotations()
            results = ResultSetEntity(exported, truth, each.infer(given))
            each.evaluate(results)
            assert results.has_score_metric()
            scores.append(results.performance.score.value)
        assert scores[1] == pytest.approx(scores[0], abs=0.01)
