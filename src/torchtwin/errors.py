"""The errors that torchtwin raises on purpose. The command line prints them and exits with status 2."""


class TorchtwinError(Exception):
    """Bad input or usage. The message names the file, the cause and the remedy."""


class ScriptError(TorchtwinError):
    """The user's own command failed, or ended before it had given what was asked of it."""
