"""Usage: browse.py LEASEHOLD VITE LINK. Edits an app in a sandbox while Chromium previews it."""

import shutil
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

LEASEHOLD, VITE, LINK = sys.argv[1:]
QUIET = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]


def leasehold(*words, stdin=""):
    run = subprocess.run(
        [LEASEHOLD, *words], input=stdin, stdout=subprocess.PIPE, text=True, check=True
    )
    return run.stdout.strip()


def write(name, text):
    leasehold("exec", lease, "-i", "--", "tee", name, stdin=text)


def show(word):
    write(
        "main.js", f"document.querySelector('h1').textContent = '{word}'\nimport.meta.hot.accept()"
    )


lease = leasehold("lease", "acquire", "local", "--egress", "none", "--holder", "browser")
write("index.html", '<h1></h1><script type="module" src="/main.js"></script>')
show("first")
leasehold("exec", lease, "--detach", "--", VITE)
leasehold("ports", lease, "--wait", "5173")
url, sibling = leasehold("url", lease, "5173"), leasehold("url", lease, "5173")

expect.set_options(timeout=60_000)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
    page = browser.new_page()
    with page.expect_console_message(lambda it: it.text == "[vite] connected.", timeout=60_000):
        page.goto(url)
    expect(page.locator("h1")).to_have_text("first")

    page.evaluate("window.survives = true")
    show("second")
    expect(page.locator("h1")).to_have_text("second")
    assert page.evaluate("window.survives"), "the page was loaded again"

    page.evaluate("document.cookie = 'own=1'; document.cookie = 'wide=1; domain=localhost'")
    assert page.evaluate("document.cookie") == "own=1"
    for other in [sibling, "http://localhost" + url.split("localhost")[1] + "healthz"]:
        page.goto(other)
        assert page.evaluate("document.cookie") == "", other

    # The link that `dev` printed.
    page.goto(LINK)
    page.get_by_role("link", name="Leases").click()
    expect(page.get_by_role("row").last).to_contain_text("browser")
    browser.close()
print("done")
