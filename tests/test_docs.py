import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "name", ["api", "integrations", "orders", "plans", "programs", "start", "windows"]
)
def test_the_examples_on_a_page_run(name):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/{name}.md").read_text("utf-8"))
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
