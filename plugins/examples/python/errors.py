"""The plugin API's typed errors: a gRPC status that carries a google.rpc.ErrorInfo."""

from typing import NoReturn

import grpc
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

# The reasons that this worker gives, with the codes that ErrorReason lists for them.
CODES = {
    "ACCOUNT_MISMATCH": code_pb2.FAILED_PRECONDITION,
    "INVALID_REQUEST": code_pb2.INVALID_ARGUMENT,
    "NOT_FOUND": code_pb2.NOT_FOUND,
    "PROGRAM_NOT_FOUND": code_pb2.INVALID_ARGUMENT,
    "TOO_LATE": code_pb2.FAILED_PRECONDITION,
    "UNSUPPORTED": code_pb2.UNIMPLEMENTED,
}


def refuse(context: grpc.ServicerContext, reason: str, message: str) -> NoReturn:
    """Ends the call. Any other exception reaches the core as TRANSIENT."""
    status = status_pb2.Status(code=CODES[reason], message=message)
    info = error_details_pb2.ErrorInfo(domain="leasehold.provider.v1", reason=reason)
    status.details.add().Pack(info)
    context.abort_with_status(rpc_status.to_status(status))
