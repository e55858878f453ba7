"""The exceptions. The native module raises them by name."""


class Error(RuntimeError):
    """Why a call failed. After a mismatch, a lost rank, a timeout or an abort, the communicator has failed for good."""

    __module__ = "tutti_ccl"
    rank: int | None
    """The rank at fault, if there is one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "tutti_ccl"


class InvalidArgumentError(Error, ValueError):
    """An argument was refused before anything was sent. The communicator stays usable."""


class SettingError(Error):
    """A setting has a bad value, or differs between ranks."""


class UsageError(Error):
    """The library was used in a way that it does not allow."""


class MismatchError(Error):
    """Ranks made calls that do not fit together."""


class PeerLostError(Error):
    """A rank that the call needs has died, aborted or left."""


class TimedOutError(Error):
    """Nothing moved for as long as the timeout allows."""


class AbortedError(Error):
    """This rank aborted the communicator."""
