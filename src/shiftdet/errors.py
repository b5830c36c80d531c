"""The one error type that reaches users as a message rather than a traceback."""


class ShiftdetError(Exception):
    """Something the user can put right. The message names the cause, the file and the remedy."""


class Diverged(ShiftdetError):
    """A loss is no longer finite. The same recipe would end the same way again."""
