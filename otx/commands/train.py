"""`otx train`: from options and data to a run's folder."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from otx.algorithms.task_adapter import create_base_task
from otx.api.entities.model import ModelEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.parameters import hyper_parameters
from otx.cluster.cluster import Cluster
from otx.cluster.fan_out import choose_executor
from otx.commands.parameters import check_settings
from otx.experiments.outputs import PathLike, Paths, Run
from otx.experiments.run import inputs
from otx.experiments.run.config import TrainConfig, encode_config
from otx.experiments.run.data import check_splits, get_dataset_adapter
from otx.experiments.run.directory import RunDirectory
from otx.experiments.run.results import write_results
from otx.experiments.run.resume import EarlierRun
from otx.experiments.run.tuning import tune
from otx.experiments.workspace import Workspace
from otx.training.devices import Devices
from otx.training.events import Listener, ignore

logger = logging.getLogger(__name__)


def train(
    template: PathLike | None = None,
    *,
    config: Paths = (),
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
    job_output: Callable[[str], None] = logger.info,
    started: float | None = None,
    command: Sequence[str] = (),
    **options: object,
) -> Run:
    """Train a model.

    Args:
        template: A template's id, name or path. Default: chosen from the data and the device.
        config: Settings files; later ones win.
        params: The template's parameters, by dotted name.
        job_output: Gets the lines of a submitted job's log, or of a dry run.
        started: The `time.time()` from which the time budget counts. Default: now.
        command: What the run's record gives as its origin.
        **options: The flags of `otx train --help` with underscores, such as `train_data_roots`, `output` and `epochs`.
            `otx.experiments.run.config.TrainConfig` declares them.
    """
    started = started or time.time()
    given = inputs.read_arguments(options | {"template": template}, params, config)
    with Cluster(given, job_output) as cluster:  # around all of it, so that other nodes learn of any error
        if cluster.follows:
            return cluster.follow()
        return _train(inputs.add_files(cluster.with_run_to_resume(given)), cluster, progress, started, command)


def format_config(config: Paths = (), params: Mapping[str, object] | None = None, **options: object) -> str:
    """The config.yaml that `train` would write for these arguments, before it derives values from the data."""
    given = inputs.add_files(inputs.read_arguments(options, params, config))
    workspace = Workspace.for_training(given.workspace)
    given, earlier = EarlierRun.find(given, workspace)
    given = inputs.add_stored(given, earlier, workspace)
    devices = Devices.chosen(given.gpus, given.processes)
    resolved, given = inputs.resolve_template(given, inputs.read_starting_model(given, earlier, devices), devices)
    return encode_config(given.entries(resolved))["config.yaml"].decode()


def _train(config: TrainConfig, cluster: Cluster, progress: Listener, started: float, command: Sequence[str]) -> Run:
    workspace = Workspace.for_training(config.workspace)
    given, earlier = EarlierRun.find(config, workspace)
    config = inputs.add_stored(given, earlier, workspace)
    inputs.check_has_data(config)
    devices = cluster.devices(config)
    start = inputs.read_starting_model(config, earlier, devices)
    template, config = inputs.resolve_template(config, start, devices)
    if earlier is None:
        check_settings(template, config.settings(template))
    config = inputs.check_options_apply(config, given, earlier, template)

    with RunDirectory(config, template, workspace, earlier, devices, progress, started, command) as run:
        adapter = get_dataset_adapter(config, template, start, earlier)
        if earlier is None:
            check_splits(config, adapter.data)
            run.template, run.config = template, config = inputs.choose_model(config, template, adapter.data)
        dataset = adapter.get_otx_dataset()
        layout = template.hyper_parameters.data
        parameters = hyper_parameters(layout, config.settings(template), config.stated(template))
        environment = TaskEnvironment(template, start, parameters, adapter.data.schema)
        run.take_inputs(adapter, environment)
        if cluster.submits:
            return cluster.submit(run, environment, dataset)
        if config.enable_hpo or config.cross_validation:
            environment = tune(run, environment, dataset, choose_executor(devices))

        task = create_base_task(environment, run.path)
        inputs.check_task_applies(task, config, given)
        model = ModelEntity(dataset, environment.get_model_configuration())
        task.train(dataset, model, run.train_options(task))
        return run.finish(write_results(run, task, model))
