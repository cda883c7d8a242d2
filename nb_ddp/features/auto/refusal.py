class NotSplittable(Exception):
    """The cell cannot run on several ranks and give what one device gives."""


NotSplittable.__module__ = "builtins"  # so that it is shown by its name alone


class Objection(BaseException):
    """Ends a trial, whatever the model's own code catches. Its words follow "because it"."""
