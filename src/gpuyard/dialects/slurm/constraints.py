"""The expressions of --constraint, such as `a100|h100` or `ib&(v100|a100)`."""

from gpuyard.common import lazy_re as re

Alternatives = list[list[str]]
"""A host must have every feature of one of the lists."""

_FORM = "join features with & or |, as in ib&(a100|h100)"
_MAX_LENGTH = 1000
_MAX_DEPTH = 20
_MAX_ALTERNATIVES = 256


def parse_constraint(text: str) -> Alternatives:
    """As in Slurm, `&` and `|` bind equally, from left to right. A comma is `&`, and `[]` group too."""
    if re.search(r"\*[0-9]", text):
        raise ValueError("all hosts of a job are alike here, so leave out the counts")
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is longer than the limit of {_MAX_LENGTH} characters")
    tokens = re.findall(r"[\w.:=+/-]+|\S", text.translate(str.maketrans("[],", "()&")))[::-1]
    alternatives = _expression(tokens, 0)
    if tokens:
        raise ValueError(_FORM)
    return alternatives


def _expression(tokens: list[str], depth: int) -> Alternatives:
    result = _term(tokens, depth)
    while tokens and tokens[-1] in "&|":
        operator, right = tokens.pop(), _term(tokens, depth)
        result = result + right if operator == "|" else [one + other for one in result for other in right]
        if len(result) > _MAX_ALTERNATIVES:
            raise ValueError(f"it has more than the limit of {_MAX_ALTERNATIVES} alternatives")
    return result


def _term(tokens: list[str], depth: int) -> Alternatives:
    token = tokens.pop() if tokens else ""
    if re.match(r"\w", token):
        return [[token]]
    if token == "(" and depth < _MAX_DEPTH:
        inside = _expression(tokens, depth + 1)
        if tokens and tokens.pop() == ")":
            return inside
    raise ValueError(_FORM)
