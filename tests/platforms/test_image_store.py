"""The program that serves gpuyard's image in a cluster. tests/lab has containerd pull from it."""

import hashlib
import io
import json
import socket
import subprocess
import sys
import tarfile
from contextlib import suppress
from http.client import HTTPConnection

import pytest

from gpuyard.bundle.oci import MANIFEST_TYPE, Image, Layer, add_bytes, write_image
from gpuyard.deploy import image_server
from gpuyard.deploy.image_store import store_program
from tests.support.waiting import until


def archive_with(folder, text):
    with tarfile.open(folder / "layer.tar", "w") as layer:
        add_bytes(layer, "file", text)
    write_image(
        folder / "image.tar", "localhost/gpuyard:any", Image("x86_64", [Layer.read(folder / "layer.tar")], {})
    )
    return (folder / "image.tar").read_bytes()


def test_it_serves_what_was_loaded_and_nothing_else(tmp_path, guard):
    (store := tmp_path / "store").mkdir()
    (store / "secret").write_text("0" * 64)
    image_server.load(store, "one", io.BytesIO(archive_with(tmp_path, b"first")))
    with socket.create_server(("127.0.0.1", 0)) as free:
        guard.ports.add(port := free.getsockname()[1])

    def get(path):
        with suppress(ConnectionError):
            connection = HTTPConnection("127.0.0.1", port)
            connection.request("GET", f"/v2/{path}")
            answer = connection.getresponse()
            return answer.status, answer.getheader("Content-Type"), answer.read()

    server = subprocess.Popen([sys.executable, "-I", "-c", store_program(), "serve", store, str(port)])
    try:
        assert until(lambda: get(""))[0] == 200
        _, kind, manifest = get("gpuyard/manifests/one")
        digest = json.loads(manifest)["layers"][0]["digest"]
        assert (kind, f"sha256:{hashlib.sha256(get(f'gpuyard/blobs/{digest}')[2]).hexdigest()}") == (
            MANIFEST_TYPE,
            digest,
        )
        for path in ("manifests/two", "manifests/../secret", "blobs/..", f"manifests/{digest}"):
            assert get(f"gpuyard/{path}")[0] == 404
    finally:
        server.kill()
        server.wait()


def test_a_damaged_archive_gives_no_image_and_old_ones_are_dropped(tmp_path):
    (store := tmp_path / "store").mkdir()
    with pytest.raises(SystemExit, match="arrived damaged"):
        image_server.load(
            store, "bad", io.BytesIO(archive_with(tmp_path, b"first").replace(b"first", b"worst"))
        )
    assert not list((store / "tags").iterdir())
    for tag in "abcde":
        image_server.load(store, tag, io.BytesIO(archive_with(tmp_path, tag.encode())))
    assert (
        sorted(each.name for each in (store / "tags").iterdir()),
        len(list((store / "blobs").iterdir())),
    ) == (["c", "d", "e"], 9)
