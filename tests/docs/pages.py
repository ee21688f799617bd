"""Reads the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]

_FENCE = re.compile(r"^( *)(`{3,})([^`\n]*)\n(.*?)^ *\2 *$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each block's source, after enough blank lines that tracebacks show the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, fence.start(4)) + re.sub(f"(?m)^{fence[1]}", "", fence[4])
        for fence in _FENCE.finditer(text)
        if fence[3].lower().split()[:1] in (["python"], ["py"], ["python3"])
    ]


def run(page, names, blocks=slice(None)):
    for source in python_blocks(page)[blocks]:
        exec(compile(source, str(page), "exec"), names)
    return names


def _prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    prose = _prose(page)
    found = set(re.findall(r'<a (?:id|name)="([^"]+)"', prose))
    for heading in re.findall(r"(?m)^#{1,6} +(.+?) *$", prose):
        words = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading).lower()
        slug = anchor = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        found.add(anchor)
    return found


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", _prose(page))
    links = re.findall(r'(?m)(?:\]\(|(?:src|href)="|^\[[^]^]+\]: +)([^)"\s]+)', prose)
    return [link for link in links if not re.match(r"[a-z]+:", link) and not _resolves(page, link)]


def _resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))
