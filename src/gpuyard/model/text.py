"""Wording shared by messages."""


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def printable(text: str) -> str:
    """Make text safe for a terminal: control characters and undecodable bytes appear as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
