"""The real huggingface_hub client, against a small Hub on loopback."""

import errno
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest
from huggingface_hub import HfApi, constants, file_download, hf_hub_url

from handrail.check.report import check_model
from handrail.core.errors import LoadError
from handrail.deploy.bundle import plan_bundle, write_bundle
from handrail.opening.checkpoint import open_checkpoint
from handrail.planning.hardware import Hardware
from handrail.repo import hub as client
from handrail.service import assembly
from tests.support.uploads import (
    assert_holds,
    assert_loads,
    edit_json,
    edit_tensors,
    opened,
    refusal,
    small,
    upload,
    upload_adapter,
)

COMMIT = "c" * 40
SILENCE = "silence"


class Hub(BaseHTTPRequestHandler):
    """Serves <root>/<owner>/<name>. The owner "gated" needs a token for its files."""

    def do_GET(self):
        parts = urlparse(self.path).path.strip("/").split("/")
        listing = parts[0] == "api"
        owner, name, _, revision, *file = parts[2:] if listing else parts
        folder = self.server.root / owner / name
        commit = self.server.main if revision == "main" else COMMIT if revision == "v1" else revision
        self.server.seen.append((self.command, "/".join(file), self.headers.get("Range")))
        kind = "listing" if listing else "header" if self.headers.get("Range") else f"{self.command} {file[-1]}"
        if self.server.down:
            self.close_connection = True
        elif troubles := self.server.troubles.get(kind):
            if (trouble := troubles.pop(0)) == SILENCE:
                self.rfile.read(1)  # until the client hangs up
            else:
                self.answer(*trouble)
        elif not folder.is_dir():
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif commit not in (COMMIT, self.server.main):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif listing:
            files = [{"rfilename": str(f.relative_to(folder))} for f in folder.rglob("*") if f.is_file()]
            self.answer(200, {}, json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": files}).encode())
        elif owner == "gated" and self.headers.get("Authorization") != "Bearer hf_mine":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.answer(206, {}, folder.joinpath(*file).read_bytes()[first : last + 1])
        else:
            data = folder.joinpath(*file).read_bytes()
            self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, repo):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.seen, server.down = tmp_path / "hub", [], False
        server.troubles, server.waits, server.main = {}, [], COMMIT
        monkeypatch.setattr(client, "time", SimpleNamespace(sleep=server.waits.append))
        shutil.copytree(repo, server.root / "me/model")
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        for module in (constants, file_download):  # 0.30 keeps a copy
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert HfApi().endpoint == address
        assert all(hf_hub_url("a/b", "c", endpoint=each).startswith(address) for each in (None, address))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for name in ("HF_TOKEN", "HF_HUB_TOKEN", "HF_REVISION"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloads(hub):
    return {file for method, file, span in hub.seen if method == "GET" and file and not span}


def test_only_what_is_needed_is_downloaded_and_a_warm_start_asks_once(hub, repo, model):
    run = hub.root / "me/run"
    for step in (1, 2):
        shutil.copytree(repo, run / f"checkpoint-{step}")
        for name in ("optimizer.pt", "pytorch_model.bin", "vocab.json", "notes.py"):
            (run / f"checkpoint-{step}" / name).write_text("unused")
    checkpoint = opened("me/run")
    assert_holds(checkpoint, model)
    assert (checkpoint.name, checkpoint.revision) == ("me/run", COMMIT)
    assert downloads(hub) == {f"checkpoint-2/{file.name}" for file in repo.iterdir()}
    hub.seen.clear()
    opened("me/run")
    assert len(hub.seen) == 1


def test_a_plan_or_a_refusal_needs_no_weights(hub, monkeypatch):
    assert check_model("me/model", {}, "t4", generate=False).plan["dtype"] == "float16"
    monkeypatch.setattr(assembly, "this_machine", lambda **_: Hardware(host_memory=1000))
    with pytest.raises(LoadError, match="No way to load"):
        assembly.load_service("me/model", {})
    assert "model.safetensors" not in downloads(hub)


@pytest.mark.parametrize("trained", [False, True])
def test_tied_matrices_that_are_both_stored_are_compared_only_after_the_download(hub, trained):
    folder = hub.root / "me/tied"
    matrix = upload(small(tie_word_embeddings=True), folder).lm_head.weight.detach()
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {"lm_head.weight": matrix + trained})
    assert check_model("me/tied", {}, generate=False).fault is None
    assert "model.safetensors" not in downloads(hub)
    checkpoint = opened("me/tied")
    assert ("lm_head.weight" in checkpoint.weights) == trained != checkpoint.model_config.tie_word_embeddings


def test_the_download_unties_only_the_checkpoint_that_it_returns(hub):
    folder = hub.root / "me/tied"
    matrix = upload(small(tie_word_embeddings=True), folder).lm_head.weight.detach()
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {"lm_head.weight": matrix + 1})
    checkpoint = open_checkpoint("me/tied", {})
    assert not checkpoint.download().model_config.tie_word_embeddings
    assert checkpoint.config.text_option("tie_word_embeddings")


def test_without_a_network_the_cache_serves_the_same_model_or_none(hub, model):
    upload(small(seed=1), hub.root / "me/model/other")
    opened("me/model", subfolder="other")
    hub.down = True
    assert "the Hub cannot be reached" in refusal("me/absent")
    assert opened("me/model", subfolder="other").revision == COMMIT
    assert "config.json of me/model is not in the download cache" in refusal("me/model")
    hub.down = False
    assert_holds(opened("me/model"), model)


def test_missing_and_gated_repos(hub, monkeypatch):
    shutil.copytree(hub.root / "me", hub.root / "gated")
    assert "the Hub shows no such model" in refusal("me/absent")
    assert "is gated. Accept its terms" in refusal("gated/model")
    monkeypatch.setenv("HF_HUB_TOKEN", "hf_mine")
    assert opened("gated/model").weights.downloaded
    monkeypatch.setenv("HF_REVISION", "v2")
    assert "has no revision v2" in refusal("me/model")
    monkeypatch.setenv("HF_REVISION", "v1")
    assert opened("me/model").revision == COMMIT
    assert "has no revision v3" in refusal("me/model@v3")


@pytest.mark.parametrize("base", ["me/base", f"/home/trainer/.cache/hub/models--me--base/snapshots/{COMMIT}"])
def test_an_adapters_base_on_the_hub(hub, base):
    model = upload_adapter(hub.root / "me/lora", hub.root / "me/base")
    edit_json(hub.root / "me/lora/adapter_config.json", base_model_name_or_path=base)
    assert assert_loads("me/lora", model).adapter.base == "me/base"


@pytest.mark.once
@pytest.mark.parametrize(
    ("named", "settings"), [("me/base", {}), ("me/base@main", {}), ("/gone", {"base_model": "me/base"})]
)
def test_a_bundle_keeps_to_the_commit_of_the_base_that_it_checked(hub, tmp_path, named, settings):
    upload_adapter(folder := tmp_path / "lora", hub.root / "me/base")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=named)
    saved = (folder / "adapter_config.json").read_bytes()
    write_bundle(plan_bundle(str(folder), settings))
    hub.main = "d" * 40
    assert set(write_bundle(plan_bundle(str(folder))).values()) == {"unchanged"}
    assert (opened(folder).files.base.repo.revision, opened("me/base").revision) == (COMMIT, hub.main)
    assert saved in [file.read_bytes() for file in folder.glob("adapter_config.json*")]


@pytest.mark.parametrize("kind", ["listing", "header"])
@pytest.mark.parametrize(("trouble", "wait"), [((429, {"Retry-After": 7}), 7), ((503, {}), 1), (SILENCE, 1)])
def test_a_busy_hub_is_asked_again(hub, monkeypatch, kind, trouble, wait):
    monkeypatch.setattr(client, "_TIMEOUT_SECONDS", 1 if trouble == SILENCE else 10)
    hub.troubles[kind] = [trouble]
    assert not open_checkpoint("me/model", {}).weights.downloaded
    assert hub.waits[0] == wait


@pytest.mark.parametrize(
    ("status", "header", "wait"),
    [
        (429, '"api";r=0;t=12', 12),
        (429, '"pages";r=40;t=299, "api"; t=280; r=0', 280),
        (429, "soon", 1),
        (503, '"api";r=0;t=12', 1),
    ],
)
def test_the_wait_is_the_time_until_the_quota_is_renewed(hub, caplog, status, header, wait):
    hub.troubles["listing"] = [(status, {"RateLimit": header})]
    assert client.open_on_hub("me/model", "main").revision == COMMIT
    assert hub.waits == [wait] and f"Trying again in {wait} s" in caplog.text


def test_a_long_wait_for_the_quota_is_not_made_if_the_cache_has_the_model(hub):
    hub.troubles["listing"] = [(429, {"RateLimit": '"api";r=0;t=3600'})]
    assert "retry after 3600 s" in refusal("me/model")
    opened("me/model")
    hub.troubles["listing"] = [(429, {"RateLimit": '"api";r=0;t=280'})]
    assert (opened("me/model").revision, hub.waits) == (COMMIT, [])


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("trouble", [(429, {"Retry-After": 0}), (502, {})])
def test_a_download_is_tried_again(hub, model, method, trouble):
    troubles = hub.troubles[f"{method} model.safetensors"] = [trouble]
    assert_holds(opened("me/model"), model)
    assert not troubles


def test_retries_are_bounded(hub):
    hub.troubles["listing"] = [(500, {})] * 9
    assert "HTTP 500" in refusal("me/model")
    assert (len(hub.seen), hub.waits) == (4, [1, 2, 4])
    hub.waits.clear()
    hub.troubles["listing"] = [(429, {"Retry-After": 3600})]
    assert "retry after 3600 s" in refusal("me/model")
    assert "no such model" in refusal("me/absent")
    assert not hub.waits
    opened("me/model")
    hub.troubles["listing"] = [(500, {})] * 9
    assert (opened("me/model").revision, hub.waits) == (COMMIT, [1])


def test_a_long_header_is_read_without_the_weights(hub, monkeypatch, model):
    monkeypatch.setattr(client, "_HEADER_GUESS", 64)
    weights = open_checkpoint("me/model", {}).weights
    assert {name: weights.shape(name) for name in weights} == {n: t.shape for n, t in model.state_dict().items()}
    assert not weights.downloaded


def test_a_full_disk_is_named_in_a_download(hub, monkeypatch, tmp_path):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", no_room)
    assert f"the disk that holds {tmp_path / 'cache'} is full" in refusal("me/model")
    assert not hub.waits
