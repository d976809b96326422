"""What plans need to know about apt and dnf. scripts/apt.sh and scripts/dnf.sh run them on the host."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote, urlsplit

OWN_FILE = "# Written by gpuyard, which replaces it.\n"

ConfigFiles = list[tuple[str, str | None, str]]
"""The path, content and mode of each file. With no content, the file is removed."""


@dataclass(frozen=True)
class Repository:
    name: str
    root: str
    """The address of the vendor's server or of its mirror. It can hold credentials."""
    folder: str
    key: str
    """The signing key, as a path below the root."""
    apt_suite: str = "/"
    signs_rpms: bool = True
    """False if only the index is signed."""
    dnf_priority: int | None = None
    """Below 99, its packages win over the system's, whatever their versions."""

    @property
    def public_root(self) -> str:
        parts = urlsplit(self.root.rstrip("/"))
        return self.root.rstrip("/").replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)

    @property
    def url(self) -> str:
        return f"{self.public_root}/{self.folder}"

    @property
    def key_url(self) -> str:
        return f"{self.root.rstrip('/')}/{self.key}"

    @property
    def credentials(self) -> tuple[str, str]:
        parts = urlsplit(self.root)
        return unquote(parts.username or ""), unquote(parts.password or "")


@dataclass(frozen=True)
class Preference:
    """One of apt's pins. For each version of a package, the first that matches counts."""

    packages: str
    pin: str
    priority: int


class PackageManager(ABC):
    format: Literal["deb", "rpm"]
    boot_tool: Literal["update-grub", "grubby"]
    """The program with which its systems change the kernel's arguments."""
    version_separator: str

    def at_version(self, package: str, version: str) -> str:
        """Return the word that installs a package at a version, which may end in `*`."""
        return f"{package}{self.version_separator}{version}"

    @abstractmethod
    def headers_package(self, kernel: str) -> str:
        """Return the name of a kernel's headers package, without the kernel's release."""

    @abstractmethod
    def repository_files(self, repository: Repository) -> ConfigFiles:
        """Return the files that add a repository. Credentials go where only root can read them."""

    def keyring(self, repository: Repository) -> str | None:
        """Return where gpuyard must put the signing key, unless the package manager fetches it itself."""
        return None

    def pin_files(self, name: str, *preferences: Preference) -> ConfigFiles:
        """Return the files that make some versions preferred. Only apt needs any."""
        return []


class Apt(PackageManager):
    format, boot_tool, version_separator = "deb", "update-grub", "="

    def headers_package(self, kernel: str) -> str:
        return "linux-headers"

    def repository_files(self, repository: Repository) -> ConfigFiles:
        name, (user, password) = repository.name, repository.credentials
        entry = f"deb [signed-by={self.keyring(repository)}] {repository.url} {repository.apt_suite}\n"
        login = f"machine {repository.public_root} login {user} password {password}\n" if user else None
        return [
            (f"/etc/apt/sources.list.d/{name}.list", OWN_FILE + entry, "644"),
            (f"/etc/apt/auth.conf.d/{name}.conf", login, "600"),
        ]

    def keyring(self, repository: Repository) -> str:
        return f"/etc/apt/keyrings/{repository.name}.{'gpg' if repository.key.endswith('.deb') else 'asc'}"

    def pin_files(self, name: str, *preferences: Preference) -> ConfigFiles:
        text = OWN_FILE + "\n".join(
            f"Package: {each.packages}\nPin: {each.pin}\nPin-Priority: {each.priority}\n"
            for each in preferences
        )
        return [(f"/etc/apt/preferences.d/{name}", text, "644")]


class Dnf(PackageManager):
    format, boot_tool, version_separator = "rpm", "grubby", "-"

    def headers_package(self, kernel: str) -> str:
        return "kernel-uek-devel" if "uek" in kernel else "kernel-devel"

    def repository_files(self, repository: Repository) -> ConfigFiles:
        name, (user, password) = repository.name, repository.credentials
        check = "gpgcheck=1" if repository.signs_rpms else "repo_gpgcheck=1\ngpgcheck=0"
        text = f"{OWN_FILE}[{name}]\nname={name}\nbaseurl={repository.url}\n{check}\n"
        text += f"gpgkey={repository.public_root}/{repository.key}\n"
        if repository.dnf_priority:
            text += f"priority={repository.dnf_priority}\n"
        if user:
            text += f"username={user}\npassword={password}\n"
        return [(f"/etc/yum.repos.d/{name}.repo", text, "600" if user else "644")]


# By the id of each system in the catalog.
PACKAGE_MANAGERS: dict[str, PackageManager] = {"debian": Apt(), "ubuntu": Apt(), "rhel": Dnf()}
