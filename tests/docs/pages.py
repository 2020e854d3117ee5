"""The manual's pages, and their blocks of code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def read_page(page):
    return page.read_text(encoding="utf-8")


def code_spans(page):
    """The inline code in a page's sentences and tables."""
    return re.findall(r"`([^`]+)`", BLOCK.sub("", read_page(page)))
