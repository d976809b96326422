import os

import pytest

from gpuyard.bundle import own_images
from gpuyard.bundle import upstream as product
from gpuyard.bundle.oci import add_bytes, writing_layer
from gpuyard.bundle.registry import Reference
from gpuyard.spec.schema import Mirrors
from tests.bundle.upstream import Upstream


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def upstream(monkeypatch):
    """It has all that the default bundle needs, and gpuyard's pins are those of its files."""
    served = Upstream()
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}")
    base = served.publish_image("library/python", "3")
    monkeypatch.setattr(product, "BASE_IMAGE", f"docker.io/library/python:3@{base}")
    monkeypatch.setattr(own_images, "_write_dependencies", _no_dependencies)
    monkeypatch.setattr(own_images, "_environment_with_gpuyard", lambda: [("opt/gpuyard/bin/gpuyard", b"")])
    contents = product.UpstreamBundle(Mirrors(), None).contents
    for key, checksums in served.publish_programs(contents).items():
        monkeypatch.setitem(product.RELEASES, key, product.RELEASES[key] | checksums)
    for image in map(Reference.parse, contents.images):
        if image.registry != "localhost":
            served.publish_image(image.repository, image.version)
    yield served
    served.close()


def _no_dependencies(architecture, path):
    """The real image is slow to build, and the tests in lab and cluster run it."""
    with writing_layer(path) as layer:
        add_bytes(layer, "dependencies", architecture.encode())


@pytest.fixture
def from_upstream(upstream):
    return lambda kubernetes=None, images=(), **mirrors: product.UpstreamBundle(
        Mirrors(**upstream.mirrors | mirrors), kubernetes, images
    )
