import re
from pathlib import Path

import pytest

from tests.serving import Server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ADDRESS = "http://localhost:8000"


def code_on(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.gpu] * ("cupy" in code_on(page)))
        for page in PAGES
        if code_on(page)
    ],
)
def test_the_examples_on_a_page_run(page, tmp_path):
    code = code_on(page)
    if ADDRESS in code:
        with Server(tmp_path) as server:
            exec(code.replace(ADDRESS, server.url), {})
    else:
        exec(code, {})


def anchors_on(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_on(target)
