"""Every path, link and anchor in the docs leads somewhere, and so does every mention of a page in the code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "torch_modcache"
PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")])
FOLDERS_OF_CODE = ("torch_modcache", "tests", "bench", "sweep", "conformance", "notebooks")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]


def target_of(link, page):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def leads_somewhere(link, page):
    target, anchor = target_of(link, page), link.partition("#")[2]
    return target.exists() and (not anchor or anchor in anchors_of(target))


@each_page
def test_links_and_their_anchors_exist(page):
    assert [link for link in links_of(page) if not leads_somewhere(link, page)] == []


def test_source_files_and_folders_that_the_docs_name_exist():
    pattern = r"`(?:python (?=\w+/))?((?:\w+/)+(?:\w+\.(?:py|cpp|h))?|\w+\.py)[` ]"
    named = {(page.name, name) for page in PAGES for name in re.findall(pattern, prose_of(page))}
    missing = [(page, name) for page, name in named if not any((place / name).exists() for place in (PACKAGE, ROOT))]
    assert named and missing == []


def test_the_architecture_page_names_every_folder_of_the_package():
    text = prose_of(ROOT / "docs/architecture.md")
    folders = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert folders and [name for name in folders if f"`{name}/`" not in text] == []


def test_every_page_is_linked_from_the_readme_or_the_architecture_page():
    indexes = (ROOT / "README.md", ROOT / "docs/architecture.md")
    linked = {target_of(link, index) for index in indexes for link in links_of(index)}
    assert [page.name for page in PAGES if page not in indexes and page.resolve() not in linked] == []


def test_pages_that_the_code_names_exist():
    files = [path for folder in FOLDERS_OF_CODE for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text(encoding="utf-8") for path in files if path.suffix in (".py", ".cpp", ".h", ".ipynb")]
    named = {link for text in texts for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", text)}
    assert named and [link for link in named if not leads_somewhere(link, ROOT / "README.md")] == []
