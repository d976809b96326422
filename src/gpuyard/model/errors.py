"""Errors whose message is meant for the user."""


class GpuyardError(Exception):
    """Something was refused or failed. The message is one line, and names the remedy."""


class CaptureError(GpuyardError):
    """A saved capture can't be read."""


class RefusedError(GpuyardError):
    """A request is understood, but could never be met."""


class NotFoundError(GpuyardError):
    """A job or token does not exist."""


class StorageError(GpuyardError):
    """The database could not be opened or written."""
