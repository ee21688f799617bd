"""`explain` and `check` name the wrapper for these two projects' tracebacks, and for no others."""

import pytest

import safetrain
from safetrain import _cli
from safetrain._explain.explain import explain_log

KNOWN = "RuntimeError: one of the variables needed for gradient computation has been modified by an inplace operation"
UNKNOWN = "KeyError: 'colour'"


def log(error, *paths):
    frames = "".join(f'  File "{path}", line 7, in train\n    step()\n' for path in paths)
    return f"Epoch 1\nTraceback (most recent call last):\n{frames}{error}\n"


@pytest.mark.parametrize("error", [KNOWN, UNKNOWN])
@pytest.mark.parametrize(
    ("path", "project"),
    [
        ("/home/me/inpainting/src/edge_connect.py", "edge-connect"),
        (r"C:\work\edge-connect-master\src\config.py", "edge-connect"),
        ("/home/me/video/models/vid2vid_model_G.py", "vid2vid"),
        ("/content/vid2vid/options/base_options.py", "vid2vid"),
        ("/content/pix2pixHD/options/base_options.py", None),
        ("/content/few-shot-vid2vid/models/vid2vid_model.py", None),
        ("/home/me/safetrain/examples/vid2vid/train.py", None),
    ],
)
def test_the_frames_decide(error, path, project):
    found, plain = (
        safetrain.explain(log(error, "train.py", path)),
        safetrain.explain(log(error, "train.py", "a.py")),
    )
    if project is None:
        assert "safetrain wrap" not in str(found)
    else:
        assert f"safetrain wrap {project} PATH" in str(found)
        assert found.id == (plain.id if plain else "old-project")


def test_a_run_under_the_wrapper_is_not_sent_to_it():
    assert (
        safetrain.explain(log(UNKNOWN, "/lib/safetrain/_wrap/command.py", "/a/src/edge_connect.py")) is None
    )


def test_a_frame_may_span_two_chunks():
    text = log(UNKNOWN, "train.py", "/a/src/edge_connect.py").encode()
    found = explain_log(text[start : start + 9] for start in range(0, len(text), 9))
    assert (found.line, found.certain) == (5, False)


def test_check_points_to_it(tmp_path, capfd):
    script = tmp_path / "src" / "edge_connect.py"
    script.parent.mkdir()
    script.write_text("from json import imread\n")
    assert _cli.main(["check", str(script)]) == 1
    assert "safetrain wrap edge-connect PATH" in capfd.readouterr().out
