"""Signing in, what each role sees, and what a preview can do to the console."""

from playwright.sync_api import expect

from conftest import CONSOLE, cli, click, confirm, row, shown


def test_a_link_signs_in_once_and_leaves_no_token_behind(sign_in):
    link = cli("console")
    page = sign_in(link=link)
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    assert page.url == f"{CONSOLE}/"
    [cookie] = page.context.cookies()
    readable = page.evaluate("document.cookie + JSON.stringify({...localStorage})")
    assert cookie["httpOnly"]
    assert not any(it in readable for it in (cookie["value"], "lhc-", "lhi-", "lh_"))

    late = sign_in(link=link)
    expect(late.get_by_text("used up")).to_be_visible()
    late.goto(cli("console"))
    expect(late.get_by_role("heading", level=1)).to_have_text("Overview")

    click(page, "Sign out")
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert page.context.cookies() == []


def test_a_link_replaces_a_session_only_with_consent_and_ends_what_other_tabs_began(page):
    page.goto(f"{CONSOLE}/secrets")
    click(page, "New secret")
    other = page.context.new_page()
    other.goto(cli("console", key=cli("key create --role admin --tenant other")))
    expect(other.get_by_role("dialog")).to_contain_text("You are signed in as operator")
    expect(other.locator(".account")).to_contain_text("operator")
    confirm(other, "Sign in")
    for tab in (other, page):
        expect(tab.locator(".account")).to_contain_text("admin of other")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_each_role_is_shown_only_what_it_can_do(sign_in, name):
    lease = cli(f"lease acquire local --holder {name}")
    caller = sign_in(cli("key create --role caller"))
    menu = caller.get_by_role("navigation", name="Main").get_by_role("link")
    expect(menu).to_have_text(["Leases", "Environments"])
    caller.goto(f"{CONSOLE}/leases/{lease}")
    expect(row(caller, "lease acquiring")).to_be_visible()
    expect(caller.locator("main button")).to_have_text(["Renew", "Fork", "Release"])
    caller.goto(f"{CONSOLE}/environments/default/local")
    expect(caller.get_by_role("heading", name="Warm pool")).to_be_visible()
    expect(caller.locator("main button, main .button")).to_have_text(["Its leases"])
    caller.goto(f"{CONSOLE}/usage")
    expect(caller.get_by_text("needs the role admin")).to_be_visible()

    stranger = sign_in(cli("key create --role admin --tenant other"))
    expect(stranger.get_by_role("link", name="Keys")).to_have_count(0)
    stranger.goto(f"{CONSOLE}/leases/{lease}")
    expect(stranger.get_by_text("There is no lease")).to_be_visible()


def test_keys_and_secrets(page, sign_in, name):
    page.get_by_role("link", name="Keys").click()
    click(page, "New key")
    confirm(page, "Create", **{"What it is for": name})
    key = page.locator("pre.token").text_content()
    click(page, "Close")
    theirs = sign_in(key)
    click(row(page, name), "Revoke")
    confirm(page, "Revoke")
    expect(row(page, name)).to_contain_text("revoked")
    expect(theirs.get_by_role("heading", level=1)).to_have_text("Sign in")

    page.get_by_role("link", name="Secrets").click()
    click(page, "New secret")
    confirm(page, "Store", Name=name, Value=" two\nlines")
    click(row(page, name), "Close")
    expect(row(page, name)).to_contain_text("closed")
    script = 'printf "[%s]" "$S"'
    assert cli(f"run --secret-env S={name} -- sh -c", script) == "[ two\nlines]"
    click(row(page, name), "Delete")
    confirm(page, "Delete")
    expect(row(page, name)).to_have_count(0)


def test_a_preview_can_neither_call_nor_frame_the_console(page, name):
    lease = cli(f"lease acquire local --holder {name}")
    cli(f"exec {lease} --detach -- python3 -m http.server 3000")
    page.goto(f"{CONSOLE}/leases/{lease}/ports")
    click(row(page, "3000"), "Make a preview")
    with page.context.expect_page() as opened:
        page.get_by_role("dialog").get_by_role("link").click()
    preview = opened.value
    expect(preview.get_by_role("heading")).to_contain_text("Directory listing")
    assert preview.evaluate("window.opener") is None

    forge = """([url, body]) =>
        fetch(url, {method: "POST", mode: "no-cors", credentials: "include", body})"""
    release = f"{CONSOLE}/api/LeaseService/ReleaseLease"
    preview.evaluate(forge + ".then(() => 0, () => 0)", [release, f'{{"lease_id": "{lease}"}}'])
    assert shown(f"lease get {lease}")["lease"]["state"] == "LEASE_STATE_ACTIVE"
    frame = """src => new Promise((onload) =>
        document.body.append(Object.assign(document.createElement("iframe"), {src, onload})))"""
    preview.evaluate(frame + ".then(() => 0)", f"{CONSOLE}/")
    assert preview.frames[1].url != f"{CONSOLE}/"

    click(page, "Close")
    click(page, "Revoke")
    expect(page.get_by_role("heading", name="Previews")).to_have_count(0)
