"""The error whose message is all that a user needs."""


class UserError(ValueError):
    """Something the user gave is wrong. The command line prints it without a traceback."""
