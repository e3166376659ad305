"""Cleanup, environments, usage and budgets."""

import csv

from playwright.sync_api import expect

from conftest import CONSOLE, cli, click, confirm, fault, owe, row, short, shown


def test_a_leak_shows_at_a_glance_and_is_retried_or_abandoned(page):
    expect(page.get_by_role("heading", name="Nothing is leaking")).to_be_visible()
    with fault("destroys-fail"):
        first, second = owe(), owe()
        expect(page.get_by_role("heading", name="may be leaking")).to_be_visible()
        page.get_by_role("link", name="2 cleanups pending").click()
        expect(row(page, short(first))).to_contain_text("PROVIDER_CREDENTIALS")
        click(row(page, short(first)), "Retry now")
        expect(page.get_by_text("It is still pending")).to_be_visible()
        click(row(page, short(second)), "Abandon")
        confirm(page, "Abandon", Reason="removed by hand")
        expect(row(page, short(second))).to_contain_text("removed by hand")
    click(row(page, short(second)), "Retry now")
    expect(row(page, short(second))).to_have_count(0)
    page.get_by_role("link", name=short(first)).click()
    expect(row(page, "PROVIDER_CREDENTIALS")).to_have_count(2)
    click(page, "Retry now")
    expect(page.locator(".heading .badge")).to_have_text("destroyed")

    page.goto(f"{CONSOLE}/cleanup")
    with fault("add-an-orphan"):
        click(page, "Look for orphans")
    click(page, "Destroy")
    confirm(page, "Destroy")
    expect(page.get_by_text("The last inventory found nothing")).to_be_visible()
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("heading", name="Nothing is leaking")).to_be_visible()


def test_an_environment_is_made_from_its_providers_schema_and_edited(page, name):
    page.goto(f"{CONSOLE}/environments")
    page.get_by_role("link", name="New environment").click()
    page.get_by_label("Provider").select_option("local")
    fields = {
        "Name": name,
        "user": "No Such",
        "Memory": "256MiB",
        "TTL": "10m",
        "A sandbox-hour": "0.25",
    }
    for label, value in fields.items():
        page.get_by_label(label, exact=True).fill(value)
    click(page, "Create")
    expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("user")
    page.get_by_label("user", exact=True).fill("ada")
    click(page, "Create")
    expect(page.get_by_role("heading", level=1)).to_have_text(name)

    cli(f"env update {name} -e", "A=two\nlines")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Memory", exact=True).fill("1GiB")
    cli(f"env update {name} --memory 512MiB")
    click(page, "Save")
    expect(page.get_by_text("has just changed its memory")).to_be_visible()
    page.reload()
    page.get_by_label("Memory", exact=True).fill("")
    page.get_by_label("Most snapshots").fill("0")
    cli(f"env update {name} --max-sandboxes 7")
    click(page, "Save")
    expect(page.locator("[data-key=Settings]")).to_contain_text("memory=4GiB")
    click(page, "Resize")
    confirm(page, "Resize", **{"Sandboxes to keep ready": "1"})
    expect(page.locator("[data-key=Ready] dd")).to_have_text("1")
    spec = shown(f"env get {name}")["environment"]["spec"]
    expected = {
        "config": {"user": "ada"},
        "defaultTtl": "600s",
        "pricePerHour": 0.25,
        "maxSnapshots": 0,
    }
    assert spec.items() >= {**expected, "env": {"A": "two\nlines"}, "maxSandboxes": 7}.items()
    assert "memory" not in spec
    cli(f"env delete {name}")


def test_a_nested_schema_gives_a_field_for_each_key(page, name):
    page.goto(f"{CONSOLE}/environments/new")
    page.get_by_label("Provider").select_option("daytona")
    page.get_by_label("network.block_all").select_option("true")
    page.get_by_label("network.allow_cidrs").fill("192.0.2.0/24\n")
    page.get_by_label("Provider").select_option("local")
    page.get_by_label("Provider").select_option("daytona")
    page.get_by_label("Name", exact=True).fill(name)
    with page.expect_request("**/CreateEnvironment") as sent:
        click(page, "Create")
    network = {"block_all": True, "allow_cidrs": ["192.0.2.0/24"]}
    assert sent.value.post_data_json["spec"]["config"] == {"network": network}
    expect(page.get_by_role("main").get_by_role("alert")).not_to_be_empty()


def test_templates_are_offered_only_where_the_provider_can_capture(page, name):
    cli(f"env create {name} --provider local")
    page.goto(f"{CONSOLE}/environments/default/cloud")
    expect(page.locator("[data-key=Provider] .muted")).to_be_visible()
    expect(page.get_by_role("heading", name="Templates")).to_have_count(0)

    page.goto(f"{CONSOLE}/leases/{cli(f'lease acquire {name} --holder {name}')}")
    click(page, "Capture")
    confirm(page, "Capture", Label="tools")
    expect(page.get_by_text("Captured tools")).to_be_visible()
    page.get_by_role("link", name=name).click()
    click(row(page, "tools"), "Use")
    confirm(page, "Change")
    click(row(page, "tools"), "Stop using")
    confirm(page, "Change")
    click(row(page, "tools"), "Delete")
    confirm(page, "Delete")
    expect(row(page, "tools")).to_have_count(0)


def test_a_delete_asks_for_each_consent_and_reports_each_teardown(page, name):
    cli(f"env create {name} --provider cloud --protected")
    leased = shown(f"lease acquire {name}")["lease"]
    kept = shown(f"lease acquire {name} --reuse-key k")["lease"]
    cli(f"lease release {kept['id']} --keep=stopped --wait")
    page.goto(f"{CONSOLE}/environments/default/{name}/delete")
    delete = page.get_by_role("button", name=f"Delete {name}")
    expect(delete).to_be_disabled()
    cli(f"env update {name} --protected=false")

    page.get_by_label("End 1 lease").check()
    page.get_by_label("Destroy 1 kept sandbox").check()
    late = cli(f"lease acquire {name}")
    delete.click()
    expect(page.get_by_text("more now than you agreed to")).to_be_visible()
    cli(f"lease release {late} --wait")

    page.get_by_label("End 1 lease").check()
    delete.click()
    expect(page.get_by_label("Destroy 1 kept sandbox")).to_be_focused()
    assert shown(f"lease get {leased['id']}")["lease"]["state"] == "LEASE_STATE_ACTIVE"
    with fault("destroys-fail"):
        page.keyboard.press("Space")
        delete.click()
        expect(row(page, "PROVIDER_CREDENTIALS")).to_have_count(2)
        expect(page.get_by_label("Retry 2 pending cleanups")).to_be_visible()
    page.get_by_label("Retry 2 pending cleanups").check()
    delete.click()
    expect(page.get_by_role("heading", name="It is deleted")).to_be_visible()
    for it in (leased, kept):
        expect(row(page, short(it["sandboxId"]))).to_contain_text("gone")


def test_usage_its_csv_and_a_budget(page, name):
    cli(f"env create {name} --provider cloud --price-per-hour 3600")
    cli(f"lease acquire {name} --holder {name} --label team==1+1")
    page.goto(f"{CONSOLE}/usage?environment={name}&period=hour")
    expect(page.get_by_role("img", name="Spend")).to_be_visible()
    page.get_by_role("combobox", name="By").select_option("label")
    page.get_by_label("Label's key").fill("team")
    page.keyboard.press("Enter")
    expect(row(page, "=1+1")).to_be_visible()
    with page.expect_download() as download:
        click(page, "Download CSV")
    [line] = csv.DictReader(download.value.path().read_text().splitlines())
    assert (line["label:team"], float(line["leased_cost"]) > 0) == ("'=1+1", True)

    click(page, "Set a budget")
    confirm(page, "Set", Amount="0.01")
    expect(row(page, "reached")).to_contain_text(name)
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="its budget of 0.01").click()
    click(row(page, "reached"), "Remove")
    confirm(page, "Remove")
    expect(page.get_by_text("nothing limits the cost")).to_be_visible()

    page.goto(f"{CONSOLE}/events?type=budget_reached&environment={name}")
    expect(row(page, "budget_reached")).to_have_count(1)
