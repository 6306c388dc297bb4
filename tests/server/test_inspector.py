"""The inspector, as a visitor uses it."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import einfold
from einfold.schemas.problems import problem_of
from tests.server.browsing import enter, settled, tab, visit
from tests.serving import Server, problem

__all__ = ["tab", "visit"]

CHAIN = {"equation": "ij,jk,kl->il", "shapes": "1000x20 20x1000 1000x50"}
TOO_SLOW = problem_of(einfold.LimitError("planning was stopped", "max_search_seconds"))
TIME = r"[\d.,]+ (µs|ms|s)"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    limits = {"max_multiply_adds": 1e7, "max_memory_bytes": "64MiB"}
    with Server(tmp_path_factory.mktemp("guarded"), tokens="ada:secret", **limits) as server:
        yield server


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def long_chain(count):
    """Its costliest step from left to right is the one that takes operand 40."""
    sizes = [4 + n % 5 + 60 * (n in (40, 41)) for n in range(count + 1)]
    equation = ",".join(f"[a{n}][a{n + 1}]" for n in range(count))
    shapes = " ".join(f"a{n}={size}" for n, size in enumerate(sizes))
    return {"equation": equation, "shapes": shapes, "left": "left-to-right"}


def test_the_first_view_says_what_it_is_for_and_every_example_has_two_plans(server, visit):
    page = visit(server, "inspect/")
    expect(page.locator("header")).to_contain_text("See what an einsum costs")
    for link in page.locator("#examples a").all()[::-1]:
        link.click()
        expect(link).to_have_attribute("aria-current", "true")
        assert settled(page).locator("table").count() == 2
    page.get_by_role("link", name="Help").click()
    expect(page.get_by_role("heading", name="How to read a plan")).to_be_visible()


def test_it_shows_which_operands_and_steps_are_sparse(server, visit):
    page = visit(server, equation="ij,jk,kl->il", shapes="i=900 j=900 k=64 l=4", entries="ij=5,000")
    expect(page.locator("#reading .tensor").first).to_contain_text("5,000 entries")
    assert texts(page, "#left .work") == [f"{900 * 64 * 4 + 5000 * 4:,}"]
    assert texts(page, "#left svg .sparse .term") == ["#0 ij", "#4 il"]
    assert texts(page, "#left .tag") == ["sparse", "#0 5,000 entries"]
    page.get_by_role("button", name="Time both plans").click()
    expect(page.locator("#right .measured")).to_contain_text(re.compile(TIME))
    enter(page.get_by_label("Sparse entries"), "#3=7")
    expect(page.locator("#reading .problem")).to_contain_text("There is no operand '#3'")


def test_it_shows_the_librarys_plan_for_each_strategy(server, visit):
    page = visit(server, equation="ab,bc,cd->ad", shapes="100x2 2x100 100x3")
    for side, optimize in [("#left", "auto"), ("#right", False)]:
        plan = einfold.plan("ab,bc,cd->ad", (100, 2), (2, 100), (100, 3), optimize=optimize)
        assert texts(page, f"{side} .work") == [f"{plan.multiply_adds:,}"]
        assert re.fullmatch(TIME, *texts(page, f"{side} .estimate"))
        assert len(texts(page, f"{side} svg .operand")) == 3
        assert texts(page, f"{side} .kernel") == [step["kernel"] for step in plan.steps]
        assert texts(page, f"{side} .summed code") == [step["summed"][0] for step in plan.steps]
        for cost, step in zip(texts(page, f"{side} .cost"), plan.steps, strict=True):
            assert cost.endswith(f"%{step['multiply_adds']:,}")
    assert texts(page, ".comparison") == ["Plan B does 41.7 times the multiply-adds of Plan A."]

    page.locator("#left").get_by_label("Strategy").fill("[(0, 1), (0, 1)]")
    expect(page.locator("#left .work")).to_have_text("50,000")
    page.locator("#right").get_by_role("button", name="greedy").click()
    expect(page.locator("#right .work")).to_have_text("1,200")
    page.reload()
    assert texts(settled(page), ".work") == ["50,000", "1,200"]


@pytest.mark.parametrize(
    "shapes",
    ["i=1,000 j=20 k=1,000 l=50", "1000, 20; 20, 1000; 1000, 50", "(1000, 20) 20x1000 1000,50"],
)
def test_it_shows_how_the_shapes_were_read(server, visit, shapes):
    page = visit(server, **CHAIN | {"shapes": shapes})
    assert texts(page, ".tensor") == ["ij 1000×20", "jk 20×1000", "kl 1000×50", "il 1000×50"]
    assert texts(page, ".work") == ["2,000,000", "70,000,000"]


@pytest.mark.parametrize(
    ("equation", "shapes", "read"),
    [
        ("ij,,j", "9x8 () 8", ["i = 9", "j = 8"]),
        ("s(hd),d->sh", "2x35 7", ["h = 5 inferred", "s = 2", "d = 7"]),
        ("...α,...α", "2x3x4 3x4", ["α = 4", "β = 2", "γ = 3"]),
        ("[x+k],k->x", "10 3", ["x = 8 inferred", "k = 3", "[x+k] reads an axis of 10"]),
        ("[x+k],k->x", "x=8 k=3", ["k = 3", "x = 8", "[x+k] reads an axis of 10 inferred"]),
    ],
)
def test_it_shows_each_size_and_marks_those_that_it_inferred(server, visit, equation, shapes, read):
    page = visit(server, equation=equation, shapes=shapes)
    assert texts(page, ".size") == read
    assert page.locator("table").count() == 2
    assert "..." not in "".join(texts(page, "table"))


@pytest.mark.parametrize(
    ("fields", "blamed", "cause"),
    [
        ({"shapes": "i=9 j=20 k=7 l=6 j=30"}, "shapes", "'j' is given both '20' and '30'"),
        ({"shapes": "i=10 * 100 j=2 k=3 l=4"}, "shapes", "'10 * 100', which is not a length"),
        ({"shapes": "(9, 8) (8, 7) (7, 6) 6x5"}, "shapes", "3 operands, but 4 shapes were read"),
        ({"shapes": "9x8 7x7 7x6"}, "shapes", "'j' has size 8 in operand 0 but size 7"),
        ({"shapes": "<b>"}, "shapes", "'<b>' is not a shape"),
        ({"equation": "i.j", "shapes": "i=2 j=3"}, "equation", "'.' that is not part of '...'"),
        ({"equation": "i$j", "shapes": "i=2 j=3"}, "equation", "'$' is not a label, at column 2"),
        ({"equation": "<img src=x onerror=alert(1)>"}, "equation", "<img src=x"),
        ({"sizes": "y"}, "sizes", "'y' is not a label and a value"),
        ({"semiring": "log", "dtype": "int8"}, "dtype", "takes real floats"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_plan(server, visit, fields, blamed, cause):
    page = visit(server, **CHAIN | fields)
    (message,) = texts(page, "[role=alert]")
    assert cause in message
    assert page.locator("[aria-invalid=true]").get_attribute("name") == blamed
    assert page.locator("table, .work, form img, [role=alert] b").count() == 0


def test_a_mistake_in_one_strategy_leaves_the_other(server, visit):
    page = visit(server, **CHAIN, right="(1, 2), (0,x)")
    assert "'x' is not a position" in texts(page, "#right [role=alert]")[0]
    assert texts(page, ".work") == ["2,000,000"]


def test_it_marks_diagonals_broadcasts_and_early_sums(server, visit):
    page = visit(server, equation="iij,jk,j->i", shapes="(3, 3, 4) (4, 5) (1,)")
    assert set(texts(page, "#left svg .note")) == {"diagonal i", "broadcast j", "early sum k"}


def test_a_limit_shows_the_work_that_is_really_done(server, visit):
    equation, shapes = "ab,bc,cd,de->ae", [(300, 300)] * 4
    fields = {"left": "left-to-right", "right": "(0, 1), (0, 1), (0, 1)", "right-limit": "200KiB"}
    page = visit(server, equation=equation, shapes="300x300 " * 4, **fields)
    plan = einfold.plan(equation, *shapes, optimize=[(0, 1)] * 3, memory_limit="200KiB", order="C")
    assert plan.executed_multiply_adds < plan.multiply_adds
    assert texts(page, ".work") == ["81,000,000", f"{plan.executed_multiply_adds:,}"]
    assert f"{plan.slice_count:,} slices" in texts(page, "#right .slices")[0]


def test_long_counts_are_all_written_as_powers(server, visit):
    page = visit(server, equation="ij,jk,k", shapes="i=100000 j=100000 k=100000")
    assert texts(page, ".work") == ["2.00 × 10¹⁰", "1.00 × 10¹⁵"]
    assert all(" × 10" in cost for cost in texts(page, ".cost"))


def test_it_names_the_costliest_step_sorts_the_table_and_links_it_to_the_tree(server, visit):
    page = visit(server, **long_chain(60))
    left = page.locator("#left")
    assert "The costliest step is #99" in texts(left, ".costliest")[0]
    assert texts(left, ".number")[0] == "#99"
    left.get_by_role("button", name="Step").click()
    assert texts(left, ".number") == [f"#{n}" for n in range(60, 72)]

    left.locator('svg [data-tensor="110"] .heat').click()
    expect(left.locator("tbody.chosen")).to_be_in_viewport()
    assert texts(left, "tbody.chosen .number") == ["#110"]
    left.get_by_role("button", name="#61").click()
    assert left.locator("svg .chosen").get_attribute("data-tensor") == "61"
    left.get_by_role("button", name="Show more").click()
    assert len(texts(left, ".number")) == 59


def test_a_tree_of_hundreds_of_operands_is_seen_whole(server, visit):
    page = visit(server, **long_chain(300))
    tree, panel = (page.locator(x).bounding_box() for x in ("#left svg", "#left"))
    assert tree["width"] < panel["width"] and tree["height"] < 400
    assert page.locator("#left svg .step").count() == 299


def test_nothing_is_cut_off_or_covered_at_any_width(server, visit):
    page = visit(server, equation="[batch]ij,jk,[batch]kl,lm", shapes="9x999x999 999x999 " * 2)
    faults = """() => {
      const boxes = (x) => [...document.querySelectorAll(x)].map((n) => [n, n.getBoundingClientRect()]);
      const controls = boxes(".panel :is(input, select, .choice button, dd)");
      const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
      return [
        ...boxes(".card :is(input, select, textarea, button, td, th, dd, svg, .tensor)").filter(
          ([node, box]) => box.right > Math.min(node.closest(".card").getBoundingClientRect().right, innerWidth)),
        ...controls.filter(([node, a]) => controls.some(([other, b]) => other !== node && meet(a, b))),
      ].map(([node]) => node.outerHTML);
    }"""  # noqa: E501
    for width in (360, 768, 1100, 1280, 1366, 1920):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(faults) == [], width
    typed = "textarea, input:not([type=password])"
    assert page.locator(f":is({typed}):not([autocapitalize=none])").count() == 0


def test_back_returns_to_the_view_that_was_sent(server, visit):
    page = visit(server, **CHAIN)
    for shapes, work in [("2x3 3x4 4x5", "64"), ("2x2 2x2 2x2", "16")]:
        page.get_by_label("Shapes").fill(shapes)
        expect(page.locator("#right .work")).to_have_text(work)
    page.go_back()
    expect(page.locator("#left .work")).to_have_text("2,000,000")
    expect(page.get_by_label("Shapes")).to_have_value(CHAIN["shapes"])


@pytest.mark.parametrize(
    ("question", "fail", "cause"),
    [
        ("read", lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"), "status 502"),
        ("plan", lambda route: route.abort("connectionreset"), "failed or was cut"),
        ("plan", lambda route: route.fulfill(status=200, body='{"plan":'), "did not answer"),
        ("plan", lambda route: route.fulfill(status=413, json=TOO_SLOW), "search took too long"),
        ("plan", lambda route: None, "Searching for an order"),
    ],
)
def test_a_failed_or_slow_request_leaves_no_stale_plan_and_enter_retries(
    server, visit, question, fail, cause
):
    page = visit(server, **CHAIN)
    page.route(f"**/api/{question}", fail, times=1 if question == "read" else 2)
    field = page.get_by_label("Shapes")
    field.fill("2x2 2x2 2x2")
    field.press("Enter")
    expect(page.get_by_text(cause)).to_have_count(1 if question == "read" else 2)
    assert texts(page, ".work, .comparison") == []
    field.press("Enter")
    expect(page.locator(".work")).to_have_text(["16", "16"])


def test_it_times_both_plans(server, visit):
    page = visit(server, **CHAIN)
    page.get_by_role("button", name="Time both plans").click()
    expect(page.locator(".measured")).to_have_text([re.compile(f"{TIME} measured")] * 2)
    assert " took " in texts(page, ".sentence")[0]
    enter(page.locator("#right").get_by_label("Strategy"), "greedy")
    assert [bool(text) for text in texts(page, ".measured")] == [True, False]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"equation": "ij,jk,kl", "right-limit": "4KiB"}, {"memory_limit": "4KiB"}),
        (
            {"equation": "[i+j-1]k,jl,lk->i", "boundary": "clamp", "semiring": "max-plus"},
            {"sizes": {"i": 40}, "boundary": "clamp", "semiring": "max-plus"},
        ),
    ],
)
def test_the_copied_line_of_python_runs_the_plan(server, visit, fields, options):
    page = visit(server, **fields, shapes="i=40 40x40 40x40 40x40")
    page.locator("#right").get_by_role("button", name="Copy as Python").click()
    expect(page.locator("#right .python")).to_contain_text("Copied")
    line = page.evaluate("navigator.clipboard.readText()")
    operands = np.random.default_rng(0).random((3, 40, 40))
    names = {"einfold": einfold, "operands": operands}
    expected = einfold.einsum(fields["equation"], *operands, backend="numpy", **options)
    np.testing.assert_allclose(eval(line, names), expected)
    plan = eval(line.replace("einsum", "plan"), names)
    assert texts(page, "#right .work") == [f"{plan.executed_multiply_adds:,}"]
    assert bool(plan.sliced_labels) == ("memory_limit" in options)


def test_it_tells_a_missing_token_from_a_wrong_one_and_keeps_to_the_limits(guarded, visit):
    page = visit(guarded, **CHAIN)
    assert "needs a token" in texts(page, "[role=alert]")[0]
    for wrong in ("guess", "sécret…"):
        enter(page.get_by_label("Token"), wrong)
        assert "The token is wrong" in texts(page, "[role=alert]")[0]
    enter(page.get_by_label("Token"), " secret ")
    assert texts(page, ".work") == ["2,000,000", "70,000,000"]
    assert "secret" not in page.url

    page.get_by_role("button", name="Time both plans").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("Plan B.*max_multiply_adds"))
    assert [bool(text) for text in texts(page, ".measured")] == [True, False]


def test_its_requests_need_a_token_and_timing_keeps_to_the_memory(guarded):
    large = {"equation": "ij->", "shapes": "4000x4000"}
    for question in ("read", "plan", "time"):
        problem(guarded.http.post(f"/inspect/api/{question}", json=large), 401)
    headers = {"authorization": "Bearer secret"}
    reply = guarded.http.post("/inspect/api/time", json=large, headers=headers)
    assert problem(reply, 413)["limit"] == "max_memory_bytes"


def test_the_page_of_the_api_shows_the_routes_with_files_from_the_server_alone(server, visit):
    expect(visit(server, "docs").get_by_text("List Jobs")).to_be_visible()
