"""The run's stages on Ray Data: actors load, explain and save parcels of images, and the driver commits."""

import contextlib
import logging
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from saliency_cli import __version__
from saliency_cli.batch.cluster import worker
from saliency_cli.batch.cluster.pool import Node, Pool, plan_pool
from saliency_cli.batch.cluster.session import knock, session
from saliency_cli.batch.job import Recipe, Task
from saliency_cli.errors import SaliencyError, first_few, gist, import_extra
from saliency_cli.settings import Settings
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Record

if TYPE_CHECKING:
    from saliency_cli.models.load import LoadedModel

log = logging.getLogger(__name__)

_CHECK_SECONDS = 120


@dataclass(frozen=True)
class Cluster:
    pool: Pool
    folder: OutputFolder

    @property
    def devices(self) -> str:
        return str(self.pool)

    def process(
        self,
        tasks: Sequence[Task],
        recipe: Recipe,
        loaded: "LoadedModel",
        commit: Callable[[list[Record]], None],
        pulse: Callable[[int], None] | None = None,
    ) -> None:
        """As `pipeline.process`. Ray hands over each parcel's outcome once, however often it was tried."""
        settings = self.pool.settings_for_actor(recipe.settings, self.folder.root)
        warned: set[str] = set()
        for outcome in self._outcomes(tasks, replace(recipe, settings=settings), loaded):
            for warning in outcome.warnings:
                if warning not in warned:  # every actor finds the same things to say
                    warned.add(warning)
                    log.warning("%s", warning)
            if pulse:
                pulse(outcome.passes)
            for records in outcome.images:
                commit(records)
            if outcome.error:
                raise outcome.error

    def _outcomes(
        self, tasks: Sequence[Task], recipe: Recipe, loaded: "LoadedModel"
    ) -> Iterator[worker.Outcome]:
        import ray.data

        if not tasks:
            return
        size = self.pool.parcel_size(len(tasks), recipe.settings)
        parcels = [worker.pack(tasks[at : at + size]) for at in range(0, len(tasks), size)]
        model = ray.put(worker.pickle_model(loaded, ray.cloudpickle))
        import_paths = loaded.import_paths
        dataset = ray.data.from_items(parcels, override_num_blocks=len(parcels))
        dataset.context.enable_progress_bars = False
        dataset.context.execution_no_progress_timeout_s = -1  # one parcel of RISE on a CPU can take hours
        dataset = dataset.map_batches(
            worker.Worker,
            fn_constructor_args=(recipe, import_paths, lambda: ray.get(model)),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=min(self.pool.actors, len(parcels))),
            num_cpus=self.pool.cores,
            num_gpus=int(self.pool.on_gpus),
        )
        try:
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from map(pickle.loads, batch["outcome"].to_pylist())
        except ray.exceptions.RayError as error:
            raise SaliencyError(
                f"The Ray job failed ({gist(error)}). The same command resumes; add -v for Ray's log."
            ) from error


@contextlib.contextmanager
def connect(settings: Settings, folder: OutputFolder, sample_sources: Sequence[str]) -> Iterator[Cluster]:
    """Join or start the cluster, and check that its nodes see the folder and these inputs."""
    assert settings.ray
    knock(settings.ray)
    ray = import_extra("ray", "ray")
    import_extra("ray.data", "ray")
    with session(ray, settings.ray, settings.verbose):
        pool = plan_pool([_node(entry) for entry in ray.nodes() if entry["Alive"]], settings)
        _check_nodes(pool.nodes, folder, sample_sources)
        free = ray.available_resources()
        if free.get("CPU", 0) < pool.cores or free.get("GPU", 0) < pool.on_gpus:
            log.warning("The Ray cluster is busy. The run starts when there is room for an actor.")
        yield Cluster(pool, folder)


def _node(entry: dict[str, Any]) -> Node:
    cores, gpus = (int(entry["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
    return Node(entry["NodeID"], f"{entry['NodeManagerHostname']} ({entry['NodeName']})", cores, gpus)


def _check_nodes(nodes: Sequence[Node], folder: OutputFolder, sources: Sequence[str]) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # A folder of the same name on a node's own disk must not pass, so look for a file made just now.
    token = f"{paths.SCRATCH}/{uuid.uuid4().hex}"
    folder.write(token, b"shared")
    readable = [os.path.abspath(source) for source in sources if os.access(source, os.R_OK)]
    check = ray.remote(num_cpus=0)(worker.node_check(folder.root, token, readable, __version__))
    asked: dict[Any, Node] = {
        check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(): node
        for node in nodes
    }
    ray.wait(list(asked), num_returns=len(asked), timeout=_CHECK_SECONDS)
    faults: dict[str, list[str]] = {}
    for answer, node in asked.items():
        try:
            fault = ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            fault = f"does not answer ({gist(error)}). Check it with `ray status`."
        if fault:
            faults.setdefault(fault, []).append(node.name)
    if faults:
        raise SaliencyError(" ".join(f"Node {first_few(names)} {fault}" for fault, names in faults.items()))
