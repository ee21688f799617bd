"""The notebook's cells run in order, and show what its text says."""

import json

import pytest

from tests.docs.pages import ROOT


def test_the_broken_gan_is_caught_and_cured(capsys):
    cells = json.loads((ROOT / "examples/broken_gan.ipynb").read_text(encoding="utf-8"))["cells"]
    names = {"__name__": "__main__"}
    for number, cell in enumerate(cells):
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), f"<cell {number}>", "exec"), names)
    assert [(each.kind, each.network) for each in names["report"].findings] == [("rival-gradient", "D")]
    assert (names["cured"].status, list(names["cured"].findings)) == (0, [])
    assert names["centre"].tolist() == pytest.approx([2, 2], abs=0.7)
    assert all(each.exact for each in names["rehearsal"].rungs.values())
    assert "trains D to lose" in " ".join(capsys.readouterr().out.split())
