class NotSplittable(Exception):
    """Splitting the batches would give other weights than one device does."""


NotSplittable.__module__ = "builtins"  # so that it is shown by its name alone
