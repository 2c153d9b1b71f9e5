import re

import pytest
from support import ROOT, cli

import jitcache

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_a_title_and_its_links_lead_somewhere(page):
    assert page.read_text().startswith("# ")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readmes_first_screen_has_the_commands_that_ci_runs():
    first_screen = "\n".join((ROOT / "README.md").read_text().splitlines()[:30])
    commands = re.findall(r"^make \w+", first_screen, re.MULTILINE)
    assert commands == ["make demo", "make test"]
    assert all(command in (ROOT / ".ci/run").read_text() for command in commands)


def test_the_reference_names_each_export_and_command():
    reference = (ROOT / "docs/reference.md").read_text()
    commands = re.findall(r"^  (\w+)  ", cli("--help").stdout, re.MULTILINE)
    assert "warmup" in commands
    assert [name for name in (*jitcache.__all__, *commands) if not re.search(rf"`{name}\b", reference)] == []
