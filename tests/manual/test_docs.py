"""The manual's code runs, and prints what its comments say."""

import re

import attrs
import pytest
from helpers import ROOT

import callbacks
import trainer

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.stem)
def test_the_code_runs(page):
    printed = []
    names = {"__name__": "manual", "print": lambda value: printed.append(str(value))}
    code = "\n".join(blocks(page) if page == PAGES[0] else [blocks(PAGES[0])[0], *blocks(page)])
    exec(compile(code, page.name, "exec"), names)
    promised = re.findall(r"^print\(.*?\)(?:  # (.*))?$", code, re.MULTILINE)
    assert printed == [comment or line for comment, line in zip(promised, printed, strict=True)]
    if page == PAGES[0]:
        assert names["history"].history["val_accuracy"][-1] > 0.9


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)


def test_every_public_name_is_in_the_manual():
    arguments = [field.name for field in attrs.fields(trainer.Trainer) if field.init]
    built_ins = set(trainer.schedules.__all__) - {"Schedule"}
    pages = {"reference": [*trainer.__all__, *arguments], "callbacks": callbacks.__all__, "schedules": built_ins}
    for page, names in pages.items():
        text = (ROOT / "docs" / f"{page}.md").read_text()
        assert [name for name in names if not re.search(rf"[`.]{name}[`(]", text)] == []
