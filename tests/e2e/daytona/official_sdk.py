"""Drives two fakes with Daytona's own SDK: `official_sdk.py KEY SOUND_URL FAULTY_URL`.

If the fake and the worker shared a misreading of the API, this client would not.
"""

import asyncio
import sys
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from daytona import (
    CreateSandboxFromImageParams,
    CreateSandboxFromSnapshotParams,
    Daytona,
    DaytonaConfig,
    DaytonaError,
    DaytonaNotFoundError,
    FileDownloadRequest,
    ListSandboxesQuery,
    Resources,
    Sandbox,
    SessionExecuteRequest,
)

BINARY = bytes(range(256)) * 20


def connect(key: str, url: str) -> Daytona:
    # Without a URL the SDK would reach for Daytona's cloud.
    assert urlsplit(url).hostname == "127.0.0.1", url
    return Daytona(DaytonaConfig(api_key=key, api_url=url, target="us"))


def refusal(call: Callable[[], object]) -> DaytonaError | None:
    try:
        call()
    except DaytonaError as error:
        return error
    return None


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def lifecycle(daytona: Daytona) -> Sandbox:
    labels = {"suite": "sdk"}
    named = CreateSandboxFromSnapshotParams(name="one", snapshot="daytona-small", labels=labels)
    sandbox = daytona.create(named)
    assert "already exists" in str(refusal(lambda: daytona.create(named)))
    image = CreateSandboxFromImageParams(image="debian:13", resources=Resources(cpu=2))
    image.labels = labels
    built = daytona.create(image)
    assert (daytona.get("one").id, built.cpu) == (sandbox.id, 2)
    listed = daytona.list(ListSandboxesQuery(labels=labels, limit=1))
    assert sorted(it.id for it in listed) == sorted([sandbox.id, built.id])
    built.delete()
    until(lambda: isinstance(refusal(built.refresh_data), DaytonaNotFoundError))

    sandbox.stop()
    assert "Is the Sandbox started?" in str(refusal(sandbox.get_work_dir))
    sandbox.start()
    sandbox.refresh_activity()
    sandbox.set_ttl(30)
    assert daytona.get("one").auto_destroy_at
    access = sandbox.create_ssh_access(5)
    assert access.token in access.ssh_command
    sandbox.revoke_ssh_access(access.token)
    return sandbox


def files(sandbox: Sandbox) -> None:
    assert sandbox.get_work_dir() == sandbox.get_user_home_dir() == "/home/daytona"
    sandbox.fs.create_folder("made/here", "755")
    sandbox.fs.upload_file(BINARY, "made/here/file")
    asked = [FileDownloadRequest(source=path) for path in ("made/here/file", "missing")]
    found, missing = sandbox.fs.download_files(asked)
    assert found.result == BINARY and missing.error and not missing.result
    ran = sandbox.process.exec(
        "wc -c <file; echo $A >&2; exit 3", "/home/daytona/made/here", {"A": "b"}
    )
    assert (ran.exit_code, ran.result) == (3, f"{len(BINARY)}\nb\n")
    assert sandbox.process.exec("true", cwd="/tmp/nowhere").exit_code == -1
    assert "timeout" in str(refusal(lambda: sandbox.process.exec("sleep 60", timeout=1)))


def sessions(sandbox: Sandbox) -> None:
    process = sandbox.process
    process.create_session("s")

    def start(command: str) -> str:
        request = SessionExecuteRequest(command=command, run_async=True)
        return process.execute_session_command("s", request).cmd_id

    first = SessionExecuteRequest(command=r"kept=yes; printf 'a\0b'; cat; (exit 4)")
    ran = process.execute_session_command("s", first)
    assert (ran.exit_code, ran.stdout) == (4, "ab\n")

    reader = start('read -r line; echo "$kept $line"; echo done >&2')
    until(lambda: not refusal(lambda: process.send_session_command_input("s", reader, "typed")))
    stdout: list[str] = []
    stderr: list[str] = []
    asyncio.run(process.get_session_command_logs_async("s", reader, stdout.append, stderr.append))
    assert sorted("".join(stdout).splitlines()) == ["typed", "yes typed"], stdout
    assert ("".join(stderr), process.get_session_command("s", reader).exit_code) == ("done\n", 0)

    # An `exit` ends the session's shell, and the command never gets a code.
    leaver = start("echo $$ >shell; exit 5")
    process.exec("until [ -s shell ] && [ ! -e /proc/$(cat shell) ]; do sleep 0.05; done")
    assert process.get_session_command("s", leaver).exit_code is None
    assert "exit 5" in process.get_session("s").commands[-1].command
    process.delete_session("s")


def snapshots(daytona: Daytona, sandbox: Sandbox) -> None:
    sandbox.create_snapshot("captured")
    until(lambda: not refusal(lambda: daytona.snapshot.get("captured")))
    copy = daytona.create(CreateSandboxFromSnapshotParams(snapshot="captured"))
    assert copy.fs.download_file("made/here/file") == BINARY
    copy.delete()
    assert [it.name for it in daytona.snapshot.list().items] == ["captured"]
    daytona.snapshot.delete(daytona.snapshot.get("captured"))


def faults(daytona: Daytona) -> None:
    named = CreateSandboxFromSnapshotParams(name="left")
    assert "failed to start" in str(refusal(lambda: daytona.create(named)))
    sandbox = daytona.get("left")
    assert sandbox.recoverable
    # The SDK gives up on the stale error, and the recovery works all the same.
    assert "no space left" in str(refusal(sandbox.recover))
    until(lambda: daytona.get("left").state == "started")
    sandbox.refresh_data()

    # The SDK takes a capture that failed for a success.
    sandbox.create_snapshot("lost")
    assert isinstance(refusal(lambda: daytona.snapshot.get("lost")), DaytonaNotFoundError)
    sandbox.fs.upload_file(BINARY, "file")
    assert refusal(lambda: sandbox.fs.download_file("file"))
    sessions(sandbox)
    sandbox.delete()


def main(key: str, sound_url: str, faulty_url: str) -> None:
    daytona = connect(key, sound_url)
    sandbox = lifecycle(daytona)
    files(sandbox)
    sessions(sandbox)
    snapshots(daytona, sandbox)
    sandbox.delete()
    faults(connect(key, faulty_url))


if __name__ == "__main__":
    main(*sys.argv[1:])
