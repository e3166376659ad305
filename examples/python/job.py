"""Runs a command on a repository in a leased sandbox, and fetches the commits that it makes.

    python job.py ENVIRONMENT REPOSITORY VARIABLE=SECRET COMMAND...

It uses only grpcio and the stubs that protoc generates. docs/calling.md explains it.
"""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import grpc
from leasehold.v1 import (
    exec_pb2,
    exec_pb2_grpc,
    file_pb2,
    file_pb2_grpc,
    lease_pb2,
    lease_pb2_grpc,
    sandbox_pb2,
    sandbox_pb2_grpc,
)

KEY = [("authorization", f"Bearer {os.environ['LEASEHOLD_TOKEN']}")]

# Every call made here is safe to repeat, so gRPC itself may sit out a restart of the server.
RETRIES = {
    "name": [{}],
    "waitForReady": True,
    "retryPolicy": {
        "maxAttempts": 5,
        "initialBackoff": "0.5s",
        "maxBackoff": "5s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
}


def connect(address: str) -> grpc.Channel:
    options = [("grpc.service_config", json.dumps({"methodConfig": [RETRIES]}))]
    if address.startswith("https://"):
        authority = os.environ.get("LEASEHOLD_CA_CERT")
        tls = grpc.ssl_channel_credentials(Path(authority).read_bytes() if authority else None)
        return grpc.secure_channel(address.removeprefix("https://"), tls, options)
    # For a Unix socket, gRPC's default is the path, which is no valid host name.
    return grpc.insecure_channel(address, [*options, ("grpc.default_authority", "localhost")])


def git(repository: str, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", repository, *arguments], text=True).strip()


def renew(channel: grpc.Channel, lease: lease_pb2.Lease, done: threading.Event) -> None:
    """Nothing else renews a lease. Three tries in each TTL let two of them fail."""
    period = lease.ttl.ToTimedelta().total_seconds() / 3
    request = lease_pb2.RenewLeaseRequest(lease_id=lease.id)
    while not done.wait(period):
        try:
            lease_pb2_grpc.LeaseServiceStub(channel).RenewLease(request, period, KEY)
        except grpc.RpcError as error:
            print(f"a renewal failed: {error.details()}", file=sys.stderr)


def stage(channel: grpc.Channel, lease_id: str, repository: str, scratch: Path) -> None:
    """Sends the history of HEAD as a bundle, and checks it out in `repo`."""
    git(repository, "bundle", "create", "--quiet", str(scratch / "in.bundle"), "HEAD")
    with tarfile.open(scratch / "in.tar", "w") as archive:
        archive.add(scratch / "in.bundle", "in.bundle")
    script = "git init -q repo && git -C repo pull -q ../in.bundle HEAD"
    start = file_pb2.SyncInStart(lease_id=lease_id, commands=[{"argv": ["sh", "-c", script]}])

    def parts() -> Iterator[file_pb2.SyncInRequest]:
        yield file_pb2.SyncInRequest(start=start)
        digest = hashlib.sha256()
        with open(scratch / "in.tar", "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
                yield file_pb2.SyncInRequest(archive=chunk)
        yield file_pb2.SyncInRequest(sha256=digest.digest())

    file_pb2_grpc.FileServiceStub(channel).SyncIn(parts(), 600, KEY)


def start(channel: grpc.Channel, lease: lease_pb2.Lease, command: exec_pb2.Command) -> None:
    """Starts the command detached, with a timeout that leaves time to fetch its work."""
    left = lease.max_expire_time.ToSeconds() - time.time()
    command.timeout.FromSeconds(max(1, int(left - min(600, left / 4))))
    request = exec_pb2.StartExecRequest(lease_id=lease.id, exec_id="job", command=command)
    exec_pb2_grpc.ExecServiceStub(channel).StartExec(request, 60, KEY)


def follow(channel: grpc.Channel, lease_id: str) -> int:
    """Prints each byte of the command's output once, through any cut."""
    execs = exec_pb2_grpc.ExecServiceStub(channel)
    position = exec_pb2.AttachExecRequest(lease_id=lease_id, exec_id="job")
    while True:
        try:
            for part in execs.AttachExec(position, metadata=KEY):
                if part.HasField("result"):
                    result: exec_pb2.ExecResult = part.result
                    return result.exit_code
                sys.stdout.buffer.write(part.stdout)
                sys.stderr.buffer.write(part.stderr)
                sys.stdout.flush()
                sys.stderr.flush()
                position.stdout_offset += len(part.stdout) + part.stdout_gap
                position.stderr_offset += len(part.stderr) + part.stderr_gap
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
        time.sleep(1)


def fetch(channel: grpc.Channel, lease_id: str, repository: str, base: str, scratch: Path) -> None:
    """Brings the commits since `base` to a ref of their own. No branch or file changes."""
    # An empty file stands for no commits, since git refuses to bundle none.
    script = """: > ../out.bundle
        [ "$(git rev-list --count "$0..HEAD")" = 0 ] || git bundle create ../out.bundle "$0..HEAD"
    """
    command = exec_pb2.Command(argv=["sh", "-c", script, base], cwd="repo")
    request = exec_pb2.RunRequest(lease_id=lease_id, command=command)
    bundled = exec_pb2_grpc.ExecServiceStub(channel).Run(request, 600, KEY)
    if bundled.result.exit_code != 0:
        sys.exit(f"the commits could not be bundled: {bundled.stderr}")

    wanted = file_pb2.SyncOutRequest(lease_id=lease_id, paths=[b"out.bundle"])
    digest, expected = hashlib.sha256(), b""
    with open(scratch / "out.tar", "wb") as file:
        for part in file_pb2_grpc.FileServiceStub(channel).SyncOut(wanted, 600, KEY):
            digest.update(part.archive)
            file.write(part.archive)
            expected = part.sha256
    if digest.digest() != expected:
        sys.exit("the commits were damaged on their way")
    # What comes out of a sandbox is untrusted: take one plain file, by a name of our choosing.
    with tarfile.open(scratch / "out.tar", "r:") as archive:
        member = archive.getmember("out.bundle")
        if not member.isfile() or member.size == 0:
            return
        archive.extract(member, scratch, set_attrs=False)
    ref = f"refs/leasehold/{lease_id}"
    git(repository, "fetch", "--quiet", "--no-tags", str(scratch / "out.bundle"), f"HEAD:{ref}")
    print(f"the commits are at {ref}", file=sys.stderr)


def check_nothing_is_left(channel: grpc.Channel, lease_id: str) -> None:
    """Only the history of HEAD is fetched. Any other work is a reason to keep the sandbox."""
    script = "git status --short && git log --oneline --all --not HEAD"
    command = exec_pb2.Command(argv=["sh", "-c", script], cwd="repo")
    request = exec_pb2.RunRequest(lease_id=lease_id, command=command)
    left = exec_pb2_grpc.ExecServiceStub(channel).Run(request, 600, KEY)
    if left.stdout or left.result != exec_pb2.ExecResult(exit_code=0):
        sys.exit(f"this work is not in the commits:\n{left.stdout}{left.stderr}")


def keep(channel: grpc.Channel, lease: lease_pb2.Lease) -> None:
    """Ends the lease but keeps its sandbox, and says how to get back in."""
    key = f"unpulled-{lease.id}"
    # Every provider can keep a sandbox running. KEEP_MODE_STOPPED costs less, where it is offered.
    release = lease_pb2.ReleaseLeaseRequest(
        lease_id=lease.id, keep=lease_pb2.KEEP_MODE_RUNNING, reuse_key=key
    )
    lease_pb2_grpc.LeaseServiceStub(channel).ReleaseLease(release, 60, KEY)
    request = sandbox_pb2.GetSandboxRequest(sandbox_id=lease.sandbox_id)
    sandbox = sandbox_pb2_grpc.SandboxServiceStub(channel).GetSandbox(request, 60, KEY).sandbox
    # A sandbox is resumed only if it can cover the new lease's TTL.
    until = min(sandbox.idle_expire_time.ToSeconds(), lease.max_expire_time.ToSeconds() - 60)
    print(
        f"The sandbox is kept until {time.strftime('%FT%TZ', time.gmtime(until))}. To get in:\n"
        f"  leasehold lease acquire {lease.environment} --reuse-key {key} --ttl 1m",
        file=sys.stderr,
    )


def main(environment: str, repository: str, secret: str, *argv: str) -> int:
    variable, _, name = secret.partition("=")
    command = exec_pb2.Command(argv=argv, cwd="repo", secret_env={variable: name})
    base = git(repository, "rev-parse", "HEAD")
    channel = connect(os.environ.get("LEASEHOLD_ADDR", "127.0.0.1:7420"))
    leases = lease_pb2_grpc.LeaseServiceStub(channel)

    # With a request_id, an acquire that is sent again makes no second lease.
    request = lease_pb2.AcquireLeaseRequest(environment=environment, request_id=str(uuid.uuid4()))
    lease = leases.AcquireLease(request, 600, KEY).lease
    done = threading.Event()
    threading.Thread(target=renew, args=(channel, lease, done), daemon=True).start()
    holds_work = False
    try:
        with tempfile.TemporaryDirectory() as scratch:
            stage(channel, lease.id, repository, Path(scratch))
            start(channel, lease, command)
            holds_work = True
            code = follow(channel, lease.id)
            fetch(channel, lease.id, repository, base, Path(scratch))
            check_nothing_is_left(channel, lease.id)
            holds_work = False
            return code
    finally:
        done.set()
        if holds_work:
            keep(channel, lease)
        else:
            leases.ReleaseLease(lease_pb2.ReleaseLeaseRequest(lease_id=lease.id), 60, KEY)


if __name__ == "__main__":
    if len(sys.argv) < 5 or "=" not in sys.argv[3]:
        sys.exit(__doc__)
    try:
        sys.exit(main(*sys.argv[1:]))
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
