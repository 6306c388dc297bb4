"""The inspector in a real Chromium. CI sets REQUIRE_BROWSER, so that there a skip is a failure."""

import os
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

import einfold

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        give_up("needs Chromium: install it, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser):
    expect.set_options(timeout=30_000)
    with browser.new_context() as context:
        origins, faults, requests = [], [], []
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", lambda error: faults.append(error.error))

        def visit(server, **fields):
            origins.append(f"{server.url}/")
            page = context.new_page()
            page.goto(f"{server.url}/inspect#{urlencode(fields)}")
            return page

        yield visit
        assert faults == []
        assert all(url.startswith(tuple(origins)) for url in requests), "it must work offline"


def test_it_draws_two_strategies_with_their_steps_and_shares_them_by_address(server, visit):
    page = visit(server)
    page.get_by_label("Equation").fill("ab,bc,cd->ad")
    page.get_by_label("Shapes").fill("100x2 2x100 100x3")
    for side, optimize in [("left", "auto"), ("right", False)]:
        plan = einfold.plan("ab,bc,cd->ad", (100, 2), (2, 100), (100, 3), optimize=optimize)
        panel = page.locator(f"#{side}")
        expect(panel.locator("dd").first).to_have_text(f"{plan.multiply_adds:,}")
        expect(panel.locator("svg .operand")).to_have_count(3)
        expect(panel.locator("svg path")).to_have_count(4)
        for row, step in zip(panel.locator("tbody tr").all(), plan.steps, strict=True):
            cells = row.locator("td").all_inner_texts()
            assert cells[1:5] == ["".join(step[g]) for g in ("batch", "rows", "columns", "summed")]
            assert cells[5].startswith(f"{step['multiply_adds']:,}")
            assert cells[6].endswith("B")
            assert cells[7] == step["kernel"]
    expect(page.locator("#right .comparison")).to_contain_text("41.67 times")

    page.locator("#left").get_by_label("Strategy").fill("[(0, 1), (0, 1)]")
    expect(page.locator("#left dd").first).to_have_text("50,000")
    page.locator("#right").get_by_role("button", name="greedy").click()
    expect(page.locator("#right dd").first).to_have_text("1,200")
    shared = page.context.new_page()
    shared.goto(page.url)
    expect(shared.locator("main")).to_have_text(page.locator("main").text_content())


def test_it_marks_diagonals_broadcasts_and_early_sums(server, visit):
    page = visit(server, equation="iij,jk,j->i", shapes="(3, 3, 4) (4, 5) (1,)")
    notes = page.locator("#left svg .note")
    expect(notes).to_have_text(["diagonal i", "broadcast j", "early sum k"])


def test_it_shows_windows_and_semirings(server, visit):
    page = visit(server, equation="[y+i-1][x+j],i,j->yx", shapes="8x9 3 4", sizes="y=8")
    page.get_by_label("Semiring").select_option("max-plus")
    page.get_by_label("Boundary").select_option("clamp")
    expect(page.locator("#left dd").last).to_have_text("max-plus")
    expect(page.locator("#left .window")).to_have_text(
        [f"[{n}] reads an axis of {m}, with boundary clamp" for n, m in (("y+i-1", 8), ("x+j", 9))]
    )


def test_shapes_may_be_typed_in_several_ways_and_every_example_has_a_plan(server, visit):
    page = visit(server)
    for link in page.locator("nav a").all()[::-1]:
        link.click()
        expect(page.locator('.plan[aria-busy="false"] table')).to_have_count(2)
    page.get_by_label("Equation").fill("[row]j,jk")
    for rows, shapes in enumerate(
        ["{}×3, 3 x 5", "{},3 3,5", "[[{}, 3], [3, 5]]", "row={}, j=3 k=5"], 2
    ):
        page.get_by_label("Shapes").fill(shapes.format(rows))
        expect(page.locator("#left dd").first).to_have_text(str(rows * 15))


def test_a_split_axis_is_as_long_as_its_labels_make_it(server, visit):
    page = visit(server, equation="s([head]d),t([head]d)->(st)", shapes="s=2 t=3 head=5 d=7")
    expect(page.locator("#left dd").first).to_have_text("210")


def test_mistakes_are_shown_as_text(server, visit):
    page = visit(server, equation="<img src=x onerror=alert(1)>", shapes="2")
    expect(page.locator("#left [role=alert]")).to_contain_text("<img src=x")
    page.get_by_label("Shapes").fill("<b>")
    expect(page.locator("#mistake")).to_contain_text('"<b>" is not the length')
    assert page.locator("main img, #mistake b").count() == 0


def test_it_draws_a_large_network(server, visit):
    equation = ",".join(f"[a{n}][a{n + 1}]" for n in range(300))
    page = visit(server, equation=equation, shapes="4x4 " * 300)
    expect(page.locator("#right svg .step")).to_have_count(299)
    expect(page.locator("#right caption")).to_have_text("The 200 costliest of 299 steps")


def test_it_asks_for_a_token_and_keeps_it_out_of_the_address(start_server, visit):
    page = visit(start_server(tokens="ada:secret"))
    expect(page.locator("#left")).to_contain_text("needs a token")
    page.get_by_label("Token").fill("secret")
    expect(page.locator("table")).to_have_count(2)
    assert "secret" not in page.url


def test_a_memory_limit_shows_the_slices(server, visit):
    page = visit(server)
    page.get_by_role("link", name="Sliced to fit").click()
    plan = einfold.plan("ab,ac,ad,bc,bd,cd->", *[(1000, 1000)] * 6, memory_limit="16MiB")
    chunks = str(plan).splitlines()[2].partition(", in ")[2]
    expect(page.locator("#right .slices")).to_contain_text(chunks)
    expect(page.locator("#right dl")).to_contain_text(f"{plan.slice_count:,}")
    expect(page.locator("#left .slices")).to_have_count(0)
    page.locator("#right").get_by_label("Memory limit").fill("1")
    expect(page.locator("#right .problem")).to_contain_text("the least memory_limit")
