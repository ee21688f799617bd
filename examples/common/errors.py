"""The error for mistakes that the person running an example can mend."""


class InputError(Exception):
    """A bad file, folder or flag. The command line prints it without a traceback."""
