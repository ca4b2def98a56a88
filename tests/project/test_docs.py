"""The manual's links lead somewhere, and it leaves no option out."""

import re
from dataclasses import fields

import pytest

from harness.servers import ROOT
from llm_recover.options import Options

README = ROOT / "README.md"
INDEX = ROOT / "docs" / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def links(page):
    for target in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_index_lists_every_page():
    assert set(PAGES) - {INDEX} <= {path for path, _ in links(INDEX)}


def test_every_option_is_documented():
    rows = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    assert set(rows) == {option.name.replace("_", "-") for option in fields(Options)}
