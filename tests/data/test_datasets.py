"""Folders that the library datasets saved, and data sets on a mock of the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants

from handrail.core.errors import BatchError
from handrail.data.dataset import open_dataset
from handrail.data.mapping import ColumnMapping
from handrail.data.sample import read_sample
from handrail.data.source import Source
from tests.data.writers import assistant, user, write_gzip, write_parquet

datasets = pytest.importorskip("datasets")  # its current releases need a newer huggingface_hub than the container has
pytestmark = pytest.mark.once

COMMIT = "a" * 40
CARD = """---
configs:
- {config_name: en, data_files: [{split: test, path: en/*}]}
- {config_name: fr, data_files: [{split: test, path: fr/*}]}
---
"""


def rows(*prompts):
    return [{"prompt": prompt, "completion": "A"} for prompt in prompts]


def read(data):
    return list(Source.survey(open_dataset(data, ColumnMapping()), ColumnMapping()).rows())


def prompts(data):
    return "".join(row.payload["inputs"] for row in read(data))


def test_a_saved_data_set_is_read_across_its_shards_by_split(tmp_path):
    splits = {"train": datasets.Dataset.from_list(rows(*"abc")), "test": datasets.Dataset.from_list(rows("d"))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    assert (prompts(f"{tmp_path}:train"), prompts(tmp_path / "test")) == ("abc", "d")
    assert len(read_sample(str(tmp_path), 9).rows) == 3
    with pytest.raises(BatchError, match="has the splits 'test', 'train'"):
        read(tmp_path)
    next(tmp_path.glob("train/*.arrow")).unlink()
    with pytest.raises(BatchError, match="which is not in its folder"):
        read(tmp_path / "train")


def test_saved_chats_keep_calls_and_tools_whose_keys_vary(tmp_path):
    def row(key):
        call = {"type": "function", "function": {"name": "f", "arguments": {key: 1}}}
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {key: {"type": "integer"}}}}}
        result = {"role": "tool", "content": "R"}
        return {"messages": [user("Q"), assistant("") | {"tool_calls": [call]}, result], "tools": [tool]}

    for options in ({}, {"on_mixed_types": "use_json"}):
        datasets.Dataset.from_list([row("x"), row("y")], **options).save_to_disk(folder := tmp_path / str(len(options)))
        found = [each.payload | {"tools": each.tool_options["tools"]} for each in read(folder)]
        assert found == [row("x"), row("y")]


def test_a_folder_of_other_files_is_refused_with_one_to_give(tmp_path):
    write_parquet(tmp_path / "train.parquet", rows("a"))
    with pytest.raises(BatchError, match="Give one of its files, such as 'train.parquet'"):
        read(f"{tmp_path}:train")
    with pytest.raises(BatchError, match="has no splits or sheets"):
        read(f"{tmp_path}/train.parquet:train")


class Hub(BaseHTTPRequestHandler):
    """Serves the server's folder as the data set me/set."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        root, path = self.server.root, unquote(urlsplit(self.path).path)
        _, found, rest = path.partition("/me/set")
        _, action, _, inside = [*rest.split("/", 3), "", "", ""][:4]
        if not found:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif not (root / inside).exists():
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        elif action == "resolve":
            self.server.fetched += [inside] if self.command == "GET" else []
            data = (root / inside).read_bytes()
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data)
        elif action in ("tree", "paths-info"):
            is_deep = action == "paths-info" or "recursive=true" in self.path.lower()
            entries = [
                {"type": "file" if each.is_file() else "directory", "path": each.relative_to(root).as_posix()}
                | {"size": each.stat().st_size, "oid": COMMIT}
                for each in (root / inside).glob("**/*" if is_deep else "*")
            ]
            self.answer(200, {}, json.dumps(entries).encode())
        else:
            self.answer(200, {}, json.dumps({"id": "me/set", "sha": COMMIT}).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, address = tmp_path / "hub", [], f"http://127.0.0.1:{server.server_port}"
        server.root.mkdir()
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
        for name in ("HF_TOKEN", "HF_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_named_split_of_a_hub_data_set_is_downloaded(hub):
    shards = {"train-00000-of-00002": "ab", "train-00001-of-00002": "c", "test-00000-of-00001": "d"}
    for name, letters in shards.items():
        write_parquet(hub.root / f"data/{name}.parquet", rows(*letters))
    assert len(read_sample("me/set", 9).rows) == 2 and hub.fetched == ["data/train-00000-of-00002.parquet"]
    assert prompts("me/set:train") == "abc" and len(hub.fetched) == 2
    assert prompts(f"me/set@{COMMIT}:test") == "d"
    with pytest.raises(BatchError, match="has the splits 'train', 'test'. Name one after a colon"):
        read("me/set")
    with pytest.raises(BatchError, match="me/sat does not exist here, and the Hub shows no such data set"):
        read("me/sat")


def test_a_configuration_is_named_before_its_split(hub):
    (hub.root / "README.md").write_text(CARD)
    for language in ("en", "fr"):
        (hub.root / language).mkdir()
        write_gzip(hub.root / language / "rows.jsonl.gz", rows(language))
    assert (prompts("me/set:fr/test"), prompts("me/set:en/")) == ("fr", "en")
    with pytest.raises(BatchError, match=r"'en', 'fr'.*give me/set:CONFIG/SPLIT"):
        read("me/set")
