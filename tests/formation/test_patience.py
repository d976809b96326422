"""Draining a node while the API server restarts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpuyard.kube.client import KubeError
from gpuyard.kube.drain import EvictablePod, Nodes

POD = EvictablePod("team", "web", has_controller=True, is_terminating=False, is_batch_job=False)


@pytest.fixture
def answers():
    """The status for each eviction. None drops the connection."""
    return []


@pytest.fixture
def nodes(answers, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"metadata": {}, "items": []})

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if status := answers.pop(0):
                self.answer(status, {"code": status, "message": "no"})

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    config = {
        "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        "users": [{"name": "a", "user": {"token": "a"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setattr("gpuyard.common.retry.sleep", lambda _: None)
    yield Nodes(tmp_path / "kubeconfig")
    server.shutdown()
    server.server_close()


def test_an_eviction_outlasts_a_restart(nodes, answers):
    answers += [None, 503, 403, 201]
    assert nodes.evict(POD)
    assert not answers


@pytest.mark.parametrize(("status", "tries", "remedy"), [(403, 5, "it needs `get`"), (401, 1, "credentials")])
def test_a_lasting_refusal_is_soon_reported(nodes, answers, status, tries, remedy):
    answers += [status] * tries
    with pytest.raises(KubeError, match=remedy):
        nodes.evict(POD)
    assert not answers
