"""The module `re`, imported at its first use. It would add a quarter to the time of `qsub` or `sbatch`."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from re import *  # noqa: F403
else:

    def __getattr__(name):
        if name.startswith("__"):
            raise AttributeError(name)
        import re

        globals()[name] = getattr(re, name)
        return globals()[name]
