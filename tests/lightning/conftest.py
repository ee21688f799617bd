import pytest

# Lightning's tips about workers, loggers and the like.
_TIPS = (
    "does not have many workers",
    "isinstance.treespec",
    "module.s. in eval mode",
    "Checkpoint directory",
)


def pytest_itemcollected(item):
    for tip in _TIPS:
        item.add_marker(pytest.mark.filterwarnings(f"ignore:.*{tip}"))
