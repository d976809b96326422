"""Checking the address of a PostgreSQL database, which is shown in messages and stored in plain files."""

from urllib.parse import parse_qs, urlsplit

DATABASE_VARIABLE = "GPUYARD_DATABASE"
PASSWORD_FILE_VARIABLE = "GPUYARD_DATABASE_PASSWORD_FILE"
_EXAMPLE = "give an address such as postgresql://gpuyard@db.example.com/gpuyard"


def checked_url(text: str) -> str:
    """Raises ValueError, with a message that never repeats the text."""
    url = text.strip()
    if not (url.startswith(("postgresql://", "postgres://")) and url.isprintable()) or " " in url:
        raise ValueError(_EXAMPLE)
    try:
        options = parse_qs(urlsplit(url).query)
    except ValueError:
        raise ValueError(_EXAMPLE) from None
    # A password may hold any character, so this does not go by what `urlsplit` takes for the host.
    user, has_user, _ = url.partition("://")[2].partition("@")
    if (has_user and ":" in user and "?user=" not in user) or options.keys() & {"password", "sslpassword"}:
        raise ValueError("leave the password out of the address, and give it in PGPASSWORD")
    return url
