"""A real Chromium for the inspector. CI sets REQUIRE_BROWSER, so that there a skip is a failure."""

import os
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def tab():
    """One tab for all the tests, since opening another takes longer than most of them."""
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        give_up("needs Chromium: install it, or set CHROMIUM to its path")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        permissions = ["clipboard-read", "clipboard-write"]
        yield browser.new_page(reduced_motion="reduce", permissions=permissions)


@pytest.fixture
def visit(tab):
    """Open the inspector at a view, and check that it raises nothing and asks no other server."""
    origins, faults, requests = [], [], []
    listeners = {
        "request": lambda x: requests.append(x.url),
        "pageerror": lambda x: faults.append(x),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def visit(server, path="inspect", **fields):
        origins.append(f"{server.url}/")
        tab.goto(f"{server.url}/{path}#{urlencode(fields)}")
        return settled(tab)

    tab.set_viewport_size({"width": 1366, "height": 900})
    yield visit
    tab.unroute_all(behavior="ignoreErrors")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []
    assert all(url.startswith(tuple(origins)) for url in requests), "it must work offline"


def settled(page):
    page.wait_for_function("() => !document.querySelector('[aria-busy=true]')")
    return page


def enter(field, text):
    field.fill(text)
    field.press("Enter")
    return settled(field.page)
