"""The lists of --dependency, such as `afterok:7:8,afterany:9_2`."""

from gpuyard.common import lazy_re as re
from gpuyard.common.json_types import Json

FIELDS = {
    "after": "after_start",
    "afterany": "after",
    "afterok": "after_ok",
    "afternotok": "after_failure",
    "aftercorr": "after_each_ok",
}
"""The field of a submission for each of Slurm's kinds."""


def parse_dependencies(text: str) -> Json:
    """Return every dependency field of a submission, so that the result can also replace a job's own."""
    fields: Json = {**{field: [] for field in FIELDS.values()}, "singleton": False}
    if "?" in text:
        raise ValueError("a job waits for all of its dependencies here, so join them with commas")
    if "+" in text:
        raise ValueError("a delay after another job is not supported; use --begin, or sleep in the script")
    kind = "afterany"
    for entry in filter(None, text.strip().lower().split(",")):
        words = entry.split(":")
        if entry == "singleton":
            fields["singleton"] = True
            continue
        # Bare ids go with the kind before them.
        kind = words.pop(0) if words[0] in FIELDS else kind
        jobs = [re.fullmatch(r"([0-9]{1,18})(?:_(?:\*|([0-9]{1,18})))?", word) for word in words]
        if not jobs or not all(jobs):
            raise ValueError(f"give singleton, or KIND:ID[:ID...], where KIND is one of {', '.join(FIELDS)}")
        fields[FIELDS[kind]] += [
            f"{job[1]}.{job[2]}" if job[2] else int(job[1]) for job in jobs if job and int(job[1])
        ]
    return fields
