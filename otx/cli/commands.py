"""Calling a command's library function, and printing its result."""

import inspect
import json
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any

import otx
from otx.api.errors import InputError
from otx.api.utils.values import JsonObject
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal, reconfigure_stdout
from otx.exporting.deployment.licences import notes_on
from otx.runtime.machine import tune_process
from otx.training.signals import handling_signals

if TYPE_CHECKING:
    from otx.cluster.jobs import JobRun
    from otx.experiments.outputs import Run

_PROBLEMS_SHOWN = 5  # of each kind
_COLUMNS = {"Task": "task_type", "Id": "id", "Name": "name", "Category": "category"}
# The results that one line tells. Any other has a `show_<command>` here, or is not printed.
_LINES: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("select", "predict", "export", "deploy"), os.fspath),
    "build": lambda folder: f"The workspace is {folder}. Run `otx train` in it.",
    "drift": lambda summary: summary["verdict"],
    "demo": lambda shown: f"{shown.frames_per_second:.1f} FPS",
}


def run_command(words: list[str], terminal: Terminal, started: float) -> None:
    name = words[0]
    given = Parser(name).arguments(words[1:])
    if folder := given.get("extra_code_directory"):
        otx.add_code_directory(folder)
        if name != "train":  # which saves it with the run
            del given["extra_code_directory"]
    if given.pop("params_help", False):
        _list_parameters(terminal, name, given)
    elif given.pop("print_config", False):
        from otx.commands.train import format_config

        reconfigure_stdout(encoding="utf-8")  # as settings files are read
        print(format_config(**given), end="")
    else:
        own = {"progress": terminal.progress, "job_output": terminal.say}
        with handling_signals():
            _call(name, terminal, given, own | {"started": started, "command": ["otx", *words]})


def _call(name: str, terminal: Terminal, given: JsonObject, own: JsonObject) -> None:
    """The function gets the arguments that were `given`, and those of the program's `own` that it takes."""
    if (as_json := given.pop("as_json", False)) and given.get("action", "").casefold() == "logs":
        raise InputError("A job's log is text. Leave out --json.")
    if name == "find" and given.pop("template", False) and "backbone" in given:
        raise InputError("--template is not allowed with --backbone. Leave out one of them.")
    if name in ("quickstart", "train", "serve"):
        tune_process()
    function = getattr(otx, name)
    result = function(**given, **{key: own[key] for key in inspect.signature(function).parameters if key in own})
    if as_json:
        print(json.dumps(result, indent=2, default=lambda each: vars(each) if is_dataclass(each) else str(each)))
    elif name in _LINES:
        terminal.say(_LINES[name](result))
    elif show := globals().get(f"show_{name}"):
        show(terminal, result, given)


def show_quickstart(terminal: Terminal, result: JsonObject, _: JsonObject) -> None:
    rows = [[name, value, result["int8"][name]] for name, value in result["torch"].items()]
    terminal.table([f"On {result['subset']}", "torch", result["precision"]], rows)
    answers = f", and its answers are in {result['predictions']}" if result["predictions"] else ""
    terminal.say(f"The {result['precision']} model is {result['weights']}{answers}")


def show_find(terminal: Terminal, found: list[JsonObject], given: JsonObject) -> None:
    if "backbone" in given:
        terminal.table(["Backbone", "Weights"], [list(row.values()) for row in found])
    else:
        header = [*_COLUMNS, "Default", "Input", "Params (M)", "GFLOPs", "INT8 (MB)", "Extra", "Weights"]
        terminal.table(header, list(map(_format_template, found)))
    for note in notes_on(" ".join(row["weights_licence"] for row in found)):
        terminal.say("")
        terminal.paragraph(note, indent=0)


def show_check(terminal: Terminal, report: JsonObject, _: JsonObject) -> None:
    subsets, problems = report["subsets"], report["problems"]
    unlabelled = "There are no labels yet. `otx select` picks the images to label first."
    terminal.say(unlabelled if report["task"] == "NULL" else f"Task {report['task']}, format {report['format']}")
    rows = [[label, *(subset["labels"].get(label, 0) for subset in subsets.values())] for label in report["labels"]]
    terminal.table(["Label", *subsets], [*rows, ["(images)", *(subset["images"] for subset in subsets.values())]])
    counts = Counter((problem["severity"], problem["kind"]) for problem in problems)
    for severity, kind in sorted(counts, key=lambda key: (key[0] == "error", key[1])):
        terminal.say(f"{severity}: {kind} ({counts[severity, kind]})")
        alike = [problem for problem in problems if (problem["severity"], problem["kind"]) == (severity, kind)]
        for problem in alike[:_PROBLEMS_SHOWN]:
            terminal.say(f"  {problem['file']}: {problem['message']}")
    if errors := sum(problem["severity"] == "error" for problem in problems):
        raise InputError(f"The data has {errors} errors, so training would refuse it. check.json lists them all.")
    terminal.say(f"No errors, {len(problems)} warnings.")


def show_convert(terminal: Terminal, result: JsonObject, _: JsonObject) -> None:
    images = ", ".join(f"{subset['images']} {name}" for name, subset in result["subsets"].items())
    terminal.say(f"The dataset is {result['output']}, with {images} images.")


def show_train(terminal: Terminal, result: "Run", _: JsonObject) -> None:
    from otx.cluster.cluster import LentRanks
    from otx.cluster.jobs import ACTIVE, JobRun

    if isinstance(result, JobRun):
        if result.state in ACTIVE:
            terminal.say(f"To follow it: otx jobs logs {result.id} --wait")
        elif result.junit and result.exit_status == 0:
            terminal.say(f"The tests' report is {result.junit}")
    elif not isinstance(result, LentRanks):
        _show_tuning(terminal, result)
        _show_training(terminal, result)


def show_eval(terminal: Terminal, metrics: JsonObject, _: JsonObject) -> None:
    terminal.table(["Metric", "Value"], list(metrics.items()))


def show_compare(terminal: Terminal, summary: JsonObject, _: JsonObject) -> None:
    a, b = summary["models"].values()
    first, second = (side["metrics"] | side["by_label"] for side in (a, b))
    rows = [[name, old, second[name], f"{second[name] - old:+z.4f}"] for name, old in first.items() if name in second]
    rows += [[*row, ""] for row in _format_costs(a, b)]
    terminal.table(["", f"A: {a['name']}", f"B: {b['name']}", "B - A"], rows)
    terminal.say(summary["verdict"])


def show_calibrate(terminal: Terminal, result: "Run", _: JsonObject) -> None:
    choices = result.metrics["thresholds"]
    rates = list(dict.fromkeys(name for choice in choices for name in choice["rates"]))
    columns = {"Label": "label", "Examples": "examples", "Chosen on": "basis", "Before": "before", "Threshold": "after"}
    rows = [[*map(each.get, columns.values()), *(each["rates"].get(name, "") for name in rates)] for each in choices]
    terminal.table([*columns, *rates], rows)
    terminal.say(f"Calibrated for {result.metrics['goal']}: {result.weights}")


def show_optimize(terminal: Terminal, result: "Run", _: JsonObject) -> None:
    if "before" in result.metrics:  # a plugin's own method reports no comparison
        sides = result.metrics["before"], result.metrics["after"]
        rows = [[name, *(side["metrics"][name] for side in sides)] for name in sides[0]["metrics"]]
        terminal.table(["On validation", "Before", result.metrics["precision"]], rows + _format_costs(*sides))
    terminal.say(f"Quantized {result.metrics['recipe']}: {result.weights}")


def show_benchmark(terminal: Terminal, figures: JsonObject, _: JsonObject) -> None:
    rows = {
        "Size (MB)": figures["size_bytes"] / 1e6,
        "Load time (s)": figures["load_seconds"],
        "Peak memory (MB)": figures["peak_memory_bytes"] / 1e6,
        "Median latency (ms)": figures["latency_ms"],
        "95th percentile (ms)": figures["latency_p95_ms"],
        "Images a second": figures["images_per_second"],
    }
    terminal.table(["Figure", f"On {figures['device']}"], [[name, f"{value:.1f}"] for name, value in rows.items()])


def show_runs(terminal: Terminal, found: list[JsonObject], given: JsonObject) -> None:
    from otx.commands.runs import explain_incomparable, list_differences

    if "compare" in given:
        rows = [[name, *map(_format_cell, values)] for name, values in list_differences(found).items()]
        terminal.table(["", *given["compare"]], rows)
        if text := explain_incomparable(found):
            terminal.say(text)
    elif not found:
        terminal.say("There are no such runs here.")
    else:
        header = ["Run", "Status", "Template", "Metric", "Validation", "Tags", "Notes", "Folder"]
        terminal.table(header, list(map(_format_run, found)))


def show_jobs(terminal: Terminal, found: list["JobRun"], given: JsonObject) -> None:
    if (action := given.get("action", "").casefold()) == "logs":
        return
    if not found:
        terminal.say("No job has been submitted from here. See --submit in `otx train --help`.")
        return
    rows = [
        [each.id, each.state, f"{each.backend} {each.handle}", each.attempt, ",".join(each.tags), each.output]
        for each in found
    ]
    terminal.table(["Recovery id", "State", "Job", "Attempt", "Tags", "Run"], rows)
    if action == "results":
        if scores := found[0].metrics.get("validation"):
            terminal.table(["Metric", "Validation"], list(scores.items()))
        for name, path in {"The model": found[0].weights, "The tests' report": found[0].junit}.items():
            if path and path.exists():
                terminal.say(f"{name} is {path}")


def _list_parameters(terminal: Terminal, command: str, arguments: dict[str, object]) -> None:
    """`params --help`: the parameters of the template that the command would use."""
    from otx.commands.parameters import list_offered

    template, parameters = list_offered(arguments, for_training=command in ("train", "build", "quickstart"))
    terminal.say(f"The parameters of {template.model_template_id}, with their present values:\n")
    for name, leaf in parameters.items():
        limits = f" One of: {', '.join(leaf.options)}." if leaf.options else ""
        if leaf.low is not None and leaf.high is not None:
            limits = f" From {leaf.low:g} to {leaf.high:g}."
        terminal.say(f"  --{name} {json.dumps(leaf.value, ensure_ascii=False)}")
        terminal.paragraph(leaf.description + limits, indent=8)


def _show_tuning(terminal: Terminal, result: "Run") -> None:
    from otx.experiments.tuning.cross_validation import tabulate_folds

    if search := result.metrics.get("hpo"):
        names, rows = list(dict.fromkeys(name for trial in search["trials"] for name in trial["params"])), []
        for trial in search["trials"]:
            score = "" if trial["score"] is None else trial["score"]
            rows.append(
                [trial["number"], trial["state"], score, *(str(trial["params"].get(name, "")) for name in names)]
            )
        terminal.table(["Trial", "State", "Score", *names], rows)
    if folds := result.metrics.get("cross_validation"):
        header, *rows = tabulate_folds(folds, most=4)
        terminal.table(header, rows)


def _show_training(terminal: Terminal, result: "Run") -> None:
    if scores := result.metrics["validation"]:
        others = result.metrics.get("other_validation", {})
        rows = [[name, value, *(own.get(name, "") for own in others.values())] for name, value in scores.items()]
        terminal.table(["Metric", "Validation", *others], rows)
    if old := result.metrics.get("old_classes"):
        terminal.table(["Old class", "Before", "After"], [[name, *both.values()] for name, both in old.items()])
    if (epoch := result.metrics["best_epoch"]) is None:
        terminal.say(f"The model is {result.weights}")
    elif epoch == 0:
        terminal.say(f"No epoch beat the starting model on validation, so that is kept as {result.weights}")
    else:
        terminal.say(f"The model of epoch {epoch} is {result.weights}")


def _format_template(template: JsonObject) -> list[str]:
    units = {"parameters": 1e6, "gflops": 1, "int8_size_bytes": 1e6}
    return [
        *(template[key] for key in _COLUMNS.values()),
        "yes" if template["default"] else "",
        "x".join(map(str, template["input_size"] or "-")),
        *("-" if template[key] is None else f"{template[key] / unit:.1f}" for key, unit in units.items()),
        template["extra"] or "",
        template["weights_licence"],
    ]


def _format_run(run: JsonObject) -> list[object]:
    metric = next(iter(run["validation"].items()), ("", ""))
    tags, notes = run["tags"], [f"{key}={value}" for key, value in run["notes"].items()]
    return [run["run_id"], run["status"], run["template"], *metric, ", ".join(tags), ", ".join(notes), run["folder"]]


def _format_costs(*models: JsonObject) -> list[list[str]]:
    sizes = (f"{model['size_bytes'] / 1e6:.1f}" for model in models)
    return [["Size (MB)", *sizes], ["Latency (ms)", *(f"{model['latency_ms']:.1f}" for model in models)]]


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "-" if value is None else value
