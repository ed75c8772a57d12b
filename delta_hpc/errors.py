"""The failures that a user can act on, each with its exit status."""


class DeltaError(Exception):
    """A failure whose message is all that the user needs."""

    exit_status = 1


class InputError(DeltaError, ValueError):
    """Bad input or config. The message names the file, column or key, and what to do."""

    exit_status = 2


class Interrupted(DeltaError):
    """A signal stopped the run after it had saved its work."""

    exit_status = 75  # EX_TEMPFAIL: run it again
