"""Chromium, and the stack that `gateway::console::in_a_browser` has started."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

CONSOLE = "http://localhost/console"
MARKUP = "<img src=x onerror=alert(1)>"
# The console and the previews are the only hosts that there are.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP localhost {0}, MAP *.preview.test {0}, MAP * ~NOTFOUND".format(
        os.environ["GATEWAY"]
    ),
]

expect.set_options(timeout=45_000)


def cli(line, *more, key=None, stdin=""):
    words = [os.environ["LEASEHOLD_BINARY"], *shlex.split(line), *more]
    env = {**os.environ, "LEASEHOLD_TOKEN": key or os.environ["LEASEHOLD_TOKEN"]}
    run = subprocess.run(words, env=env, input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    return run.stdout.strip()


def shown(line):
    return json.loads(cli(line, "--json"))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def sync():
    # Twice, since the first may be seen in a listing that began before the fault's file was made.
    for _ in range(2):
        Path("faults/sync").touch()
        until(lambda: not Path("faults/sync").exists())


@contextlib.contextmanager
def fault(name):
    path = Path("faults", name)
    path.touch()
    sync()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        sync()


def owe(environment="cloud"):
    """A sandbox whose first destroy has failed. Call it while destroys fail."""
    lease = shown(f"lease acquire {environment}")["lease"]
    cli(f"lease release {lease['id']}")
    until(lambda: "CREDENTIALS" in cli(f"cleanup get {lease['sandboxId']}"))
    return lease["sandboxId"]


def short(whole):
    return f"{whole[:13]}…{whole[-4:]}"


def click(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def confirm(page, action, **fields):
    dialog = page.get_by_role("dialog")
    for label, value in fields.items():
        dialog.get_by_label(label, exact=True).fill(value)
    click(dialog, action)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def sign_in(browser):
    """Opens a page for a key. Any error, alert or request to elsewhere fails the test."""
    contexts, faults = [], []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def open_page(key=None, link=None):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 800}))
        page = contexts[-1].new_page()
        page.set_default_timeout(45_000)
        page.on("console", note)
        page.on("pageerror", lambda it: faults.append(it.stack))
        page.on("dialog", lambda it: faults.append(it.message))
        page.on("request", lambda it: it.url.startswith(CONSOLE) or faults.append(it.url))
        page.goto(link or cli("console", key=key))
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(sign_in):
    return sign_in()


@pytest.fixture
def name():
    """A name that no other test has. The leases of that holder are released afterwards."""
    name = f"t{uuid.uuid4().hex[:6]}"
    yield name
    cli(f"lease release --holder {name} --wait")
