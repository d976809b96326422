"""gpuyard's images by the users' recipe. Their base is a stand-in, so no registry is needed."""

from functools import cache

from gpuyard.bundle.oci import Image, Layer
from gpuyard.bundle.own_images import OwnImages
from tests.tools.table import BASE_IMAGE

NAME, TAG = "localhost/gpuyard", "lab"


@cache
def stand_in_base(architecture="x86_64"):
    settings = {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"], "Cmd": ["python3"]}
    return Image(architecture, [Layer.read(BASE_IMAGE.folder / "base.tar")], settings)


def own_images():
    return OwnImages(BASE_IMAGE.folder.name, stand_in_base)


class BuiltImage:
    def __init__(self, folder):
        self._path = folder / "image.tar"
        own_images().write_gpuyard_image(self._path, "x86_64", f"{NAME}:{TAG}")

    def archive(self):
        return self._path
