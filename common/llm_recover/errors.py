"""The errors whose message alone tells a user what went wrong."""


class RecoverError(Exception):
    """Base of every error that this project raises on purpose."""


class UsageError(RecoverError):
    """An option, flag or installed version that recovery cannot work with."""


class ProtocolError(RecoverError):
    """A peer sent something that is not a valid message."""


class VersionError(ProtocolError):
    """A peer speaks another version of the protocol."""


class GmsError(RecoverError):
    """GMS refused a request or could not be reached."""


class DeviceError(RecoverError):
    """A memory operation failed."""


class OutOfMemoryError(DeviceError):
    """The device has no room. Worth retrying while a dead process's memory is reclaimed."""


class RebuildError(RecoverError):
    """A model could not be rebuilt on the meta device. The ordinary loader may yet work."""


class SnapshotError(RecoverError):
    """A capture or a restore failed."""


class UnusableSnapshotError(SnapshotError):
    """The snapshot is stale or damaged, so that another attempt would fail too."""
