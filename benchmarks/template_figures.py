"""Measures what `otx find` shows of each template, and stores it. Run it again when a network changes.

    python -m benchmarks.template_figures [TEMPLATE_ID ...] [--no-int8]

Each network is built for a drawn dataset of two or three labels, with random weights and a square input of the
template's `input_scale`. A multiply-add counts as two operations. The size is that of the files which the first INT8
recipe gives. A template that cannot be built here is left without figures.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import otx
from otx.algorithms.task_adapter import (
    create_base_task,
)
from otx.algorithms.torch_model import TorchModel
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import OTXError
from otx.api.parameters import declared
from otx.api.templates import installed_templates
from otx.commands.find import FIGURES_FILE
from otx.exporting.formats import open_files
from otx.exporting.options import ExportOptions
from otx.exporting.quantize import quantize
from otx.runtime.files import write_bytes
from otx.testing.bench import Bench
from otx.training.job import TrainOptions

# A memory bank grows with the training set, and a self-supervised backbone is that of another template.
WITHOUT_FIGURES = ("patchcore", "zero-shot", "self-supervised")


def measure(template: ModelTemplate, folder: Path, with_int8: bool) -> dict[str, Any]:
    settings = template.default_settings()
    params = {"model.pretrained": False, "learning_parameters.input_size": str(settings.model.input_scale)}
    params["nncf_optimization.maximal_accuracy_degradation"] = 100
    bench = Bench(template.model_template_id, {}, folder)
    bench.params = {name: value for name, value in params.items() if name in declared(settings)}
    environment, dataset = bench.environment()
    job = create_base_task(environment, Path(folder)).prepare_job(dataset, TrainOptions())
    learner = job.build()
    if any(weight.requires_grad for weight in learner.parameters()):
        model = TorchModel(job.metadata.open("The model", template), learner, torch.device("cpu"))
    else:  # its layers exist only after the pass over the data
        model = otx.load(bench.run, device="cpu")
    weights = {weight for graph in model.learner.graphs(False).values() for weight in graph.parameters()}
    with torch.no_grad():
        for weight in weights:  # a file holds equal tensors once, and new networks have many of zeros
            weight.add_(torch.randn_like(weight), alpha=1e-3).requires_grad_(False)

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.pipeline.predict(model.pipeline.export_spec().example_inputs()[:1], model.graphs())
    figures = {
        "input_size": list(model.pipeline.input_size),
        "parameters": sum(weight.numel() for weight in weights),
        "gflops": round(counter.get_total_flops() / 1e9, 2),
    }
    if with_int8:
        exported = open_files(model.export(ExportOptions()), "The export", template)
        int8 = quantize(exported, job.train[:1], job.val[:2], lambda *_: None)
        figures["int8_size_bytes"] = int8.model.size_bytes
    return figures


def main(wanted: list[str], with_int8: bool) -> None:
    templates = {template.model_template_id: template for template in installed_templates()}
    by_network: dict[str, dict[str, Any]] = {}
    for name in wanted or templates:
        if any(part in name for part in WITHOUT_FIGURES):
            continue
        network = f"{templates[name].entrypoints.base} {templates[name].hyper_parameters.values}"
        try:
            with tempfile.TemporaryDirectory() as folder:
                by_network[network] = by_network.get(network) or measure(templates[name], Path(folder), with_int8)
        except (OTXError, ImportError) as error:
            print(f"{name} is not measured: {error}", flush=True)
            continue
        print(name, by_network[network], flush=True)
        figures = json.loads(FIGURES_FILE.read_bytes())["templates"] | {name: by_network[network]}
        rows = ",\n".join(f'"{key}": {json.dumps(figures[key])}' for key in sorted(figures) if key in templates)
        write_bytes(FIGURES_FILE, f'{{"format_version": 1, "templates": {{\n{rows}\n}}}}\n'.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", help="Their ids. Default: all.")
    parser.add_argument("--no-int8", action="store_true", help="Leave out the size, which takes most of the time.")
    arguments = parser.parse_args()
    main(arguments.templates, not arguments.no_int8)
