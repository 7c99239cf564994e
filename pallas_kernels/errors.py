"""The one way to report a mistake."""


class UserError(ValueError):
    """A mistake that the user can mend. Its message is one line: the cause, then the mend."""
