"""The run's stages on Ray Data: actors load, explain and save parcels of images, and the driver commits."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from unittest import mock
from urllib.parse import urlsplit

from saliency_cli import __version__
from saliency_cli.batch import cluster_worker
from saliency_cli.batch.cluster_pool import Node, Pool, plan_pool
from saliency_cli.batch.job import Recipe, Task
from saliency_cli.errors import SaliencyError, UsageError, first_few, gist, import_extra
from saliency_cli.host import usable_cores
from saliency_cli.settings import Settings
from saliency_cli.store import paths
from saliency_cli.store.folder import OutputFolder
from saliency_cli.store.manifest import Record

if TYPE_CHECKING:
    from saliency_cli.models.load import LoadedModel

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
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
    ) -> Iterator[cluster_worker.Outcome]:
        import ray.data

        if not tasks:
            return
        size = self.pool.parcel_size(len(tasks), recipe.settings)
        parcels = [cluster_worker.pack(tasks[at : at + size]) for at in range(0, len(tasks), size)]
        model = ray.put(cluster_worker.pickle_model(loaded, ray.cloudpickle))
        import_paths = loaded.import_paths
        dataset = ray.data.from_items(parcels, override_num_blocks=len(parcels))
        dataset.context.enable_progress_bars = False
        dataset.context.execution_no_progress_timeout_s = -1  # one parcel of RISE on a CPU can take hours
        dataset = dataset.map_batches(
            cluster_worker.Worker,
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
    with _session(settings.ray, settings.verbose):
        import ray

        pool = plan_pool([_node(entry) for entry in ray.nodes() if entry["Alive"]], settings)
        _check_nodes(pool.nodes, folder, sample_sources)
        yield Cluster(pool, folder)


def _node(entry: dict[str, Any]) -> Node:
    cores, gpus = (int(entry["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
    return Node(entry["NodeID"], f"{entry['NodeManagerHostname']} ({entry['NodeName']})", cores, gpus)


@contextlib.contextmanager
def _session(address: str, verbose: bool) -> Iterator[None]:
    if address not in ("local", "auto"):
        _knock(address)
    ray = import_extra("ray", "ray")
    import_extra("ray.data", "ray")
    if ray.is_initialized():  # by a Python caller, who keeps it
        if address != "auto":
            raise UsageError("This process is already connected to Ray. Give ray='auto' to use that cluster.")
        yield
        return
    try:
        _init(address, verbose)
        yield
    finally:
        ray.shutdown()


def _init(address: str, verbose: bool) -> None:
    import ray

    options: dict[str, Any] = {}
    try:
        with contextlib.ExitStack() as stack:
            handler = signal.getsignal(signal.SIGTERM)
            if handler is not None and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGTERM, handler)  # Ray's would change our exit code
            # A port that is open but not Ray's would be tried twenty times.
            stack.enter_context(mock.patch("ray._private.ray_constants.NUM_REDIS_GET_RETRIES", 2))
            if not verbose:
                options |= {"logging_level": logging.CRITICAL, "log_to_driver": False}
                stack.enter_context(mock.patch.dict(os.environ, RAY_BACKEND_LOG_LEVEL="fatal"))
                logging.getLogger("ray.data").setLevel(logging.CRITICAL)
            if address == "local":
                options |= {"num_cpus": usable_cores(), "include_dashboard": False}
                stack.enter_context(loopback_only())
            ray.init(address, **options)
    except Exception as error:
        raise SaliencyError(
            f"Cannot use Ray at {address!r} ({gist(error)}). Add -v for Ray's log."
        ) from error


def _knock(address: str) -> None:
    """Ray itself goes on trying a dead address for minutes."""
    try:
        where = urlsplit(f"//{address}")
        if where.path or not where.hostname or not where.port:
            raise ValueError(address)
    except ValueError:
        raise UsageError(
            f"--ray takes local, auto or the head node's HOST:PORT (often port 6379), not {address!r}."
        ) from None
    try:
        socket.create_connection((where.hostname, where.port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SaliencyError(
            f"No Ray cluster answers at {address} ({error.strerror or error}). "
            "Start one with `ray start --head`, or give --ray local."
        ) from error


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes started inside this block listen on loopback and contact nothing outside."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, environment),
        # The same switch, which this process has read already. On, Ray seeks its address by way of 8.8.8.8.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports off, this process would still start, only to ask the clouds'
        # metadata services where it is. Ray has no setting against that.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _check_nodes(nodes: Sequence[Node], folder: OutputFolder, sources: Sequence[str]) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # A folder of the same name on a node's own disk must not pass, so look for a file made just now.
    token = f"{paths.SCRATCH}/{uuid.uuid4().hex}"
    folder.write(token, b"shared")
    readable = [os.path.abspath(source) for source in sources if os.access(source, os.R_OK)]
    check = ray.remote(num_cpus=0)(cluster_worker.node_check(folder.root, token, readable, __version__))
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
