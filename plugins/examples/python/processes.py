"""Runs a command, and finds its descendants again by a mark in their environment."""

import contextlib
import fcntl
import os
import selectors
import signal
import subprocess
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import grpc
from leasehold.provider.v1 import provider_pb2 as pb


def kill_marked(name: str, value: str) -> None:
    """Kills every process that has this variable, in whatever session it is."""
    mark = f"{name}={value}".encode()
    found = True
    while found:  # Again, for those that were forked meanwhile.
        found = False
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if mark in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                    os.kill(int(pid), signal.SIGKILL)
                    found = True


class Command:
    """One command, from its start to its result."""

    def __init__(self, argv: list[str], cwd: str, env: dict[str, str]) -> None:
        self.id = str(uuid.uuid4())
        self.ended = threading.Event()
        self.process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=env | {"EXAMPLE_COMMAND": self.id},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.timed_out = False

    def kill(self) -> None:
        """Kills it and its descendants, unless it has ended: then its children run on."""
        if not self.ended.is_set():
            self.process.kill()
            kill_marked("EXAMPLE_COMMAND", self.id)

    def feed(self, requests: Iterator[pb.ExecRequest]) -> None:
        """Passes on input and signals. Only close_stdin ends the input of a running command."""
        stdin = self.process.stdin
        assert stdin
        with contextlib.suppress(grpc.RpcError):
            for request in requests:
                with contextlib.suppress(BrokenPipeError, ProcessLookupError):
                    match request.WhichOneof("input"):
                        case "stdin" if not stdin.closed:
                            stdin.write(request.stdin)
                            stdin.flush()
                        case "close_stdin":
                            stdin.close()
                        case "signal" if not self.ended.is_set():
                            os.killpg(self.process.pid, request.signal)
        self.ended.wait()
        with contextlib.suppress(BrokenPipeError):
            stdin.close()

    def watch(self, timeout: float | None) -> None:
        """Waits for the exit, apart from the output, which a slow reader may hold up."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.timed_out = True
            self.kill()
            self.process.wait()
        self.ended.set()

    def output(self) -> Iterator[pb.ExecResponse]:
        """Yields all that it wrote, and then its result. gRPC asks only as fast as it can send."""
        assert self.process.stdout and self.process.stderr
        with selectors.DefaultSelector() as pipes:
            pipes.register(self.process.stdout, selectors.EVENT_READ, "stdout")
            pipes.register(self.process.stderr, selectors.EVENT_READ, "stderr")
            last_round = False
            while not last_round:
                # A child may hold the pipes open, so the exit ends this. One more read of a
                # pipe's capacity gets all that the command wrote.
                last_round = self.ended.is_set()
                for pipe, _ in pipes.select(0 if last_round else 0.02):
                    if chunk := os.read(pipe.fd, fcntl.fcntl(pipe.fd, fcntl.F_GETPIPE_SZ)):
                        response = pb.ExecResponse()
                        setattr(response, pipe.data, chunk)
                        yield response
                    else:
                        pipes.unregister(pipe.fileobj)
        code = self.process.returncode
        result = pb.ExecResult(exit_code=code) if code >= 0 else pb.ExecResult(signal=-code)
        result.timed_out = self.timed_out
        yield pb.ExecResponse(result=result)
