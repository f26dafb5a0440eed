import importlib.util
import json
import os
from contextlib import closing
from pathlib import Path

import pytest

from handrail.batch.model import JobModel
from handrail.batch.spec import JobSpec
from handrail.core.errors import BatchError
from handrail.deploy.ray_data import plan_workers, staying_local
from tests.support.batch import mixed_rows, run_on, write_jsonl
from tests.support.ray_cluster import CALLERS, namespace, run_apart
from tests.support.uploads import small, upload

pytestmark = pytest.mark.once
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs handrail[ray]")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    upload(small(), folder := tmp_path_factory.mktemp("model"))
    return folder


@needs_ray
def test_ray_resumes_a_local_job_to_the_same_bytes(model, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", mixed_rows(300)), tmp_path / "out.csv"
    with closing(JobModel(JobSpec(str(model), {"top_k": 50, "threads": 1}, None))) as worker:
        run_on(worker, source, out)
    local = out.read_bytes()
    out.write_bytes(local[:1000])
    flags = ["--top-k", 50, "--max-batch-size", 16, "--ray", "--workers", min(2, len(os.sched_getaffinity(0)))]
    said = run_apart("-m", "handrail", "batch", model, source, out, *flags)
    assert "Running on Ray" in said and "Resumed after row" in said
    assert out.read_bytes() == local


@needs_ray
def test_killing_one_of_two_replicas_fails_only_its_requests_and_it_comes_back(model, tmp_path):
    if not namespace():
        pytest.skip("Ray Serve's replicas listen on every interface, so they run only in a network namespace")
    run_apart("-m", "tests.support.ray_cluster", model, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert {"/generate_stream", "/v1/chat/completions", "/metrics"} <= set(report["paths"])
    assert report["chat"].endswith("data: [DONE]\n\n") and report["refusal"] == 422
    assert report["config"]["max_ongoing_requests"] == 64
    assert report["config"]["autoscaling_config"]["max_replicas"] == 8
    assert set(report["listening"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    failed = [call for call in report["calls"] if call["text"] is None]
    assert 0 < len(failed) < CALLERS and all(call["began"] < 0 for call in failed), failed
    assert {call["text"] for call in report["calls"]} == {None, report["text"]}
    assert report["afterwards"] == [report["text"]] * 4


@pytest.mark.parametrize(
    ("nodes", "workers", "gpu", "plan"),
    [
        ([{}, {"CPU": 8}, {"CPU": 4}], None, True, (2, {"num_cpus": 4})),
        ([{"CPU": 8}, {"CPU": 8}], 5, True, (5, {"num_cpus": 2})),
        ([{"CPU": 8, "GPU": 2}] * 2, None, True, (4, {"num_gpus": 1, "num_cpus": 1})),
        ([{"CPU": 8, "GPU": 2}], None, False, (1, {"num_cpus": 8})),
    ],
)
def test_workers_share_out_the_cluster(nodes, workers, gpu, plan):
    assert plan_workers(nodes, workers, gpu) == plan


def test_a_cluster_with_nothing_to_give_is_refused():
    with pytest.raises(BatchError, match="no node with a CPU"):
        plan_workers([{"memory": 1}], None, True)


def test_staying_local_keeps_the_caches_and_puts_everything_back(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    before, home = dict(os.environ), Path.home()
    with staying_local():
        assert (Path.home() / "ray_bootstrap_config.yaml").exists()
        assert os.environ["XDG_CACHE_HOME"] == str(home / ".cache")
    assert dict(os.environ) == before
