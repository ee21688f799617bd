"""Imports point one way: through the package's layers, and never in a circle."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    {
        "_errors",
        "_explain",
        "_host",
        "_out_of_memory",
        "_patch",
        "_program",
        "_signals",
        "_text",
        "_threads",
        "_warn",
    },
    {"_torch", "_trees"},
    {"_step", "_guards"},
    {"_memory", "_check", "_doctor"},
    {"_adapt"},
    {"_oom_guard"},
    {"lightning", "_wrap", "_cli", "__main__"},
]
LAYER_OF = {part: number for number, layer in enumerate(LAYERS) for part in layer}


def imports(folder):
    """Each module's imports from its own package, also those inside functions and under TYPE_CHECKING."""
    paths = {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in folder.rglob("*.py")
    }
    found = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                whole = [f"{node.module}.{alias.name}" for alias in node.names]
                names.update(name if name in paths else node.module for name in whole)
        found[module] = names & paths.keys()
    # The one exception: an error's `.report` is annotated as a StepReport.
    found.get("safetrain._errors", set()).clear()
    return found


def test_each_layer_imports_only_from_those_before_it():
    wrong = []
    for module, names in imports(ROOT / "src" / "safetrain").items():
        for name in names if module != "safetrain" else ():
            part, other = module.split(".")[1], [*name.split("."), "_cli"][1]
            is_side_by_side = LAYER_OF[other] == LAYER_OF[part] and LAYER_OF[part] in (2, 3) and other != part
            if LAYER_OF[other] > LAYER_OF[part] or is_side_by_side:
                wrong.append(f"{module} imports {name}")
    assert not wrong


@pytest.mark.parametrize("folder", ["src/safetrain", "benchmarks", "examples"])
def test_no_cycles(folder):
    graph = imports(ROOT / folder)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 5
