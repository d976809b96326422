"""A read-only image registry. It runs in a pod before gpuyard's image is there, so it needs only Python.

usage: serve FOLDER PORT     answer the pulls of the OCI distribution specification
       relay ADDRESS PORT    lead this machine's own PORT to the same one at ADDRESS
       load FOLDER TAG       store the OCI archive on standard input
       has FOLDER TAG        exit with 0 if that has been done
"""

import hashlib
import json
import os
import re
import shutil
import socket
import socketserver
import sys
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from typing import IO

_PULL = re.compile(r"/v2/gpuyard/(manifests|blobs)/(?:sha256:([0-9a-f]{64})|(\w[\w.-]*))")
_BLOB = re.compile(r"blobs/sha256/([0-9a-f]{64})")
# Pods of the images before may still be starting during an update.
_KEPT_TAGS = 3


def serve(folder: Path, port: int) -> None:
    class Pulls(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *_: object) -> None:
            pass

        def do_HEAD(self) -> None:
            self._describe()

        def do_GET(self) -> None:
            if file := self._describe():
                with file.open("rb") as content, suppress(ConnectionError):
                    shutil.copyfileobj(content, self.wfile, 1 << 20)

        def _describe(self) -> Path | None:
            file, headers = None, {"Content-Length": "0"}
            if found := _PULL.fullmatch(self.path.partition("?")[0]):
                kind, digest, tag = found.groups()
                with suppress(OSError, ValueError, KeyError):
                    blob = folder / "blobs" / (digest or (folder / "tags" / tag).read_text())
                    media = json.loads(blob.read_bytes())["mediaType"] if kind == "manifests" else None
                    file, headers = (
                        blob,
                        {
                            "Content-Length": str(blob.stat().st_size),
                            "Content-Type": media or "application/octet-stream",
                            "Docker-Content-Digest": f"sha256:{blob.name}",
                        },
                    )
            self.send_response(200 if file or self.path == "/v2/" else 404)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return file

    ThreadingHTTPServer(("", port), Pulls).serve_forever()


def relay(address: str, port: int) -> None:
    # A pod that starts before the kubelet knows the Service gets no address, and must start again.
    ip_address(address)

    def copy(source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            # A runtime tries TLS first, and tries again without it once it is answered in plain HTTP.
            if self.request.recv(1, socket.MSG_PEEK) == b"\x16":
                self.request.recv(1 << 16)
                self.request.sendall(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
                return
            with suppress(OSError), socket.create_connection((address, port), timeout=120) as store:
                threading.Thread(target=copy, args=(self.request, store), daemon=True).start()
                copy(store, self.request)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    Server(("127.0.0.1", port), Relay).serve_forever()


def load(folder: Path, tag: str, archive: IO[bytes]) -> None:
    """Store the tag last, so that a load that is cut off leaves no image that lacks a part."""
    blobs, tags, partial, manifest = folder / "blobs", folder / "tags", folder / "partial", ""
    for each in (blobs, tags):
        each.mkdir(exist_ok=True)

    def keep(content: IO[bytes], target: Path, digest: str | None = None) -> None:
        with partial.open("w+b") as file:
            shutil.copyfileobj(content, file, 1 << 20)
            file.seek(0)
            if digest not in (None, hashlib.file_digest(file, "sha256").hexdigest()):
                sys.exit(f"{target.name} arrived damaged")
            os.fsync(file.fileno())
        partial.replace(target)

    with tarfile.open(fileobj=archive, mode="r|") as entries:
        for entry in entries:
            if (content := entries.extractfile(entry)) and (found := _BLOB.fullmatch(entry.name)):
                keep(content, blobs / found[1], found[1])
            elif content and entry.name == "index.json":
                manifest = json.load(content)["manifests"][0]["digest"].removeprefix("sha256:")
    if not manifest or not _parts(blobs, manifest) <= {each.name for each in blobs.iterdir()}:
        sys.exit("the archive is not a whole image")
    partial.write_text(manifest)
    partial.replace(tags / tag)
    _prune(blobs, tags)


def _parts(blobs: Path, manifest: str) -> set[str]:
    document = json.loads((blobs / manifest).read_bytes())
    parts = (document["config"], *document["layers"])
    return {manifest, *(each["digest"].removeprefix("sha256:") for each in parts)}


def _prune(blobs: Path, tags: Path) -> None:
    for old in sorted(tags.iterdir(), key=lambda each: each.stat().st_mtime_ns)[:-_KEPT_TAGS]:
        old.unlink()
    needed = {part for each in tags.iterdir() for part in _parts(blobs, each.read_text())}
    for blob in (each for each in blobs.iterdir() if each.name not in needed):
        blob.unlink()


if __name__ == "__main__":
    command, first, second = sys.argv[1:]
    if command == "serve":
        serve(Path(first), int(second))
    elif command == "relay":
        relay(first, int(second))
    elif command == "load":
        load(Path(first), second, sys.stdin.buffer)
        # The sender would take an early end for a broken connection.
        sys.stdin.buffer.read()
    else:
        sys.exit(not Path(first, "tags", second).exists())
