"""Every Python block in the manual runs, and every relative link leads somewhere."""

import sys
import types

import pytest

from tests.docs import pages


def each(selection):
    return pytest.mark.parametrize(
        "page", selection, ids=lambda page: page.relative_to(pages.ROOT).as_posix()
    )


@each([page for page in pages.PAGES if pages.python_blocks(page)])
def test_the_blocks_run(page, tmp_path, monkeypatch):
    """In order and in one namespace. Every page may use the names from the README's first block."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")  # Dataclasses and pickle look their module up.
    monkeypatch.setitem(sys.modules, "manual", module)
    if page != pages.README:
        pages.run(pages.README, vars(module), slice(1))
    pages.run(page, vars(module))


@each(pages.PAGES)
def test_the_links_resolve(page):
    assert pages.broken_links(page) == []


def test_a_failing_block_is_found_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```text\nnot code\n```\n```python\nn = 0\n```\n- Then:\n  ```python\n  1 / n\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        pages.run(page, {})
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 9)


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `oom_guard`: why?\n## Use\n## Use\n```text\n# code\n[x](in-code.md)\n```\n"
        "[a](#oom_guard-why) [`b`](page.md#use-1) [c](https://example.com) `x[0](y)`\n"
        '[d](#code) [e](page.md#use-2) ![f](gone.png) <img src="lost.png">\n'
    )
    assert pages.broken_links(page) == ["#code", "page.md#use-2", "gone.png", "lost.png"]
