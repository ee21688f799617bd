import pytest
import torch

import safetrain
from examples import text_gan
from tests.guards.support import LikeCudnn, assert_same

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def corpus():
    return text_gan.load_corpus()


def test_the_corpus_has_equally_much_of_each_style(corpus):
    assert corpus.styles.bincount().tolist() == [len(corpus.tokens) // 2] * 2
    assert len(corpus.tokens) > 1000
    assert (corpus.tokens == text_gan.UNKNOWN).float().mean() < 0.15


def test_under_cudnns_rule_only_the_guarded_run_trains_and_with_the_same_numbers(corpus):
    expected = text_gan.train(corpus, 3, CPU, guarded=False).state_dict()
    with LikeCudnn():
        assert_same(text_gan.train(corpus, 3, CPU).state_dict(), expected)
        with pytest.raises(safetrain.ModeError, match="mode_guard"):
            text_gan.train(corpus, 3, CPU, guarded=False)


def test_it_learns_to_write_the_style_asked_for(corpus):
    model = text_gan.train(corpus, 50, CPU)

    def share_with_punctuation(style):  # The English clauses have none.
        lines = text_gan.write(model, corpus, style, 100)
        return sum(any(mark in line for mark in "=(.") for line in lines) / len(lines)

    assert share_with_punctuation(1) - share_with_punctuation(0) > 0.3


def test_command_line(capsys):
    text_gan.main(["--steps", "1", "--cpu"])
    assert "Python:" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        text_gan.main(["--steps", "0"])


@pytest.mark.gpu(real="cuDNN")
def test_on_cudnn(corpus):
    with pytest.raises(safetrain.ModeError, match="mode_guard"):
        text_gan.train(corpus, 1, torch.device("cuda"), guarded=False)
    assert all(p.isfinite().all() for p in text_gan.train(corpus, 3, torch.device("cuda")).parameters())
