import hashlib
import io
import json
import tarfile


def read_image(path):
    """Its name, its config and its files, after checking each digest."""
    with tarfile.open(path) as archive:

        def blob(entry):
            data = archive.extractfile(f"blobs/{entry['digest'].replace(':', '/')}").read()
            assert (f"sha256:{hashlib.sha256(data).hexdigest()}", len(data)) == (
                entry["digest"],
                entry["size"],
            )
            return data

        (entry,) = json.load(archive.extractfile("index.json"))["manifests"]
        manifest, files = json.loads(blob(entry)), {}
        for layer in manifest["layers"]:
            with tarfile.open(fileobj=io.BytesIO(blob(layer))) as content:
                files |= {each.name: content.extractfile(each).read() for each in content if each.isfile()}
        return entry["annotations"]["io.containerd.image.name"], json.loads(blob(manifest["config"])), files
