"""A loopback stand-in for upstream's downloads and registries, with tiny files in place of the programs."""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from gpuyard.bundle.contents import CNI_PLUGINS, GO_ARCHITECTURES, KUBERNETES_PROGRAMS
from gpuyard.bundle.oci import add_bytes

LOGIN = "team:s3cret"

_DOCKER = "application/vnd.docker"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def tar_of(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            add_bytes(archive, name, content)
    return data.getvalue()


def program_text(name, machine):
    return f"#!/bin/sh\necho {name} for {machine}\n".encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        upstream, url = self.server.upstream, urlsplit(self.path)
        path, given = url.path, self.headers["Authorization"]
        upstream.requests.append(path)
        repository = path.removeprefix("/v2/").rsplit("/", 2)[0]
        if path == "/token":
            scope = parse_qs(url.query)["scope"][0]
            has_login = given == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
            may_pull = has_login or "private" not in scope
            self._answer(200, json.dumps({"token": scope if may_pull else "nothing"}).encode())
        elif path.startswith("/v2/") and given != f"Bearer repository:{repository}:pull":
            challenge = f'Bearer realm="{upstream.url}/token",service="stand-in"'
            self._answer(401, b"", {"WWW-Authenticate": challenge})
        elif "/blobs/" in path:
            # As at Docker Hub, another server has the layers, and it refuses a registry's token.
            self._answer(307, b"", {"Location": f"{upstream.storage_url}/storage/{path.rpartition(':')[2]}"})
        elif path.startswith("/storage/") and given:
            self._answer(400, b"")
        elif path in upstream.cut_short:
            upstream.cut_short.remove(path)
            self._answer(200, upstream.files[path][:5], {"Content-Length": len(upstream.files[path])})
        else:
            self._answer(200 if path in upstream.files else 404, upstream.files.get(path, b""))

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Upstream:
    def __init__(self):
        self.files, self.requests, self.cut_short = {}, [], []
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        for server in self._servers:
            server.upstream = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.storage_url = (f"http://127.0.0.1:{each.server_port}" for each in self._servers)

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def mirrors(self):
        registries = dict.fromkeys(("docker.io", "registry.k8s.io"), self.url)
        return {"kubernetes": self.url, "github": self.url, "helm": self.url, "registries": registries}

    def publish_programs(self, contents, read=program_text, architectures=GO_ARCHITECTURES):
        """At the paths that the makers' own instructions give. Returns the checksums that gpuyard pins."""
        pinned = {"containerd": {}, "runc": {}, "cni_plugins": {}}
        for architecture, machine in ((each, GO_ARCHITECTURES[each]) for each in architectures):

            def archive(folder, *names, machine=machine):
                return gzip.compress(tar_of({folder + name: read(name, machine) for name in names}), 0)

            signed = {
                f"/release/v{contents.kubernetes}/bin/linux/{machine}/{name}": read(name, machine)
                for name in KUBERNETES_PROGRAMS
            }
            signed[f"/helm-v{contents.helm}-linux-{machine}.tar.gz"] = archive(f"linux-{machine}/", "helm")
            self.files |= signed | {f"{path}.sha256": sha256(data).encode() for path, data in signed.items()}
            releases = {
                ("containerd", "containerd/containerd"): (
                    f"containerd-static-{contents.containerd}-linux-{machine}.tar.gz",
                    archive("bin/", "containerd", "containerd-shim-runc-v2", "ctr"),
                ),
                ("runc", "opencontainers/runc"): (f"runc.{machine}", read("runc", machine)),
                ("cni_plugins", "containernetworking/plugins"): (
                    f"cni-plugins-linux-{machine}-v{contents.cni_plugins}.tgz",
                    archive("./", *CNI_PLUGINS),
                ),
            }
            for (key, project), (file, data) in releases.items():
                self.files[f"/{project}/releases/download/v{getattr(contents, key)}/{file}"] = data
                pinned[key][architecture] = sha256(data)
        return pinned

    def publish_image(self, repository, tag, machines=("amd64", "arm64")):
        """In Docker's media types. Its one file, `about`, names it. Returns its digest."""

        def add(folder, media_type, data):
            self.files[f"{folder}{sha256(data)}"] = data
            return {"mediaType": media_type, "digest": f"sha256:{sha256(data)}", "size": len(data)}

        manifests, variants = f"/v2/{repository}/manifests/", []
        for machine in machines:
            layer = tar_of({"about": f"{repository}:{tag} for {machine}".encode()})
            platform = {"os": "linux", "architecture": machine}
            config = {
                **platform,
                "config": {"Cmd": [repository]},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256(layer)}"]},
            }
            manifest = {
                "schemaVersion": 2,
                "config": add("/storage/", f"{_DOCKER}.container.image.v1+json", json.dumps(config).encode()),
                "layers": [add("/storage/", f"{_DOCKER}.image.rootfs.diff.tar.gzip", gzip.compress(layer))],
            }
            media_type = f"{_DOCKER}.distribution.manifest.v2+json"
            entry = add(f"{manifests}sha256:", media_type, json.dumps(manifest).encode())
            variants.append({**entry, "platform": platform})
        index = self.files[manifests + tag] = json.dumps({"schemaVersion": 2, "manifests": variants}).encode()
        return add(f"{manifests}sha256:", "", index)["digest"]

    def publish_archive(self, repository, tag, path):
        """The one image of an OCI archive, with no list of platforms. Returns its digest."""
        with tarfile.open(path) as archive:
            (entry,) = json.load(archive.extractfile("index.json"))["manifests"]
            for member in archive:
                self.files[member.name.replace("blobs/sha256", "/storage")] = archive.extractfile(
                    member
                ).read()
        for version in (tag, entry["digest"]):
            self.files[f"/v2/{repository}/manifests/{version}"] = self.files[
                f"/storage/{entry['digest'][7:]}"
            ]
        return entry["digest"]
