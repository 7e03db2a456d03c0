"""The real client, against a hub that this test serves on loopback."""

import hashlib
import json
import socket
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.errors import CheckpointError

NAME, FIRST, SECOND = "owner/model", "1" * 40, "2" * 40
SETTINGS = "generation_config.json"
SHARDS = [f"model-{number}.safetensors" for number in range(3)]


def files(temperature):
    return {
        "config.json": {},
        SETTINGS: {"temperature": temperature},
        "model.safetensors.index.json": {"weight_map": {shard: shard for shard in SHARDS}},
    } | {shard: [shard, temperature] for shard in SHARDS}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (*_, revision, filename) = self.server, self.path.split("/")
        hub.requests.append(filename)
        if faults := hub.faults[self.command, filename]:
            return self.fail(faults.pop())
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if filename not in hub.commits[commit]:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET" and filename in SHARDS:
            hub.before_shard()
        body = json.dumps(hub.commits[commit][filename]).encode()
        self.answer(200, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}, body)

    do_GET = do_HEAD

    def fail(self, fault):
        if fault == "silence":
            self.rfile.read(1)  # until the client gives up
        elif fault != "hang up":
            self.answer(fault, {})

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def use_port(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.commits = FIRST, {FIRST: files(0.1), SECOND: files(0.2)}
        server.faults, server.requests, server.before_shard = defaultdict(list), [], lambda: None
        use_port(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("fault", [429, 503, "hang up"])
def test_a_busy_hub_is_retried_and_then_an_error(hub, method, fault):
    hub.faults[method, SETTINGS] = [fault] * 1000
    with pytest.raises(CheckpointError, match=f"{SETTINGS} could not be fetched.*try again later"):
        Checkpoint(NAME).read_json(SETTINGS)
    hub.faults[method, SETTINGS] = [fault] * 2
    assert Checkpoint(NAME).read_json(SETTINGS) == {"temperature": 0.1}


def test_a_timeout_is_retried(hub, monkeypatch):
    checkpoint = Checkpoint(NAME)
    assert checkpoint.commit == FIRST
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.faults["HEAD", SETTINGS] = ["silence"]
    assert checkpoint.read_json(SETTINGS) == {"temperature": 0.1}


def test_only_a_404_means_that_a_file_is_absent(hub):
    checkpoint = Checkpoint(NAME)
    hub.faults["HEAD", SETTINGS] = [403]
    assert checkpoint.find("absent") is None
    hub.faults["HEAD", "mirrored"] = [404]  # with none of the hub's own headers
    assert checkpoint.find("mirrored") is None
    with pytest.raises(CheckpointError, match="status 403"):
        checkpoint.find(SETTINGS)
    with pytest.raises(CheckpointError, match="no revision 'v9'"):
        Checkpoint(NAME, "v9").find(SETTINGS)


def test_all_files_come_from_one_commit_though_the_branch_moves(hub, tmp_path):
    checkpoint = Checkpoint(NAME)
    checkpoint.require("config.json")
    hub.main = SECOND
    assert (checkpoint.commit, checkpoint.read_json(SETTINGS)) == (FIRST, {"temperature": 0.1})
    replica, later = Checkpoint(NAME, checkpoint.commit), Checkpoint(NAME)
    assert replica.fingerprint() == checkpoint.fingerprint() != later.fingerprint()
    assert (later.commit, Checkpoint(str(tmp_path)).commit) == (SECOND, None)


def test_shards_are_fetched_side_by_side(hub):
    all_asked_for = threading.Barrier(len(SHARDS), timeout=20)
    hub.before_shard = all_asked_for.wait
    assert [path.name for path in Checkpoint(NAME).weight_files()] == SHARDS
    assert not all_asked_for.broken


def test_a_cached_model_loads_while_the_hub_is_busy(hub):
    expected = Checkpoint(NAME).fingerprint()
    hub.faults, hub.requests = defaultdict(lambda: [503] * 1000), []
    assert Checkpoint(NAME).fingerprint() == expected
    assert set(hub.requests) == {"config.json"}


@pytest.mark.parametrize("by_choice", [True, False])
def test_a_cached_model_loads_offline(hub, monkeypatch, caplog, by_choice):
    online = Checkpoint(NAME)
    for filename in files(0):  # as `hf download` does, which never asks for an absent file
        online.require(filename)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_port(monkeypatch, closed.getsockname()[1])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", by_choice)
        offline = Checkpoint(NAME)
        assert (offline.commit, offline.read_json(SETTINGS)) == (FIRST, {"temperature": 0.1})
        assert [path.name for path in offline.weight_files()] == SHARDS
        assert ("using the cached files" in caplog.text) != by_choice
        with pytest.raises(CheckpointError, match=r"config\.json"):
            Checkpoint("owner/other").find(SETTINGS)
