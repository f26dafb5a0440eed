"""`handrail batch --ray`. Only the machine that runs the command opens the input and the output.

Ray is imported inside functions, because it reads the variables that `staying_local` sets when it is imported.
"""

import logging
import os
import pickle
import site
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from handrail.batch.job import Runs
from handrail.batch.model import JobModel
from handrail.batch.spec import JobSpec
from handrail.core.errors import BatchError, HandrailError
from handrail.core.resources import available_cores
from handrail.core.settings import ServerSettings
from handrail.core.settings_sources import SettingsSources, resolve_settings

RayBatch = Mapping[str, Sequence[bytes]]

# Each worker runs this many chunks of one batch at once, so that its engine stays full while one chunk finishes.
_OVERLAP = 3
_READ_AHEAD = 32_000_000  # bytes for each worker. Ray's own limit is half of the cluster's object store.

logger = logging.getLogger(__name__)


def on_ray(job_spec: JobSpec, skip: int, workers: int | None = None) -> Runs:
    # Resolve paths and settings here: workers have another working directory, and on a cluster other variables.
    settings = resolve_settings(job_spec.settings)
    given = settings.model_dump(include=settings.model_fields_set - ServerSettings.model_fields.keys())
    folder = Path(job_spec.model).expanduser()
    model = str(folder.resolve()) if folder.is_dir() else job_spec.model
    for name, path in given.get("adapters", {}).items():
        if Path(path).is_dir() and not Path(model, path).is_dir():
            given["adapters"][name] = str(Path(path).resolve())
    job_spec = replace(job_spec, model=model, settings=given)
    with _connected() as alone:
        import ray.data

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, share = plan_workers(nodes, workers, settings.device != "cpu")
        left = job_spec.source.count - skip
        size = max(1, min(settings.max_batch_size, -(-left // count)))
        count = max(1, min(count, -(-left // size)))
        if alone and count > nodes[0]["GPU" if "num_gpus" in share else "CPU"]:
            raise BatchError(f"This machine has too few CPUs or GPUs for {count} workers. Lower --workers.")
        logger.info("Running on Ray. Copies of the model: %d.", count)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=_READ_AHEAD * count
        )
        context.target_max_block_size = 1  # each chunk is a block, and so a unit of scheduling, by itself
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        # The reader asks for no CPU, as the workers may hold them all.
        chunks = ray.data.from_items([0]).map_batches(
            _chunks,
            fn_args=(job_spec, skip, size),
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        pool = ray.data.ActorPoolStrategy(
            size=count, max_concurrent_calls_per_actor=_OVERLAP, enable_true_multi_threading=True
        )
        runs = chunks.map_batches(_BatchActor, fn_constructor_args=(job_spec,), compute=pool, **share)
        for block in runs.iter_batches(batch_size=None):
            for run in map(pickle.loads, block["chunk"]):
                if isinstance(run, HandrailError):
                    raise run
                yield run


def plan_workers(nodes: Sequence[Mapping[str, float]], workers: int | None, gpu: bool) -> tuple[int, dict[str, float]]:
    """Return how many copies of the model to run, and the resources that each asks Ray for.

    The count may exceed what the cluster has now, which makes an autoscaling cluster grow.
    """
    if gpu and (gpus := int(sum(node.get("GPU", 0) for node in nodes))):
        return workers or gpus, {"num_gpus": 1, "num_cpus": 1}
    if not (cpus := [node["CPU"] for node in nodes if node.get("CPU")]):
        raise BatchError("The Ray cluster has no node with a CPU to give. Start a worker node.")
    count = workers or len(cpus)
    return count, {"num_cpus": max(1, min(cpus) // -(-count // len(cpus)))}


@contextmanager
def _connected() -> Iterator[bool]:
    """Connect to the cluster at RAY_ADDRESS, or else start a local Ray for this job. Yield whether it is local."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if address == "local":
            logger.info("RAY_ADDRESS is not set, so Ray starts on this machine alone. `auto` joins a running cluster.")
            stack.enter_context(staying_local())
        import ray

        stack.callback(ray.shutdown)
        try:
            options = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, logging_level=logging.ERROR, **options)
        except ConnectionError as error:
            raise BatchError(f"No Ray cluster answers at RAY_ADDRESS={address}: {error}") from None
        yield address == "local"


@contextmanager
def staying_local() -> Iterator[None]:
    """Set environment variables so that Ray, if imported and started inside the block, contacts no other host.

    By default it finds its address by a route to 8.8.8.8 and listens there. Even with the dashboard and usage
    statistics off, it asks the clouds' metadata services where it runs, unless HOME holds a cluster launcher's file.
    """
    with tempfile.TemporaryDirectory(prefix="handrail-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "HOME": home,
            # Models, the Hub token and packages stay where the real home has them.
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        before = {name: os.environ.get(name) for name in variables}
        _set(variables)
        try:
            yield
        finally:
            _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def with_threads(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with `threads` set to the CPUs that Ray gave this actor, unless it is set already.

    Ray does not enforce its CPU counts, so each copy of the model would otherwise start a thread for every core.
    """
    import ray

    cpus = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
    threads = SettingsSources(settings, warn=False).resolve().threads or max(1, min(cpus, available_cores()))
    return {**settings, "threads": threads}


def _chunks(_: object, job_spec: JobSpec, skip: int, size: int) -> Iterator[RayBatch]:
    """Yield the input's rows in pickled chunks of `size`, followed by any HandrailError that reading raised.

    Rows are pickled because Arrow would force one type on each field, and errors so that they arrive unchanged.
    """
    rows = job_spec.source.rows(skip)
    try:
        # Sent even if empty, so that the model is still compared with the one that began the output.
        yield _packed(list(islice(rows, size)))
        while chunk := list(islice(rows, size)):
            yield _packed(chunk)
    except HandrailError as error:
        yield _packed(error)


class _BatchActor:
    def __init__(self, job_spec: JobSpec) -> None:
        self._worker: JobModel | HandrailError
        try:
            self._worker = JobModel(replace(job_spec, settings=with_threads(job_spec.settings)))
        except HandrailError as error:
            self._worker = error

    def __call__(self, block: RayBatch) -> Iterator[RayBatch]:
        for rows in map(pickle.loads, block["chunk"]):
            try:
                yield _packed(self._run(rows))
            except HandrailError as error:
                yield _packed(error)

    def _run(self, rows: Any) -> object:
        if isinstance(self._worker, HandrailError):
            return self._worker
        return rows if isinstance(rows, HandrailError) else (self._worker.provenance, list(self._worker.answer(rows)))


def _packed(value: object) -> RayBatch:
    return {"chunk": [pickle.dumps(value)]}
