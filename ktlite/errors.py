"""Errors that are shown to the user as one message, without a traceback."""


class KtliteError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class ConfigError(KtliteError):
    """A setting is unknown, malformed or impossible on this machine."""


class CheckpointError(KtliteError):
    """The model's files are missing, damaged or of a kind that ktlite does not run."""


class ExpertReadError(CheckpointError):
    """An expert that RAM lacks could not be read. The requests that need it fail, and the server goes on."""
