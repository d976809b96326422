"""Lists of generic resources and licences, such as `gpu:a100:2,nvme:1`."""

from gpuyard.dialects.slurm.values import number_and_unit

_NAME_MARKS = ".+@-"


class Resource:
    def __init__(self, name: str, type: str | None, amount: int) -> None:
        self.name, self.type, self.amount = name, type, amount


def parse_resources(text: str) -> list[Resource]:
    """Read entries of the form `name[:type][:count]`. `=` may stand before the count."""
    if text.strip().lower() in ("", "none"):
        return []
    resources = []
    for entry in filter(None, text.split(",")):
        entry = entry.strip()
        words = (entry[5:] if entry.startswith(("gres:", "gres/")) else entry).replace("=", ":").split(":")
        count = number_and_unit(words[-1], 12) if len(words) > 1 else None
        names = words[:-1] if count else words
        if len(names) > 2 or not all(map(_is_name, names)):
            raise ValueError("give NAME[:TYPE][:COUNT], such as gpu:2 or gpu:a100:2")
        amount = count[0] << 10 * " KMGT".index(count[1] or " ") if count else 1
        resources.append(Resource(names[0], names[1] if len(names) > 1 else None, amount))
    return resources


def _is_name(word: str) -> bool:
    is_known = all(each.isalnum() or each in f"_{_NAME_MARKS}" for each in word)
    return is_known and bool(word) and word[0] not in _NAME_MARKS


def parse_gpus(text: str) -> list[Resource]:
    """Read entries of the form `[type:]count`."""
    try:
        return parse_resources(",".join(f"gpu:{entry.removeprefix('gpu:')}" for entry in text.split(",")))
    except ValueError:
        raise ValueError("give [TYPE:]COUNT, such as 2 or a100:2") from None
