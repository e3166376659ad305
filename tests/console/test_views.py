"""Every view, opened by its URL in both themes and on a phone.

With LEASEHOLD_TEST_SCREENSHOTS set to a directory, it leaves a picture of each there.
"""

import os

from playwright.sync_api import expect

from conftest import CONSOLE, cli, fault, owe

LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "phone": ("light", 375)}
UNNAMED = """[...document.querySelectorAll("a, button, input, select, textarea")]
    .filter((it) => !it.labels?.length && !it.ariaLabel)
    .filter((it) => !(it.matches("a, button") && it.textContent))
    .map((it) => it.outerHTML)"""


def test_every_view_has_a_url_fits_the_screen_and_names_its_controls(page, name):
    cli(f"env create {name} --provider local --warm-pool 1 --price-per-cpu-hour 1.5")
    cli(f"budget set 50 --per month --env {name}")
    cli(f"secret set {name}", stdin="x")
    lease = cli(
        f"lease acquire {name} --holder {name} --label team=search --label long={'x' * 200}"
    )
    cli(f"exec {lease} -- sh -c 'mkdir src; echo hello >notes.txt'")
    cli(f"exec {lease} --detach --id server -- python3 -um http.server 3000")
    cli(f"template capture {lease} --label tools")
    with fault("destroys-fail"):
        owed = owe()
    one, environment = f"leases/{lease}", f"environments/default/{name}"
    views = {
        "overview": "",
        **{it: it for it in ("leases", "cleanup", "environments", "events", "secrets", "keys")},
        "usage": "usage?period=hour",
        "lease": one,
        **{it: f"{one}/{it}" for it in ("commands", "files", "ports")},
        "attempts": f"cleanup/{owed}",
        "environment": environment,
        "new": "environments/new",
        **{it: f"{environment}/{it}" for it in ("edit", "delete")},
    }
    for view, path in views.items():
        page.goto(f"{CONSOLE}/{path}")
        heading = page.get_by_role("heading", level=1)
        expect(heading).to_be_visible()
        expect(heading).not_to_contain_text("page")
        assert page.evaluate(UNNAMED) == [], view
        backgrounds = set()
        for look, (scheme, width) in LOOKS.items():
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 720})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (view, look)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            if directory := os.environ.get("LEASEHOLD_TEST_SCREENSHOTS"):
                page.screenshot(path=f"{directory}/{view}-{look}.png", caret="initial")
        assert len(backgrounds) == 2
    cli(f"cleanup retry {owed}")
    cli(f"env delete {name} --revoke-leases --destroy-sandboxes --destroy-templates")


def test_a_page_that_was_opened_in_an_outage_comes_by_itself(page):
    with fault("core-is-down"):
        page.goto(f"{CONSOLE}/environments/new")
        expect(page.get_by_role("heading", level=1)).to_have_text("Waiting for Leasehold")
    expect(page.get_by_role("heading", level=1)).to_have_text("New environment")


def test_a_wrong_address_says_what_to_do(page):
    for path, words in [
        ("nowhere", "Check the address"),
        ("leases/%E0", "Start over"),
        ("leases/1", "must be a UUID"),
        ("leases?environment=No+Such", "Clear the filters"),
    ]:
        page.goto(f"{CONSOLE}/{path}")
        expect(page.get_by_role("main")).to_contain_text(words)
