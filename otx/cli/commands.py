"""Each command calls its library function, and prints the result."""

import json
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import otx
from otx.api.errors import InputError
from otx.api.utils.values import JsonObject
from otx.cli.terminal import Terminal, reconfigure_stdout
from otx.exporting.deployment.licences import notes_on
from otx.runtime.machine import tune_process

if TYPE_CHECKING:
    from otx.experiments.outputs import Run

_PROBLEMS_SHOWN = 5  # of each kind
_COLUMNS = {"Task": "task_type", "Id": "id", "Name": "name", "Category": "category"}


def quickstart(terminal: Terminal, **arguments: Any) -> None:
    tune_process()
    result = otx.quickstart(**arguments, progress=terminal.progress)
    rows = [[name, value, result["int8"][name]] for name, value in result["torch"].items()]
    terminal.table([f"On {result['subset']}", "torch", result["precision"]], rows)
    answers = f", and its answers are in {result['predictions']}" if result["predictions"] else ""
    terminal.say(f"The {result['precision']} model is {result['weights']}{answers}")


def find(terminal: Terminal, template: bool = False, as_json: bool = False, **arguments: Any) -> None:
    if template and "backbone" in arguments:
        raise InputError("--template is not allowed with --backbone. Leave out one of them.")
    found = otx.find(**arguments)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    if "backbone" in arguments:
        terminal.table(["Backbone", "Weights"], [list(row.values()) for row in found])
    else:
        header = [*_COLUMNS, "Default", "Input", "Params (M)", "GFLOPs", "INT8 (MB)", "Extra", "Weights"]
        terminal.table(header, list(map(_format_template, found)))
    for note in notes_on(" ".join(row["weights_licence"] for row in found)):
        terminal.say("")
        terminal.paragraph(note, indent=0)


def check(terminal: Terminal, **arguments: Any) -> None:
    report = otx.check(**arguments)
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


def select(terminal: Terminal, **arguments: Any) -> None:
    terminal.say(str(otx.select(**arguments, progress=terminal.progress)))


def convert(terminal: Terminal, **arguments: Any) -> None:
    result = otx.convert(**arguments)
    images = ", ".join(f"{subset['images']} {name}" for name, subset in result["subsets"].items())
    terminal.say(f"The dataset is {result['output']}, with {images} images.")


def build(terminal: Terminal, **arguments: Any) -> None:
    terminal.say(f"The workspace is {otx.build(**arguments)}. Run `otx train` in it.")


def train(terminal: Terminal, print_config: bool = False, **arguments: Any) -> None:
    from otx.cluster.cluster import LentRanks
    from otx.cluster.managing import JobRun
    from otx.commands.train import format_config
    from otx.experiments.run.submission import ACTIVE

    if print_config:
        reconfigure_stdout(encoding="utf-8")  # as settings files are read
        print(format_config(**arguments), end="")
        return
    tune_process()
    result = otx.train(
        **arguments,
        progress=terminal.progress,
        job_output=terminal.say,
        started=terminal.started,
        command=terminal.words,
    )
    if isinstance(result, JobRun):
        if result.state in ACTIVE:
            terminal.say(f"To follow it: otx jobs logs {result.id} --wait")
        elif result.junit and result.exit_status == 0:
            terminal.say(f"The tests' report is {result.junit}")
    elif not isinstance(result, LentRanks):
        _show_tuning(terminal, result)
        _show_training(terminal, result)


def eval(terminal: Terminal, **arguments: Any) -> None:
    terminal.table(["Metric", "Value"], list(otx.evaluate(**arguments, progress=terminal.progress).items()))


def compare(terminal: Terminal, **arguments: Any) -> None:
    summary = otx.compare(**arguments, progress=terminal.progress)
    a, b = summary["models"].values()
    first, second = (side["metrics"] | side["by_label"] for side in (a, b))
    rows = [
        [name, value, second[name], f"{second[name] - value:+z.4f}"] for name, value in first.items() if name in second
    ]
    rows.append(["Size (MB)", *(f"{side['size_bytes'] / 1e6:.1f}" for side in (a, b)), ""])
    rows.append(["Latency (ms)", *(f"{side['latency_ms']:.1f}" for side in (a, b)), ""])
    terminal.table(["", f"A: {a['name']}", f"B: {b['name']}", "B - A"], rows)
    terminal.say(summary["verdict"])


def calibrate(terminal: Terminal, **arguments: Any) -> None:
    result = otx.calibrate(**arguments, progress=terminal.progress)
    choices = result.metrics["thresholds"]
    rates = list(dict.fromkeys(name for choice in choices for name in choice["rates"]))
    columns = {"Label": "label", "Examples": "examples", "Chosen on": "basis", "Before": "before", "Threshold": "after"}
    rows = [
        [*(each[key] for key in columns.values()), *(each["rates"].get(name, "") for name in rates)] for each in choices
    ]
    terminal.table([*columns, *rates], rows)
    terminal.say(f"Calibrated for {result.metrics['goal']}: {result.weights}")


def predict(terminal: Terminal, **arguments: Any) -> None:
    terminal.say(str(otx.predict(**arguments, progress=terminal.progress)))


def export(terminal: Terminal, **arguments: Any) -> None:
    terminal.say(str(otx.export(**arguments).weights))


def optimize(terminal: Terminal, **arguments: Any) -> None:
    result = otx.optimize(**arguments, progress=terminal.progress)
    if "before" in result.metrics:  # a plugin's own method reports no comparison
        sides = result.metrics["before"], result.metrics["after"]
        rows = [[name, *(side["metrics"][name] for side in sides)] for name in sides[0]["metrics"]]
        rows.append(["Size (MB)", *(f"{side['size_bytes'] / 1e6:.1f}" for side in sides)])
        rows.append(["Latency (ms)", *(f"{side['latency_ms']:.1f}" for side in sides)])
        terminal.table(["On validation", "Before", result.metrics["precision"]], rows)
    terminal.say(f"Quantized {result.metrics['recipe']}: {result.weights}")


def drift(terminal: Terminal, **arguments: Any) -> None:
    terminal.say(otx.drift(**arguments, progress=terminal.progress)["verdict"])


def explain(terminal: Terminal, **arguments: Any) -> None:
    otx.explain(**arguments, progress=terminal.progress)


def demo(terminal: Terminal, **arguments: Any) -> None:
    terminal.say(f"{otx.demo(**arguments, progress=terminal.progress).frames_per_second:.1f} FPS")


def deploy(terminal: Terminal, **arguments: Any) -> None:
    terminal.say(str(otx.deploy(**arguments).weights))


def serve(terminal: Terminal, **arguments: Any) -> None:
    tune_process()
    otx.serve(**arguments)


def benchmark(terminal: Terminal, **arguments: Any) -> None:
    figures = otx.benchmark(**arguments)
    rows = {
        "Size (MB)": figures["size_bytes"] / 1e6,
        "Load time (s)": figures["load_seconds"],
        "Peak memory (MB)": figures["peak_memory_bytes"] / 1e6,
        "Median latency (ms)": figures["latency_ms"],
        "95th percentile (ms)": figures["latency_p95_ms"],
        "Images a second": figures["images_per_second"],
    }
    terminal.table(["Figure", f"On {figures['device']}"], [[name, f"{value:.1f}"] for name, value in rows.items()])


def runs(terminal: Terminal, as_json: bool = False, **arguments: Any) -> None:
    from otx.commands.runs import explain_incomparable, list_differences

    found = otx.runs(**arguments)
    if as_json:
        print(json.dumps(found, indent=2))
    elif "compare" in arguments:
        rows = [[name, *map(_format_cell, values)] for name, values in list_differences(found).items()]
        terminal.table(["", *arguments["compare"]], rows)
        if text := explain_incomparable(found):
            terminal.say(text)
    elif not found:
        terminal.say("There are no such runs here.")
    else:
        header = ["Run", "Status", "Template", "Metric", "Validation", "Tags", "Notes", "Folder"]
        terminal.table(header, list(map(_format_run, found)))


def jobs(terminal: Terminal, as_json: bool = False, **arguments: Any) -> None:
    if (action := arguments.get("action", "").casefold()) == "logs" and as_json:
        raise InputError("A job's log is text. Leave out --json.")
    found = otx.jobs(**arguments, job_output=terminal.say)
    if action == "logs":
        return
    if as_json:
        print(json.dumps([asdict(each) for each in found], indent=2, default=str))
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


def list_parameters(terminal: Terminal, command: str, arguments: dict[str, object]) -> None:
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
        names, rows = list(search["trials"][0]["params"]), []
        for trial in search["trials"]:
            score = "" if trial["score"] is None else trial["score"]
            rows.append([trial["number"], trial["state"], score, *(str(trial["params"][name]) for name in names)])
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
    notes = [f"{key}={value}" for key, value in run["notes"].items()]
    return [
        run["run_id"],
        run["status"],
        run["template"],
        *metric,
        _format_cell(run["tags"]),
        _format_cell(notes),
        run["folder"],
    ]


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "-" if value is None else value
