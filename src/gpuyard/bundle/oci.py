"""Container images as files: layers, and the archives that containerd, Podman and Docker load."""

import gzip
import hashlib
import io
import json
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpuyard.bundle.cache import sha256_of
from gpuyard.bundle.contents import GO_ARCHITECTURES
from gpuyard.common.json_types import Json

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"


@dataclass(frozen=True)
class Layer:
    file: Path
    media_type: str
    digest: str
    diff_id: str
    """The digest of its content without compression."""

    @classmethod
    def read(cls, file: Path) -> "Layer":
        """Describe a tar archive, which is compressed if its name ends in `.gz`."""
        digest = f"sha256:{sha256_of(file)}"
        if file.suffix != ".gz":
            return cls(file, LAYER_TYPE, digest, digest)
        with gzip.open(file) as content:
            diff_id = hashlib.file_digest(content, "sha256").hexdigest()
        return cls(file, f"{LAYER_TYPE}+gzip", digest, f"sha256:{diff_id}")


@dataclass(frozen=True)
class Image:
    architecture: str
    layers: Sequence[Layer]
    settings: Json
    """What the image's configuration has under `config`: its environment, entry point and so on."""


def add_bytes(archive: tarfile.TarFile, name: str, data: bytes, mode: int = 0o644) -> None:
    """Add a file that is root's and has no date, so that the same content gives the same archive."""
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), mode
    archive.addfile(entry, io.BytesIO(data))


def add_file(archive: tarfile.TarFile, name: str, file: Path, mode: int = 0o644) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = file.stat().st_size, mode
    with file.open("rb") as content:
        archive.addfile(entry, content)


def add_link(archive: tarfile.TarFile, name: str, target: str) -> None:
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname, entry.mode = tarfile.SYMTYPE, target, 0o777
    archive.addfile(entry)


def add_folders(archive: tarfile.TarFile, files: Sequence[str]) -> None:
    """Add the folders that lead to the files. A runtime would choose the mode of a missing one itself."""
    for folder in sorted({str(parent) for file in files for parent in Path(file).parents[:-1]}):
        entry = tarfile.TarInfo(folder)
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        archive.addfile(entry)


@contextmanager
def writing_layer(path: Path) -> Iterator[tarfile.TarFile]:
    with (
        path.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        yield archive


def write_image(path: Path, name: str, image: Image) -> None:
    """Write an OCI layout as a tar archive, with the list of `docker save` for older engines."""
    config = {
        "architecture": GO_ARCHITECTURES[image.architecture],
        "os": "linux",
        "config": image.settings,
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in image.layers]},
    }
    layers = [
        {"mediaType": layer.media_type, "digest": layer.digest, "size": layer.file.stat().st_size}
        for layer in image.layers
    ]
    with tarfile.open(path, "w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]

        def add_document(media_type: str, document: Json) -> Json:
            data = json.dumps(document, sort_keys=True).encode()
            digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
            add_bytes(archive, blob_path(digest), data)
            return {"mediaType": media_type, "digest": digest, "size": len(data)}

        for digest, layer in {layer.digest: layer for layer in image.layers}.items():
            add_file(archive, blob_path(digest), layer.file)
        config_entry = add_document(_CONFIG_TYPE, config)
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config_entry, "layers": layers}
        entry = add_document(MANIFEST_TYPE, manifest)
        entry["annotations"] = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
        saved = {
            "Config": blob_path(config_entry["digest"]),
            "RepoTags": [] if "@" in name else [name],
            "Layers": [blob_path(layer.digest) for layer in image.layers],
        }
        documents = {
            "oci-layout": {"imageLayoutVersion": "1.0.0"},
            "index.json": {"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": [entry]},
            "manifest.json": [saved],
        }
        for file, document in documents.items():
            add_bytes(archive, file, json.dumps(document).encode())


def blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"
