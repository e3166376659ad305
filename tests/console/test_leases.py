"""The list of leases, and one lease."""

from playwright.sync_api import expect

from conftest import CONSOLE, MARKUP, cli, click, confirm, fault, row, short, shown


def test_the_list_is_live_and_searched_by_keyboard_and_its_url_keeps_the_search(page, name):
    page.goto(f"{CONSOLE}/leases")
    search = page.get_by_label("Search")
    expect(search).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type(f"run={name}")
    lease = cli(f"lease acquire cloud --holder {name} --label run={name} --label", f"x={MARKUP}")
    other = cli(f"lease acquire cloud --holder {name}")
    expect(row(page, name)).to_have_count(2)
    expect(search).to_be_focused()
    expect(search).to_have_value(f"run={name}")

    page.keyboard.press("Enter")
    expect(row(page, name)).to_have_count(1)
    page.reload()
    expect(row(page, name)).to_contain_text(MARKUP)
    search.fill(other)
    search.press("Enter")
    expect(row(page, short(other))).to_be_visible()
    page.go_back()
    expect(row(page, short(lease))).to_be_visible()
    expect(search).to_have_value(f"run={name}")

    cli(f"lease release {lease}")
    expect(page.get_by_text("No lease matches")).to_be_visible()
    page.get_by_label("Show").select_option("all")
    expect(row(page, name)).to_contain_text("released")


def test_filters_keep_what_is_typed_and_a_typo_can_be_mended(page):
    page.goto(f"{CONSOLE}/leases")
    page.get_by_label("Search").fill("nobody")
    page.keyboard.press("Tab")
    page.keyboard.type("No Such")
    expect(page.get_by_text("No lease matches")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text('not "No Such"')
    page.get_by_label("Environment").fill("local")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_be_empty()


def test_a_long_list_has_pages(page, name):
    first = cli(f"lease acquire cloud --holder {name}")
    for _ in range(50):
        cli(f"lease acquire cloud --holder {name}")
    page.goto(f"{CONSOLE}/leases?search={name}")
    expect(row(page, name)).to_have_count(50)
    page.get_by_role("link", name="Next page").press("Enter")
    expect(row(page, name)).to_have_count(1)
    expect(row(page, short(first))).to_be_visible()


def test_renew_fork_and_release(page, name):
    lease = cli(f"lease acquire local --holder {name}")
    page.goto(f"{CONSOLE}/leases/{lease}")
    expect(page.get_by_role("meter", name="Memory")).to_be_visible()
    click(page, "Renew")
    confirm(page, "Renew", For="soon")
    expect(page.get_by_role("dialog")).to_contain_text("write it like 90s")
    confirm(page, "Renew", For="1h 30m")
    expect(page.get_by_text("It now expires")).to_be_visible()
    assert shown(f"lease get {lease}")["lease"]["ttl"] == "5400s"

    click(page, "Fork")
    confirm(page, "Fork", Children="2")
    children = page.get_by_role("dialog").get_by_role("link")
    expect(children).to_have_count(2)
    assert len(set(children.all_text_contents())) == 2
    children.first.click()
    expect(page.get_by_text("Forked from")).to_be_visible()
    click(page, "Release")
    confirm(page, "Release")
    expect(row(page, "sandbox destroyed")).to_be_visible()
    assert len(shown(f"lease list --holder {name}")["leases"]) == 2


def test_output_is_live_and_is_text_and_goes_on_when_the_core_returns(page, name):
    lease = cli(f"lease acquire local --holder {name}")
    script = r"""printf '\033[31m%s\033[0m\n' "$0"
        until [ -e go ]; do sleep 0.1; done; echo second >&2; exit 3"""
    cli(f"exec {lease} --detach --id job -- sh -c", script, MARKUP)
    page.goto(f"{CONSOLE}/leases/{lease}/commands")
    log = page.get_by_role("log")
    expect(log).to_have_text(MARKUP)
    with fault("core-is-down"):
        expect(page.get_by_role("alert")).to_contain_text("comes back by itself")
        expect(log).to_have_text(MARKUP)
    expect(page.get_by_role("alert")).to_be_empty()
    cli(f"exec {lease} --detach --id next -- sh -c 'touch go; echo third'")
    expect(row(page, "next").first).to_contain_text("exit 0")
    expect(page.get_by_text("It has ended: exit 3")).to_be_visible()
    assert log.text_content() == f"{MARKUP}\nsecond\n"
    expect(row(page, "it exited with 3")).to_be_visible()
    page.get_by_role("link", name="Follow the latest").click()
    expect(log).to_have_text("third")


def test_a_flood_of_output_leaves_its_end_and_a_progress_bar_its_last_state(page, name):
    lease = cli(f"lease acquire local --holder {name}")
    script = r"until [ -e go ]; do sleep 0.1; done; seq 3000000; printf '1\r50\r100\r\n'"
    cli(f"exec {lease} --detach -- sh -c", script)
    page.goto(f"{CONSOLE}/leases/{lease}/commands")
    expect(page.get_by_text("Following…")).to_be_visible()
    cli(f"exec {lease} -- touch go")
    expect(page.get_by_text("It has ended: exit 0")).to_be_visible()
    lines = page.get_by_role("log").text_content().splitlines()
    assert (lines[-2:], len(lines) < 5000) == (["3000000", "100"], True)


def test_files_are_shown_as_text(page, name):
    lease = cli(f"lease acquire local --holder {name}")
    script = """mkdir "a #?&%"; echo "$0" >"a #?&%/$0"; head -c 9 /dev/zero >zeros
        mkdir many; ln -s many link; cd many; seq 1500 | xargs touch"""
    cli(f"exec {lease} -- sh -c", script, MARKUP)
    page.goto(f"{CONSOLE}/leases/{lease}/files")
    page.get_by_role("link", name="a #?&%").click()
    page.get_by_role("link", name=MARKUP).click()
    page.reload()
    expect(page.locator("pre")).to_have_text(MARKUP)
    for query, words in [
        ("file=zeros", "are not text"),
        ("file=link", "only 1,000 of its entries"),
        ("path=/missing", "/missing"),
    ]:
        page.goto(f"{CONSOLE}/leases/{lease}/files?{query}")
        expect(page.locator(".notice, .empty")).to_contain_text(words)


def test_looking_at_a_lease_does_not_wake_it_unasked(page, name):
    lease = cli(f"lease acquire local --holder {name} --sleep-after 1s")
    page.goto(f"{CONSOLE}/leases/{lease}/files")
    expect(page.locator(".heading .badge")).to_have_text("asleep")
    page.get_by_role("link", name="Look anyway").click()
    expect(page.get_by_text("This directory is empty")).to_be_visible()
