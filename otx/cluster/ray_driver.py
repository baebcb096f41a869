"""The program of a Ray job. It places the job's nodes, or only looks at what the cluster's nodes have and see."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from otx.cluster import node
from otx.cluster.jobs import Logs
from otx.cluster.ray_jobs import PLACED, REPORT, RayJobs
from otx.experiments.run.submission import Submission

_STRAGGLER_SECONDS = 30


class Host:
    """An actor that holds one node's share of the cluster, and runs the node's program there."""

    def endpoint(self) -> tuple[str, int]:
        with socket.create_server(("", 0)) as probe:
            return ray.util.get_node_ip_address(), probe.getsockname()[1]

    def start(self, record: str, log: str, settings: dict[str, str]) -> None:
        with Path(log).open("ab") as output:
            command = [sys.executable, "-P", "-m", node.__name__, record]
            self.child = subprocess.Popen(command, env=os.environ | settings, stdout=output, stderr=output)

    def status(self, stop: bool) -> int | None:
        if stop:
            self.child.terminate()
        return self.child.poll()


def run(record: str) -> int:
    job, stop = Submission.read(Path(record)), threading.Event()
    backend = RayJobs(job)
    bundle = backend.bundle
    group = ray.util.placement_group([bundle] * job.nodes, strategy="STRICT_SPREAD")
    ray.get(group.ready())
    (job.folder / PLACED).touch()
    needs = {"num_cpus": bundle["CPU"], "num_gpus": job.gpus, "resources": backend.settings.resources}
    hosts = [
        ray.remote(Host).options(**needs, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
        for index in range(job.nodes)
    ]
    address, port = ray.get(hosts[0].endpoint.remote())
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    shared = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(job.nodes)}
    if not job.gpus:  # Ray shows all of a node's GPUs to an actor that has reserved none
        shared["CUDA_VISIBLE_DEVICES"] = ""
    shared |= {"OMP_NUM_THREADS": str(job.cpus_per_rank)} | job.settings.env
    logs = [str(job.folder / f"node-{index}.log") for index in range(job.nodes)]
    ray.get([host.start.remote(record, logs[i], shared | {"RANK": str(i)}) for i, host in enumerate(hosts)])
    log, deadline = Logs(job.folder), None
    while True:
        statuses = [_poll(host, stop.is_set()) for host in hosts]
        for line in log.poll():
            print(line)  # noqa: T201 - for `ray job logs` and the dashboard
        if statuses[0] is not None:
            deadline = deadline or time.monotonic() + _STRAGGLER_SECONDS
            if None not in statuses or time.monotonic() > deadline:
                return statuses[0]
        time.sleep(0.5)


def _poll(host: "ray.actor.ActorHandle", stop: bool) -> int | None:
    try:
        return ray.get(host.status.remote(stop))
    except ray.exceptions.RayActorError:  # its node is gone, which the first node reports
        return 1


def look(*paths: str) -> int:
    unseen = ray.remote(lambda: [path for path in paths if not Path(path).exists()])
    nodes, head = [each for each in ray.nodes() if each["Alive"]], ray.get_runtime_context().get_node_id()
    answers = [
        unseen.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(each["NodeID"], False)).remote()
        for each in nodes
    ]
    report = [
        {"address": each["NodeManagerAddress"], "resources": each["Resources"], "is_head": each["NodeID"] == head}
        | {"unseen": answer}
        for each, answer in zip(nodes, ray.get(answers), strict=True)
    ]
    print(REPORT + json.dumps(report))  # noqa: T201
    return 0


if __name__ == "__main__":
    ray.init(logging_level="ERROR")
    raise SystemExit((run if sys.argv[1] == "run" else look)(*sys.argv[2:]))
