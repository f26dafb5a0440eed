"""No image is built. The Dockerfiles' entry command runs here, on loopback; tests/server has the other hosts."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.server import wait_until

pytestmark = pytest.mark.once
ROOT = Path(__file__).parents[2]


def instructions(kind, word):
    return re.findall(rf"^{word} (.*)", (ROOT / f"docker/Dockerfile.{kind}").read_text(), re.MULTILINE)


def entry_of(kind):
    variables = dict(pair.split("=") for line in instructions(kind, "ENV") for pair in line.split())
    ours = {name: value for name, value in variables.items() if name.startswith("HANDRAIL_")}
    return json.loads(*instructions(kind, "ENTRYPOINT")), json.loads(*instructions(kind, "CMD")), ours


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_image_takes_the_hosts_argument_and_leaves_it_the_port(kind):
    variables = {"HANDRAIL_HOST": "0.0.0.0", "HANDRAIL_REQUIRE_KEY": "true"}
    variables |= {"HANDRAIL_DISK_CACHE_BYTES": "0"} if kind == "cpu" else {}
    assert entry_of(kind) == (["handrail"], ["serve"], variables)
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert [source for line in instructions(kind, "COPY") for source in line.split()[:-1]] == allowed
    assert all((ROOT / source).exists() for source in allowed)


def test_the_entry_command_needs_a_key(folder):
    [program], arguments, variables = entry_of("cpu")
    variables |= {"HF_MODEL_DIR": str(folder), "HANDRAIL_HOST": "127.0.0.1", "HANDRAIL_PORT": "0"}
    command = [Path(sys.executable).with_name(program), *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "HANDRAIL_REQUIRE_KEY=false" in done.stderr and "Listening" not in done.stderr


def test_the_entry_command_serves_a_repo_by_its_own_settings_once_ready(folder):
    (folder / "handrail.toml").write_text('extend_host = true\nmax_new_tokens = 3\nreply_keys = ["generated_text"]')
    [program], arguments, _ = entry_of("cpu")
    variables = {"HF_MODEL_DIR": str(folder), "HANDRAIL_HOST": "127.0.0.1", "HANDRAIL_PORT": "0"}
    command = [Path(sys.executable).with_name(program), *arguments]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                assert http.get("/health").status_code == 503
                next(line for line in process.stderr if "playground" in line)
                wait_until(lambda: http.get("/health").status_code == 200)
                assert [list(reply) for reply in http.post("/", json={"inputs": "Hi"}).json()] == [["generated_text"]]
            process.terminate()
            assert process.wait(20) == 0
        finally:
            process.kill()
