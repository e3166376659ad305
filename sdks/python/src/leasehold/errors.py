"""What calls raise. Each message says the cause, and what to do about it."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import grpc
from google.rpc import error_details_pb2, status_pb2

if TYPE_CHECKING:
    from leasehold._values import Result

_BY_REASON: "dict[str, type[LeaseholdError]]" = {}
_ERRNO: Mapping[str, int] = {
    "FILE_NOT_FOUND": errno.ENOENT,
    "PROGRAM_NOT_FOUND": errno.ENOENT,
    "FILE_PERMISSION_DENIED": errno.EACCES,
    "PROGRAM_NOT_EXECUTABLE": errno.EACCES,
    "IS_A_DIRECTORY": errno.EISDIR,
    "NOT_A_DIRECTORY": errno.ENOTDIR,
    "FILE_EXISTS": errno.EEXIST,
    "DIRECTORY_NOT_EMPTY": errno.ENOTEMPTY,
    "NO_SPACE": errno.ENOSPC,
}


class LeaseholdError(Exception):
    """`reason` is one of the API's, such as `QUOTA_EXCEEDED`, and `metadata` comes with it."""

    reason: str = ""
    metadata: Mapping[str, str] = {}

    def __init_subclass__(cls, reasons: str = "") -> None:
        _BY_REASON.update(dict.fromkeys(reasons.split(), cls))


class InvalidArgument(LeaseholdError, ValueError, reasons="INVALID_ARGUMENT INVALID_CONFIG"):
    """The request makes no sense."""


class AccessDenied(LeaseholdError, reasons="UNAUTHENTICATED PERMISSION_DENIED"):
    """The key is unknown, or its role is too low."""


class NotFound(LeaseholdError, LookupError, reasons="NOT_FOUND"):
    """There is no such lease, environment, snapshot or command."""


class AlreadyExists(LeaseholdError, reasons="ALREADY_EXISTS REQUEST_ID_REUSED"):
    """The name or the id was used for something else."""


class LeaseEnded(LeaseholdError, reasons="LEASE_ENDED SANDBOX_UNRECOVERABLE"):
    """The sandbox is no longer yours."""


class QuotaExceeded(LeaseholdError, reasons="QUOTA_EXCEEDED BUDGET_EXCEEDED PROVIDER_QUOTA"):
    """There is no room. `queue=` waits for some."""


class ReuseKeyBusy(LeaseholdError, reasons="REUSE_KEY_BUSY"):
    """Another lease has the key. `metadata["lease_id"]` is that one."""


class Unsupported(LeaseholdError, reasons="CAPABILITY_UNSUPPORTED SYNC_UNSUPPORTED"):
    """The provider cannot do this."""


class Unavailable(
    LeaseholdError,
    reasons="UNAVAILABLE DATABASE_UNAVAILABLE SHUTTING_DOWN OVERLOADED CONFLICT AGENT_FAILED "
    "WORKER_NOT_READY PROVIDER_UNAVAILABLE",
):
    """Something is down. What was safe to repeat has been tried again."""


class TimedOut(LeaseholdError, TimeoutError, reasons="DEADLINE_EXCEEDED PROVIDER_TIMEOUT"):
    """A call took too long, and may or may not have taken effect."""


class PortClosed(LeaseholdError, ConnectionRefusedError, reasons="PORT_CLOSED"):
    """Nothing listens there."""


class CommandLost(LeaseholdError, reasons="EXEC_LOST"):
    """The command is gone without a result, as when its sandbox was restarted."""


class CommandFailed(LeaseholdError):
    """A command that was to be checked has not exited with 0."""

    result: "Result"


class WorkNotPulled(LeaseholdError, reasons="WORK_NOT_PULLED"):
    """Some work is only in the sandbox, which a release will therefore keep."""

    @property
    def reuse_key(self) -> str:
        """A lease with this key resumes the sandbox."""
        return self.metadata["reuse_key"]


class FileError(OSError, LeaseholdError, reasons="FILE_ERROR DIRECTORY_NOT_EMPTY NO_SPACE"):
    """The sandbox's file system has refused. Catch these as the built-in errors that they are."""


class FileNotFound(FileError, FileNotFoundError, reasons="FILE_NOT_FOUND PROGRAM_NOT_FOUND"): ...


class FilePermissionDenied(
    FileError, PermissionError, reasons="FILE_PERMISSION_DENIED PROGRAM_NOT_EXECUTABLE"
): ...


class IsADirectory(FileError, IsADirectoryError, reasons="IS_A_DIRECTORY"): ...


class NotADirectory(FileError, NotADirectoryError, reasons="NOT_A_DIRECTORY"): ...


class FileExists(FileError, FileExistsError, reasons="FILE_EXISTS"): ...


@contextmanager
def translated() -> Iterator[None]:
    """Turns the errors of the stubs in `client.api` into this module's."""
    try:
        yield
    except grpc.RpcError as failure:
        raise _decode(failure) from None


def _decode(failure: Any) -> LeaseholdError:
    info = error_details_pb2.ErrorInfo(reason=failure.code().name)
    for name, value in failure.trailing_metadata() or ():
        if name == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    if info.reason == "UNAVAILABLE" and not info.domain:
        return new_error(
            "the client is closed, or its helper has died; make a new one", info.reason, {}
        )
    # Later lines may be commands to paste.
    first, *rest = (failure.details() or "").split("\n")
    message = "\n".join([f"{first} [{info.reason}]", *rest])
    return new_error(message, info.reason, dict(info.metadata))


def new_error(message: str, reason: str, metadata: Mapping[str, str]) -> LeaseholdError:
    kind, number = _BY_REASON.get(reason, LeaseholdError), _ERRNO.get(reason)
    error = kind(number, message) if number else kind(message)
    error.reason, error.metadata = reason, metadata
    return error
