"""The spec's `[queue]` table."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from gpuyard.common.database_urls import checked_url
from gpuyard.spec.fields import USER_PATTERN, HostPath, Line, Size, Table


class Queue(Table):
    """The queue that `gpuyard up` starts."""

    address: Line | None = None
    """The name or IP address at which users reach the server. By default its host's, or a load balancer's."""
    port: Annotated[int, Field(ge=30000, le=32767)] = 30750
    """The server's port on every host. A load balancer has port 8750."""
    user: Annotated[str, Field(pattern=USER_PATTERN)] | None = None
    """Whom your jobs run as. By default your own name if the hosts know it, or else your SSH login."""
    image: Line | None = None
    """The image of jobs that name none, in place of the bundle's."""
    host: Line | None = None
    """The host that keeps the server's database. By default the first control-plane host."""
    database: Annotated[Line, AfterValidator(checked_url)] | None = None
    """A PostgreSQL database for the queue and its standby. `up` takes the password from PGPASSWORD."""
    storage_class: Line | None = None
    """The storage class of the server's volume, in place of a folder on `host` or the default class."""
    storage_gb: Size = 20
    """The size of a volume from a storage class, in GiB."""
    shared_folders: list[HostPath] | None = None
    """The folders that all hosts share, which jobs get. By default `up` finds them."""
    settings: dict[str, Any] = {}
    """Any key of the server's config.toml."""
    chart: dict[str, Any] = {}
    """Any value of the Helm chart."""
