"""The errors that Stillframe raises on purpose. Each message names the cause and the remedy."""


class StillframeError(Exception):
    """The base of every expected failure. Commands print its message, with no traceback."""


class InputError(StillframeError, ValueError):
    """A request that cannot be answered as it stands. `param` names the field at fault, where one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PackageError(StillframeError):
    """A package that is missing, damaged, or built for another machine."""


class NumericError(StillframeError):
    """The model's arithmetic overflowed, so there is no answer."""


def install_extra(name: str) -> str:
    """The remedy for a missing extra. It gives no name, as the one on PyPI is not this project's."""
    return f"Add the extra from the folder, wheel or URL that you installed, as in: pip install '.[{name}]'"
