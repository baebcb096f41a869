import inspect
import json
import re
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

import otx
from otx.api.entities.model_template import ModelStatus
from otx.api.parameters import declared
from otx.api.templates import find_template
from otx.cli.main import COMMANDS, main
from otx.cli.parsing import Parser
from otx.experiments.run.config import TrainConfig
from tests.support import as_words, python, quick, read_json


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"find"}))
def test_each_command_is_a_function_with_the_same_argument_names(command):
    parser = Parser(command)
    flags = {action.dest for action in parser._actions} - {"help", "debug", "as_json", "print_config"}
    options = [each.name for each in fields(TrainConfig)] if command == "train" else ["extra_code_directory"]
    assert flags <= {*inspect.signature(getattr(otx, command)).parameters, *options}
    assert all(action.help for action in parser._actions)


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_of_each_command_has_its_own_examples_which_it_accepts(command, capsys):
    examples = [line.split() for line in help_of(command, capsys).splitlines() if line.startswith("  otx ")]
    assert {words[1] for words in examples} == {command}
    for words in examples:
        params = Parser(command).arguments(words[2:]).get("params", {})
        assert params.keys() <= declared(find_template("detection-convnext-tiny").default_settings()).keys()


def test_the_help_of_train_groups_its_flags_with_the_common_ones_first(capsys):
    text = help_of("train", capsys)
    groups = {
        heading: re.findall(r"^  (--[\w-]+)", flags, re.MULTILINE)
        for heading, flags in re.findall(r"^(\w.*):\n((?: .*\n)+)", text, re.MULTILINE)
    }
    assert list(groups)[:2] == ["Examples", "Common options"]
    assert {"--train-data-roots", "--output", "--time-budget"} <= set(groups["Common options"])
    assert {"--load-weights", "--resume-from"} <= set(groups["Starting from another model"])
    assert max(map(len, groups.values())) <= 15
    assert text[: text.index("--train-data-roots DIR")].count("\n") < 15


def test_the_programs_help_lists_commands_and_no_python_arguments(cli):
    text = cli("--help").out
    assert re.findall(r"^ +(\w+)", text, re.MULTILINE) == list(COMMANDS)
    assert (cli().status, cli().out) == (2, text)


def test_a_flag_that_resembles_none_gets_no_suggestion(cli):
    answer = cli("train", "--device", "cpu")
    answer.assert_refused("no flag --device")
    assert "Did you mean" not in answer.err


def test_values_that_look_like_numbers_or_switches_stay_text():
    arguments = Parser("predict").arguments(["-i", "007", "-o", "no", "--load-weights", "null", "--threshold", "0"])
    assert arguments == {"input": "007", "output": "no", "load_weights": "null", "threshold": 0.0}


def test_the_printed_config_holds_every_layer_and_reads_back(cli, colours):
    Path("base.yaml").write_text("seed: 4\nlearning_parameters:\n  batch_size: 5\n  num_iters: 9\n")
    words = ["ConvNeXt-Atto", "--train-data-roots", colours, "--config", "base.yaml", "--epochs", 3, "--lr", "1e-3"]
    text = cli("train", *words, "--input-size", 96, "--print_config").out
    printed = yaml.safe_load(text)
    loop = printed["learning_parameters"]
    assert (printed["seed"], loop["batch_size"], loop["num_iters"], loop["learning_rate"]) == (4, 5, 3, 0.001)
    assert loop["input_size"] == "96x96"
    assert [path.name for path in Path().iterdir()] == ["base.yaml"]
    Path("printed.yaml").write_text(text)
    assert cli("train", "--config", "printed.yaml", "--print_config").out == text


def test_params_help_lists_the_parameters_that_the_command_can_use(cli, colour_export):
    for_training = cli("train", "--task", "detection", "params", "--help").out
    assert "--learning_parameters.num_iters" in for_training and "--postprocessing.confidence_threshold" in for_training
    for_inference = cli("predict", "--load-weights", colour_export.weights, "params", "--help").out
    assert "classification-convnext-atto" in for_inference and "num_iters" not in for_inference
    cli("train", "params", "--help").assert_refused("--task")


def test_bash_completes_commands_and_flags(cli):
    Path("otx.bash").write_text(cli("--print_completion", "bash").out)
    script = 'source otx.bash; COMP_WORDS=(otx train --train-d); COMP_CWORD=2; _shtab_otx; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == ["--train-data-roots"]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train --train-data-root x", "Did you mean '--train-data-roots'?"),
        ("train --determ", "Did you mean '--deterministic'?"),
        ("train --learning_parameters.num_iters 3", "after the word params"),
        ("train resnet-81 --train-data-roots DATA", "Did you mean 'ResNet-18'?"),
        ("train --task clasification --train-data-roots DATA", "Did you mean 'classification'?"),
        ("train --train-data-roots DATA params --learning_parameters.num_iter 3", "'learning_parameters.num_iters'"),
        ("train --train-data-roots DATA params --learning_parameters.num_iters 0", "from 1 to 1000"),
        ("train --train-data-roots DATA params --learning_parameters.num_iters", "needs a value"),
        ("train --train-data-roots DATA params --model.backbone resnet81", "Did you mean 'resnet18'?"),
        ("train --train-data-roots DATA params --model.backbone hf-hub:a/b", "not a timm model"),
        ("train ResNet-18 --train-data-roots nowhere params --model.backbone resnet18.x", "--backbone resnet18`"),
        ("train --train-data-roots DATA params --augmentation.min_zoom 3", "min_zoom must be at most the maximum"),
        ("train --train-data-roots DATA params --augmentation.max_zoom 0.2", "max_zoom must be at least the minimum"),
        ("train --train-data-roots DATA --input-size banana", "such as 256x256"),
        ("train --train-data-roots DATA params --model.pretrained_weights absent.pth", "absent.pth"),
        ("train --train-data-roots DATA params --force", "before the word params"),
        ("train --train-data-roots DATA --time-budget soon", "such as 90s"),
        ("train --train-data-roots DATA --mem-cache-size 3XB", "--mem-cache-size"),
        ("train --train-data-roots DATA --seed -1", "at least 0"),
        ("train --train-data-roots DATA --gpus 63", "--processes"),
        ("train --train-data-roots nowhere", "nowhere"),
        ("train", "--train-data-roots"),
        ("train --resume-from .", "not a training run"),
        ("eval --test-data-roots DATA", "--load-weights"),
        ("eval --workspace nowhere", "not a workspace"),
        ("predict --load-weights x.pth", "--input"),
        ("predict --load-weights x.pth -i DATA --threshold 2", "from 0 to 1"),
        ("export --export-type onx", "Did you mean 'onnx'?"),
        ("export --opset 3", "from 14 to 20"),
        ("optimize --max-drop 5", "0.01 is one point"),
        ("explain -i DATA --explain-algorithm eigen", "Did you mean 'EigenCAM'?"),
        ("build", "--task"),
        ("zzz", "Choose from: quickstart, find, check,"),
        ("train --task zzz --train-data-roots DATA", "Choose from: classification,"),
        ("train --train-data-roots DATA --tracker zzz", "Choose from: mlflow, wandb, comet."),
        ("train --train-data-roots DATA --select-on zzz", "Choose from: val."),
        ("train --train-data-roots DATA --train-type zzz", "one of Incremental,"),
        ("convert DATA --format zzz", "Choose from: "),
        ("export --export-type zzz", "Choose from: openvino, onnx."),
        ("explain -i DATA --explain-algorithm zzz", "Choose from: ClassWiseSaliencyMap, ActivationMap, EigenCAM."),
        ("train --train-data-roots DATA --hpo-time-ratio 2", "no effect without --enable-hpo"),
        ("train --train-data-roots DATA --hpo-config a.yaml", "no effect without --enable-hpo"),
        ("train --train-data-roots DATA --tracker-project a", "no effect without --tracker"),
        ("train --train-data-roots DATA --regression-tolerance 0", "no effect without --regression-test-folder"),
        ("train --train-data-roots DATA --rdzv-endpoint node1:29400", "no effect without --world-size"),
        ("train --train-data-roots DATA --group-by (.)", "no images are split off"),
        ("train --train-data-roots DATA --train-type Selfsupervised --val-data-roots DATA", "--val-data-roots has no"),
        ("train --train-data-roots DATA --train-type Selfsupervised --test-fraction 0.2", "--test-fraction has no"),
        ("train --train-data-roots DATA --train-data-roots DATA", "given twice"),
        ("train --train-data-roots DATA --epochs 3 params --learning_parameters.num_iters 4", "another value"),
        ("optimize --max-drop 0 params --nncf_optimization.maximal_accuracy_degradation 1", "given too"),
        ("explain -i DATA --overlay-weight 0.5", "no effect without --process-saliency-maps"),
        ("explain -i DATA --explain-algorithm EigenCAM --explain-all-classes", "one map for all classes"),
        ("build ResNet-18 --model ConvNeXt-Atto", "another name for the template"),
        ("build ConvNeXt-Atto --backbone resnet50 params --model.backbone resnet34", "given both"),
        ("find --backbone --task detection", "Leave out --task"),
        ("find --backbone --template", "not allowed with"),
        ("runs --tag a --compare b c", "--tag has no effect"),
        ("jobs logs otx-1 --json", "Leave out --json"),
    ],
)
def test_bad_usage_is_one_clear_error_that_leaves_nothing_behind(cli, colours, line, phrase):
    cli(*[colours if word == "DATA" else word for word in line.split()]).assert_refused(phrase)
    assert list(Path().iterdir()) == []


def test_find_lists_templates_and_backbones(cli):
    listed = json.loads(cli("find", "--task", "ClassiFication", "--json").out)
    assert {"SPEED", "BALANCE", "ACCURACY"} <= {entry["category"] for entry in listed}
    assert [entry["id"] for entry in listed if entry["default"]] == ["classification-dinov2-small"]
    assert all(Path(entry["path"]).is_file() and entry["weights_licence"] for entry in listed)
    assert "facebook/dinov2-small" in cli("find", "--backbone", "dinov2").out


@pytest.mark.parametrize("name", ["ResNet-18", "EfficientNet-B0", "SSD", "instance-resnet50", "Lite-HRNet-18"])
def test_a_deprecated_template_is_not_listed_but_answers_to_its_name(name):
    template = find_template(name)
    assert template.model_status == ModelStatus.DEPRECATED
    assert template.model_template_id not in [entry["id"] for entry in otx.find()]


def test_help_and_find_import_nothing_heavy():
    code = "import sys; from otx.cli.main import main; main(['--help']); main(['find']); print('\\n', *sys.modules)"
    assert not {"numpy", "torch", "rich", "cv2"} & set(python(code).stdout.split())


def test_commands_on_an_export_import_no_torch_and_print_no_noise(colour_export, colours, tmp_path):
    code = """
import sys
from otx.cli.main import main
model, data = ["--load-weights", sys.argv[1]], sys.argv[2]
assert main(["eval", *model, "--test-data-roots", data]) == 0
assert main(["predict", *model, "--input", data + "/test"]) == 0
assert main(["explain", *model, "--input", data + "/test"]) == 0
assert "torch" not in sys.modules
assert main(["optimize", *model, "--train-data-roots", data]) == 0  # NNCF imports it
"""
    done = python(code, colour_export.weights, colours, cwd=tmp_path)
    assert "Statistics collection" not in done.stdout + done.stderr
    assert [path.parts[-2] for path in tmp_path.glob("outputs/*_optimize/*/openvino.xml")] == ["ptq"]


def test_check_reports_counts_and_fails_on_errors(cli, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    shutil.copy(data / "train/grün/0.png", data / "test/grün/copy.png")
    (data / "train/青/empty.png").touch()
    assert cli("check", data, "-o", "out").status == 0
    report = read_json("out/check.json")
    assert report["subsets"]["train"] == {"images": 21, "labels": {"grün": 7, "red one": 7, "青": 7}}
    assert len(report["problems"]) == 2
    for image in data.rglob("*.png"):
        image.write_text("no image")
    cli("check", data, "-o", "bad").assert_refused("errors")
    cli("train", "--train-data-roots", data, "-o", "run").assert_refused("cannot be used")


def test_nothing_is_overwritten_without_force(cli, colours, colour_run, colour_export):
    lines = {
        "models/weights.pth": ["train", "ConvNeXt-Atto", "--train-data-roots", colours],
        "check.json": ["check", colours],
        "performance.json": ["eval", "--load-weights", colour_export.weights, "--test-data-roots", colours],
        "predictions.json": ["predict", "--load-weights", colour_export.weights, "-i", colours / "test"],
        "openvino.bin": ["export", "--load-weights", colour_run.weights],
        "metrics.json": ["optimize", "--load-weights", colour_export.weights, "--train-data-roots", colours],
        "0_grün_saliency_map.tiff": ["explain", "--load-weights", colour_export.weights, "-i", colours / "test/grün"],
    }
    for name, line in lines.items():
        precious = Path(line[0]) / name
        precious.parent.mkdir(parents=True)
        precious.write_text("mine")
        tail = as_words(quick()) if line[0] == "train" else []
        cli(*line, "-o", line[0], *tail).assert_refused(precious, "--force")
        assert precious.read_text() == "mine"
        cli(*line, "-o", line[0], "--force", *tail).assert_refused(precious, "--force spares it")
        precious.unlink()
        for _ in range(2):
            assert cli(*line, "-o", line[0], "--force", *tail).status == 0
        assert precious.read_bytes() != b"mine"


def test_a_forced_run_that_cannot_start_keeps_the_old_one(cli, colours, colour_run, tmp_path):
    old = shutil.copytree(colour_run.output, tmp_path / "old")
    cli(
        "train", "--train-data-roots", colours, "-o", old, "--force", "params", "--model.backbone", "nope"
    ).assert_refused("nope")
    assert (old / "models/weights.pth").read_bytes() == colour_run.weights.read_bytes()


def test_quickstart_runs_the_whole_job(cli, colours):
    outcome = cli("quickstart", colours, "--template", "ConvNeXt-Atto", *as_words(quick()))
    assert outcome.status == 0, outcome.err
    assert read_json("otx-quickstart/eval-int8/performance.json")["Accuracy"] == 1
    assert len(read_json("otx-quickstart/predict/predictions.json")["items"]) == 6
