"""What a job asked for in Slurm's own terms. It is stored with the job, so a new field needs a default."""

from gpuyard.common.json_types import Json
from gpuyard.dialects.slurm.constraints import parse_constraint
from gpuyard.dialects.slurm.gres import parse_resources
from gpuyard.dialects.slurm.values import MAX_COUNT

DEFAULT_QOS = "normal"
_MAX_TEXT = 1 << 16


class SlurmRequest:
    """None stands for an option that was not given, which decides whether its variable is set."""

    is_batch: bool = False
    """It runs a script of sbatch's, and not only steps."""
    nodes: int | None = None
    max_nodes: int | None = None
    ntasks: int | None = None
    ntasks_per_node: int | None = None
    ntasks_per_gpu: int | None = None
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    min_cpus: int | None = None
    overcommit: bool = False
    gpus: int | None = None
    """In all."""
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    gpu_type: str | None = None
    gres: str | None = None
    """As it was written. Its GPUs are also in `gpus_per_node`."""
    mem_mib: int | None = None
    """0 is all of a host's memory."""
    mem_per_cpu_mib: int | None = None
    mem_per_gpu_mib: int | None = None
    tmp_mib: int | None = None
    licenses: str | None = None
    constraint: str | None = None
    qos: str | None = None
    clusters: str | None = None
    dependency: str | None = None
    comment: str | None = None
    wckey: str | None = None

    # The modules `dataclasses` and `typing` are slow to import.
    def __init__(self, **given: object) -> None:
        vars(self).update(given)

    def given(self) -> Json:
        """The fields that differ from their defaults. `SlurmRequest(**given)` is the request again."""
        return {name: value for name, value in vars(self).items() if value is not getattr(SlurmRequest, name)}


def checked_request(fields: Json) -> SlurmRequest:
    """Make a request of fields that came from outside. A ValueError names the one that is wrong."""
    for name, value in fields.items():
        kind = SlurmRequest.__annotations__.get(name)
        if kind is None or not isinstance(value, kind):
            raise ValueError(f"{name[:100]} is not a field of a Slurm request, or has the wrong type")
        if isinstance(value, str) and not (value.isprintable() and len(value) <= _MAX_TEXT):
            raise ValueError(f"{name} must be one line of up to {_MAX_TEXT} characters")
        allowed = range(2**40) if name.endswith("_mib") else range(1, MAX_COUNT + 1)
        if type(value) is int and value not in allowed:
            raise ValueError(f"{name} is out of range")
    request = SlurmRequest(**fields)
    parse_resources(request.gres or "")
    parse_resources(request.licenses or "")
    parse_constraint(request.constraint or "any")
    return request
