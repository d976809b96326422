"""The cloud-init that gives a vGPU guest its driver and licence, and a cluster's VM its login."""

import re
import shlex

from gpuyard.common.json_types import Json
from gpuyard.platforms.pools import read_token
from gpuyard.platforms.ssh_key import SshKey
from gpuyard.platforms.yaml_text import yaml_text
from gpuyard.spec.rules import installer_name
from gpuyard.spec.yaook import Guest

_SCRIPT = "/usr/local/sbin/install-vgpu-driver"
_INSTALL = {
    ".run": 'sh "$file" --silent ${dkms:+--dkms}',
    ".deb": 'apt-get install -y "./$file"',
    ".rpm": 'dnf install -y "./$file"',
}
_TEMPLATE = """\
#!/bin/sh
set -eu
export DEBIAN_FRONTEND=noninteractive
if command -v apt-get > /dev/null; then
  apt-get update
  apt-get install -y curl gcc make dkms "linux-headers-$(uname -r)"
  export dkms=yes
else
  dnf install -y gcc make elfutils-libelf-devel "kernel-devel-$(uname -r)"
fi
cd "$(mktemp -d -p /var/tmp)"
file=driver{suffix}
curl --fail --silent --show-error --location --globoff --retry 5 --output "$file" {url}
echo "{sha256}  $file" | sha256sum --check
modprobe -r nouveau || true
{install}
mkdir -p /etc/nvidia
echo FeatureType=1 > /etc/nvidia/gridd.conf
systemctl restart nvidia-gridd
"""


def branch_in(name: str) -> int | None:
    """Read the driver's branch from the file name of one of NVIDIA's installers."""
    found = re.search(r"(?<![0-9.])([3-9][0-9]{2})\.[0-9]{2,3}", installer_name(name))
    return int(found[1]) if found else None


def cloud_init(guest: Guest | None, key: SshKey | None = None) -> str:
    """Write a VM's user data, with a vGPU's driver and a login for gpuyard. It is empty if it has neither."""
    config = _driver_config(guest) if guest else {}
    if key:
        user = {
            "name": key.user,
            "shell": "/bin/bash",
            "sudo": "ALL=(ALL) NOPASSWD:ALL",
            "ssh_authorized_keys": [key.public],
        }
        config |= {"users": ["default", user], "ssh_pwauth": False}
    return "#cloud-config\n" + yaml_text(config) if config else ""


def _driver_config(guest: Guest) -> Json:
    suffix = installer_name(guest.driver_url)[-4:]
    script = _TEMPLATE.format(
        suffix=suffix, url=shlex.quote(guest.driver_url), sha256=guest.driver_sha256, install=_INSTALL[suffix]
    )
    files = [
        {"path": "/etc/modprobe.d/no-nouveau.conf", "content": "blacklist nouveau\n"},
        {"path": _SCRIPT, "permissions": "0700", "content": script},
    ]
    if guest.licence_token:
        # The mode is the one that NVIDIA's licensing guide prescribes.
        path = "/etc/nvidia/ClientConfigToken/client_configuration_token.tok"
        files.append({"path": path, "permissions": "0744", "content": read_token(guest.licence_token)})
    return {"write_files": files, "runcmd": [[_SCRIPT]]}
