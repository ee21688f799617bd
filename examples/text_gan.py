"""A text generator whose style can be steered: an encoder, a decoder and a classifier, each with an optimizer.

    python -m examples.text_gan --steps 300

The decoder learns to write English or Python on request, from Python's own manual and standard library. The
classifier judges its samples, and that gradient reaches the decoder through soft sampling, which runs in eval
mode. A CPU doesn't mind; cuDNN refuses the backward pass of an RNN that ran in eval mode. `mode_guard` cures
that and changes no number. The model follows Hu et al., "Toward Controlled Generation of Text" (2017).
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import safetrain

STYLES = ("English", "Python")
SOURCES = ("argparse", "configparser", "difflib", "ipaddress", "logging", "mailbox", "pydoc", "tarfile")
SPECIAL = ("<start>", "<end>", "<unknown>")
START, END, UNKNOWN = range(3)
LENGTH, WORDS, WIDTH, LATENT = 10, 600, 64, 8


@dataclass(frozen=True)
class Corpus:
    words: list[str]
    tokens: Tensor  # [lines, LENGTH], padded with END
    styles: Tensor  # [lines], positions in STYLES

    def text(self, tokens: Iterable[int]) -> str:
        return " ".join(self.words[token] for token in tokens).partition(SPECIAL[END])[0].strip()


def load_corpus() -> Corpus:
    """Equally many short clauses of the manual and statements of the library, of common words only."""
    manual = " ".join(" ".join(topics.values()).split())
    english = [part for part in re.split(r"[.,;:] ", manual) if re.fullmatch(r"[A-Za-z ]+", part)]
    library = "\n".join(inspect.getsource(importlib.import_module(name)) for name in SOURCES)
    python = [
        line for line in library.splitlines() if re.search(r" = |\w\(|self\.", line) and "#" not in line
    ]
    groups = []
    for lines in english, python:
        split = dict.fromkeys(tuple(re.findall(r"\w+|\S", line.lower())) for line in lines)
        groups.append([line for line in split if 3 <= len(line) < LENGTH])
    size = min(map(len, groups))
    rows = [
        (line, style) for style, group in enumerate(groups) for line in group[:: len(group) // size][:size]
    ]
    counts = Counter(word for line, _ in rows for word in line)
    words = [*SPECIAL, *(word for word, _ in counts.most_common(WORDS - len(SPECIAL)))]
    number = {word: position for position, word in enumerate(words)}
    tokens = [[number.get(word, UNKNOWN) for word in line] + [END] * (LENGTH - len(line)) for line, _ in rows]
    return Corpus(words, torch.tensor(tokens), torch.tensor([style for _, style in rows]))


def embed(table: nn.Embedding, text: Tensor) -> Tensor:
    """Takes word numbers, or the distributions over words that soft sampling gives."""
    return text @ table.weight if text.is_floating_point() else table(text)


class Encoder(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.table = nn.Embedding(words, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 2 * LATENT)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of the latent code."""
        _, state = self.gru(embed(self.table, text))
        return self.head(state[-1]).chunk(2, dim=1)


class Decoder(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.table = nn.Embedding(words, WIDTH)
        self.styles = nn.Embedding(len(STYLES), LATENT)
        self.gru = nn.GRU(WIDTH + 2 * LATENT, WIDTH, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(WIDTH, words)

    def forward(
        self, text: Tensor, z: Tensor, style: Tensor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Scores for the word after each word of `text`, and the state to go on from."""
        code = safetrain.cat({"z": z, "style": self.styles(style)}, dim=1)
        inputs = {"words": embed(self.table, text), "code": code[:, None].expand(-1, text.shape[1], -1)}
        output, after = self.gru(safetrain.cat(inputs, dim=2), state)
        return self.head(output), after

    def write(self, z: Tensor, style: Tensor, *, soft: bool) -> Tensor:
        """Feed each word back in. Soft sampling feeds back the whole distribution, which has a gradient."""
        word, state, words = torch.full((len(z), 1), START, device=z.device), None, []
        for _ in range(LENGTH):
            scores, state = self(word, z, style, state)
            chances = (
                (scores / 0.7).index_fill(2, word.new_tensor([UNKNOWN], dtype=torch.long), -1e4).softmax(2)
            )
            word = chances if soft else torch.multinomial(chances[:, 0], 1)
            words.append(word)
        return safetrain.cat(words, dim=1)


class Classifier(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.table = nn.Embedding(words, WIDTH)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3)
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.Linear(WIDTH, len(STYLES)))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.convolution(embed(self.table, text).transpose(1, 2)).amax(2))


class TextGAN(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.encoder, self.decoder, self.classifier = Encoder(words), Decoder(words), Classifier(words)

    def losses(self, text: Tensor, style: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The autoencoder's loss, the decoder's loss on its own samples, and the classifier's loss."""
        mean, log_variance = self.encoder(text)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        scores, _ = self.decoder(F.pad(text[:, :-1], (1, 0), value=START), z, style)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        autoencoder = F.cross_entropy(scores.flatten(0, 1), text.flatten()) + 0.1 * divergence

        noise, wanted = torch.randn_like(mean), torch.randint_like(style, len(STYLES))
        self.decoder.eval()  # Samples come without dropout. This is the forward pass that cuDNN won't reverse...
        sample = self.decoder.write(noise, wanted, soft=True)
        self.decoder.train()  # ...and going back to train mode before backward doesn't help.
        control = F.cross_entropy(self.classifier(sample), wanted) + F.mse_loss(
            self.encoder(sample)[0], noise
        )

        return autoencoder, 0.05 * control, F.cross_entropy(self.classifier(text), style)


def train(
    corpus: Corpus, steps: int, device: torch.device, *, guarded: bool = True, seed: int = 0
) -> TextGAN:
    torch.manual_seed(seed)
    model = TextGAN(len(corpus.words)).to(device)
    opt_encoder, opt_decoder, opt_classifier = (
        torch.optim.Adam(part.parameters(), lr=1e-2)
        for part in (model.encoder, model.decoder, model.classifier)
    )
    safetrain.check_labels(corpus.tokens, len(corpus.words))
    safetrain.check_devices(model, opt_encoder, opt_decoder, opt_classifier)
    modes = safetrain.mode_guard(model) if guarded else nullcontext()
    ranges = safetrain.range_guard(first=3, every=100)

    for step in range(1, steps + 1):
        batch = torch.randint(len(corpus.tokens), (32,))
        with modes, ranges:
            autoencoder, control, classifier = model.losses(
                corpus.tokens[batch].to(device), corpus.styles[batch].to(device)
            )
            # `control` passes through the classifier and the encoder, and trains neither.
            report = safetrain.gan_step(
                autoencoder=(autoencoder, [opt_encoder, opt_decoder]),
                control=(control, opt_decoder),
                classifier=(classifier, opt_classifier),
                clip_norm=5.0,
            )
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step:4}", *(f"{name} {loss:.3f}" for name, loss in report.losses.items()), sep="  ")
    return model


def write(model: TextGAN, corpus: Corpus, style: int, count: int) -> list[str]:
    device = next(model.parameters()).device
    with safetrain.evaluating(model):
        styles = torch.full((count,), style, device=device)
        tokens = model.decoder.write(torch.randn(count, LATENT, device=device), styles, soft=False)
    return [corpus.text(line) for line in tokens.tolist()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a small text generator to write English or Python.")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="stay on the CPU even if there is a GPU")
    parser.add_argument("--unguarded", action="store_true", help="leave mode_guard out, to see cuDNN refuse")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps must be 1 or more, but is {options.steps}")

    device = torch.device("cuda" if torch.cuda.is_available() and not options.cpu else "cpu")
    corpus = load_corpus()
    print(f"{len(corpus.tokens)} lines, {len(corpus.words)} words, on {device}")
    print("This small model runs without oom_guard, so its batch is never split.")
    model = train(corpus, options.steps, device, guarded=not options.unguarded, seed=options.seed)
    for style, name in enumerate(STYLES):
        print(f"{name}:", *write(model, corpus, style, 5), sep="\n  ")


if __name__ == "__main__":
    main()
