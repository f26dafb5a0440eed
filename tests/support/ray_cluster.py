"""Ray in a process and a network namespace of its own. As a script: kill one of two Serve replicas, and report.

usage: python -m tests.support.ray_cluster MODEL REPORT
"""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml

from handrail.deploy.ray_data import staying_local

ROOT = Path(__file__).parents[2]
CALLERS = 8
BODY = {"inputs": "Hello", "parameters": {"max_new_tokens": 300, "min_new_tokens": 300}}


@functools.cache
def namespace():
    """Empty where the system has none. `staying_local` keeps Ray on loopback even so, but for Serve's replicas."""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        with suppress(OSError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return []


def run_apart(*arguments, seconds=400):
    """Run Python, and leave none of Ray's processes behind."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # On a busy machine Serve's proxy takes longer to import than Serve waits for it.
    variables |= {f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S": "60" for check in ("READY", "HEALTH")}
    variables["RAY_worker_niceness"] = "0"  # at Ray's 15, other tests would starve the replicas
    command = [*namespace(), sys.executable, *map(str, arguments)]
    with psutil.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            said = process.communicate(timeout=seconds)[0].decode()
        except BaseException:
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            raise
    assert process.returncode == 0, said[-5000:]
    return said


def example_config():
    manifest = yaml.safe_load((ROOT / "examples/ray/rayservice.yaml").read_text())
    return yaml.safe_load(manifest["spec"]["serveConfigV2"])


def _wait(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return found


def _call(http, stream):
    """The text, or None where the caller could see that it failed."""
    try:
        reply = http.post("/", json=BODY | {"stream": stream})
    except httpx.RemoteProtocolError:
        return None
    if reply.status_code >= 500:
        return None
    if stream:
        return json.loads(reply.text.split("data: ")[-1])["generated_text"] or "cut short in silence"
    return reply.json()[0]["generated_text"]


def _kill_under_load(http, victim):
    calls, stop = [], threading.Event()

    def keep_calling(number):
        while not stop.is_set():
            began = time.monotonic()
            text = _call(http, stream=number % 2 == 0)
            calls.append({"began": began, "text": text})

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(keep_calling, number) for number in range(CALLERS)]
        try:
            _wait(lambda: len(calls) >= 2)
            os.kill(victim, signal.SIGKILL)
            killed = time.monotonic()
            _wait(lambda: sum(call["began"] > killed for call in calls) >= 2 * CALLERS)
        finally:
            stop.set()
    for caller in callers:
        caller.result()
    return [call | {"began": call["began"] - killed} for call in calls]


def _scenario(model):
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = example_config()
    [application] = config["applications"]
    application["args"]["model"] = model
    application["deployments"][0]["ray_actor_options"]["num_cpus"] = 1
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    client = _get_global_client()
    client.deploy_apps(ServeDeploySchema.model_validate(config))  # what KubeRay's call to the dashboard comes to

    def deployment():
        state = client.get_serve_details()["applications"]["handrail"]
        assert state["status"] != "DEPLOY_FAILED", state["message"]
        return state["deployments"].get("Handrail", {"replicas": []})

    def two_running(without=None):
        running = {replica["pid"] for replica in deployment()["replicas"] if replica["state"] == "RUNNING"}
        return len(running - {without}) == 2 and sorted(running)

    victim, _ = _wait(two_running)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=100, trust_env=False, verify=False) as http:
        _wait(lambda: http.get("/health").status_code == 200)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "stream": True}
        report = {
            "config": deployment()["deployment_config"],
            "paths": list(http.get("/openapi.json").json()["paths"]),
            "chat": http.post("/v1/chat/completions", json=chat).text,
            "refusal": http.post("/", json={"inputs": ""}).status_code,
            "text": _call(http, stream=False),
            "calls": _kill_under_load(http, victim),
        }
        began = time.monotonic()
        replicas = _wait(lambda: two_running(without=victim))
        report["back_after"] = time.monotonic() - began
        report["afterwards"] = [_call(http, stream=False) for _ in range(4)]
    others = (process for process in psutil.Process().children(recursive=True) if process.pid not in replicas)
    sockets = [each for process in others for each in _sockets(process)]
    return report | {"listening": sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})}


def _sockets(process):
    with suppress(psutil.NoSuchProcess):
        return process.net_connections()
    return []


if __name__ == "__main__":
    with staying_local():
        import ray

        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
        try:
            Path(sys.argv[2]).write_text(json.dumps(_scenario(sys.argv[1])))
        finally:
            ray.shutdown()
