"""What must hold without the caller's thought."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import restart_core, until
from opentelemetry import trace

from leasehold import AsyncClient, Client, errors

WAIT = "echo before; echo once >>count; until [ -e go ]; do sleep 0.05; done; echo after; cat count"


@pytest.mark.parametrize("how", ["kill", "drain"])
def test_a_restart_of_the_core_is_invisible(client, box, how):
    def meanwhile():
        until(lambda: box.files.exists("count"))
        restart_core(how)
        box.files.write("go", "")

    box.files.mkdir("other")
    followed = box.start(WAIT, cwd="other").output()
    assert next(followed).text == "before\n"
    with box.files.watch("other") as events:
        thread = threading.Thread(target=meanwhile)
        thread.start()
        assert box.run(WAIT).stdout == "before\nafter\nonce\n"
        thread.join()
        assert any(it.kind == "overflow" for it in events)
    restart_core(how)
    box.files.write("other/go", "")
    assert "".join(it.text for it in followed) == "after\nonce\n"
    restart_core(how)
    with client.lease(holder=how):
        assert len(client.leases(holder=how)) == 1


def test_a_lease_is_renewed_while_the_program_is_stopped(client):
    program = """import leasehold, signal
box = leasehold.Client().lease(holder='stopped', ttl=3)
signal.raise_signal(signal.SIGSTOP)"""
    with subprocess.Popen([sys.executable, "-c", program]) as child:
        os.waitpid(child.pid, os.WUNTRACED)
        [lease] = client.leases(holder="stopped")
        until(
            lambda: (
                client.leases(holder="stopped")[0].expire_time.seconds
                > lease.expire_time.seconds + 3
            )
        )
        child.send_signal(signal.SIGCONT)
    assert not client.leases(holder="stopped")


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_lease_is_released_however_the_program_ends(client, end):
    # A shell's background job, which these tests may be, inherits an ignored SIGINT.
    program = f"""import leasehold, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
leasehold.Client().lease(holder='{end}').run('sleep 600')"""
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True) as child:
        until(lambda: any(it.work_dir for it in client.leases(holder=f"{end}")))
        os.killpg(child.pid, end)
    assert child.returncode == -end
    until(lambda: not client.leases(holder=f"{end}"))


def test_work_that_cannot_be_pulled_is_kept(client, repo):
    with pytest.raises(errors.WorkNotPulled, match="link") as caught, client.lease() as box:
        box.push(repo)
        box.run("ln -s /etc/precious link")
        box.pull(repo)
    key = caught.value.reuse_key
    assert key in str(caught.value)
    with client.lease(reuse_key=key) as box:
        assert box.run("readlink link").stdout == "/etc/precious\n"
        box.destroy()


def test_a_private_stack_serves_previews_and_stays_only_for_work(repo, tmp_path, monkeypatch):
    (stacks := tmp_path / "stacks").mkdir()
    monkeypatch.setenv("TMPDIR", str(stacks))
    with Client.local() as client, client.lease() as box:
        box.start(["python3", "-m", "http.server", "3000"])
        box.wait_for_port(3000)
        host = box.url(3000).split("/")[2]
        request = urllib.request.Request(
            f"http://127.0.0.1:{host.split(':')[1]}", headers={"Host": host}
        )
        assert (
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status == 200
        )
    assert not [*stacks.glob("leasehold-run-*")]

    with pytest.raises(errors.WorkNotPulled) as caught, Client.local() as client:
        box = client.lease()
        box.run("ln -s /etc/precious link")
        box.pull(repo)
    for name in ["LEASEHOLD_ADDR", "LEASEHOLD_TOKEN"]:
        monkeypatch.delenv(name)
    dev = re.search("leasehold (dev .*)", str(caught.value))[1].split()
    program = [
        Path(sys.executable).with_name("leasehold"),
        *dev,
        "--listen=127.0.0.1:0",
        "--http-listen=127.0.0.1:0",
    ]
    with subprocess.Popen(program, stdout=subprocess.PIPE) as server:
        try:
            assert b"ready" in server.stdout.readline()
            with Client().lease(reuse_key=caught.value.reuse_key) as box:
                assert box.run("readlink link").stdout == "/etc/precious\n"
        finally:
            server.terminate()


def test_a_trace_is_passed_on(client):
    parent = trace.SpanContext(0x5D4C, 1, is_remote=True, trace_flags=trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(parent)), pytest.raises(errors.LeaseholdError):
        client.lease(image="127.0.0.1:9/refused")
    assert f"{0x5D4C:032x}" in Path(os.environ["LEASEHOLD_TEST_CONTROL"], "core-0.log").read_text()


def test_a_forked_child_and_a_closed_client_end_nothing_twice():
    program = """import leasehold, os, sys
with leasehold.Client() as client, client.lease() as box:
    os.fork() or sys.exit()
    os.wait()
    box.run("true", check=True)
    client.close()
box.run("true")"""
    ended = subprocess.run([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True)
    assert ended.stderr.endswith("the client is closed, or its helper has died; make a new one\n")


def test_a_keep_is_never_pretended_and_leaves_no_command_running(client):
    box = client.lease(holder="gone")
    client.release_holder("gone")
    with pytest.raises(errors.LeaseEnded, match="not kept"):
        box.keep("gone")
    with ThreadPoolExecutor() as threads, client.lease() as box:
        running = threads.submit(box.run, "touch started; sleep 600")
        until(lambda: box.files.exists("started"))
        box.keep("running", "running")
        assert isinstance(running.exception(), errors.LeaseEnded)
    with client.lease(reuse_key="running") as box:
        assert not box.processes()
        box.destroy()


def test_asyncio(client):
    made_outside_the_loop = AsyncClient()

    async def main():
        async with made_outside_the_loop as client:
            boxes = await asyncio.gather(*(client.lease(holder="asyncio") for _ in range(10)))
            results = await asyncio.gather(*(box.run(["echo", box.id]) for box in boxes))
            assert [it.stdout.strip() for it in results] == [box.id for box in boxes]
            await asyncio.gather(*(box.release() for box in boxes))

            async with client.lease() as box, box.start("echo streamed") as process:
                assert [it.text async for it in process.output()] == ["streamed\n"]
                running = asyncio.create_task(box.run("touch started; setsid sleep 778; true"))
                while not await box.files.exists("started"):
                    await asyncio.sleep(0.05)
                running.cancel()
                await box.run(
                    "while grep -qs 'sleep.77[8]' /proc/*/cmdline; do sleep 0.05; done",
                    timeout=60,
                    check=True,
                )

        # At each moment of an acquire.
        async with AsyncClient() as client:
            for turn in range(30):
                acquiring = client.lease(holder="asyncio", reuse_key=f"{turn}" * (turn % 2))
                with suppress(TimeoutError):
                    await (await asyncio.wait_for(acquiring, turn / 500)).release()

    asyncio.run(main())
    assert not client.leases(holder="asyncio")
    for turn in range(1, 30, 2):
        with suppress(errors.NotFound):
            client.destroy_kept(f"{turn}")
