"""`otx train`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal
from otx.runtime.machine import keep_freed_memory


def add_arguments(parser: Parser) -> None:
    parser.add(*flags.MODEL, *flags.TRAINING_DATA, *flags.UNLABELED_DATA, "--data", "--task", "--train-type")
    parser.add_argument("--resume-from", metavar="RUN", help="A run's folder or checkpoint. It needs no other flag.")
    parser.add_argument("--config", action="extend", nargs="+", metavar="FILE", help="Settings files; later ones win.")
    parser.add_argument("--check-labels", action="store_true", help="List the labels that are most likely wrong.")
    parser.add("--gpus", "--processes")
    parser.add_argument("--mem-cache-size", metavar="SIZE", help="Memory for caches, such as 500MB or 2G.")
    parser.add("--time-budget", "--seed", "--deterministic", *flags.RESULTS)


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    keep_freed_memory()
    result = otx.train(**arguments, progress=terminal.progress, started=terminal.started)
    if scores := result.metrics["validation"]:
        terminal.table(["Metric", "Validation"], list(scores.items()))
    if old := result.metrics.get("old_classes"):
        terminal.table(["Old class", "Before", "After"], [[name, *both.values()] for name, both in old.items()])
    terminal.say(f"The model of epoch {result.metrics['best_epoch']} is {result.weights}")
