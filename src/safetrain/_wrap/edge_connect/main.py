"""`safetrain wrap edge-connect`: runs the checkout's train.py or test.py, with its own config and checkpoints."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from safetrain._out_of_memory import is_out_of_memory
from safetrain._patch import Patch
from safetrain._wrap import adapting, stand_ins
from safetrain._wrap.checkout import Project, inside, parse_command, parser_for, run_script
from safetrain._wrap.checkpoint import Checkpoint
from safetrain._wrap.edge_connect import data, settings
from safetrain._wrap.edge_connect.settings import EDGE, EDGE_INPAINT, INPAINT, MIN_SIZE, TESTING, TRAINING
from safetrain._wrap.edge_connect.steps import take_over
from safetrain._wrap.old_names import restore_old_names
from safetrain._wrap.old_torchvision import provide_torchvision
from safetrain._wrap.places import Places, require_writable
from safetrain._wrap.shared import memory, vgg
from safetrain._wrap.shared.terminal import InputError, tell, warn

EDGE_CONNECT = Project(
    "knazeri/edge-connect",
    {
        "train.py": "main",
        "src/edge_connect.py": "class EdgeConnect",
        "src/config.py": "class Config",
        "src/models.py": "class InpaintingModel",
        "src/dataset.py": "def load_flist",
    },
)


def main(argv: Sequence[str]) -> None:
    parser = parser_for("edge-connect", EDGE_CONNECT)
    options, checkout, arguments = parse_command(parser, EDGE_CONNECT, argv)
    if options.min_resolution and options.min_resolution < MIN_SIZE:
        parser.error(f"--min-resolution must be at least {MIN_SIZE}")
    places = Places(checkout)
    features = vgg.load(options.vgg) if options.vgg else None
    flags = Namespace()

    def check_flags(parsed: Namespace) -> None:
        vars(flags).update(vars(parsed))
        folder = Path(parsed.path).absolute()
        if not options.test:
            require_writable(folder, "--checkpoints")
        elif not folder.is_dir():  # It would make one.
            raise InputError(
                f"There is no folder {folder}. Set --checkpoints to the one with the .pth files."
            )
        if not (folder / "config.yml").exists():
            tell(f"{folder} has no config.yml, so it gets a copy of the checkout's config.yml.example.")

    def construct(original: Callable[..., None], program: Any, config: Any) -> None:
        if getattr(flags, "edge", None):  # It would ignore them.
            config.EDGE = data.EDGES_FROM_FILES
        checkpoint = Checkpoint(Path(config.PATH))
        _require_weights(config)
        if config.MODE == TESTING:
            config.RESULTS = os.path.abspath(config.RESULTS or Path(config.PATH, "results"))
            require_writable(Path(config.RESULTS), "--output")
            data.Lists(config, places).for_testing(Path(config.RESULTS))
        else:
            data.Lists(config, places).for_training()
            adapting.announce(options)
        if features is None and (config.MODEL == EDGE or config.MODE == TESTING):
            provide_torchvision(patches, vgg.layers)  # It builds VGG-19 even where it never runs it.
        original(program, config)
        for model in (program.edge_model, program.inpaint_model):
            patches.enter_context(Patch.around(model, "load", partial(_load, model=model)))
        for saver in (program, program.edge_model, program.inpaint_model):
            patches.enter_context(Patch.around(saver, "save", checkpoint.save))
        take_over(program, options, patches)

    if options.test:
        ways = ["use smaller images"]
    else:
        ways = ["lower INPUT_SIZE in config.yml", *adapting.ways_to_split(options)]
        ways += memory.ways_to_crop(options, MIN_SIZE)
    with inside(checkout) as patches, memory.advising(options, ways):
        patches.enter_context(mock.patch.dict(os.environ))  # It sets CUDA_VISIBLE_DEVICES.
        restore_old_names(patches)
        provide_torchvision(patches, None if features is None else lambda: features)
        patches.enter_context(stand_ins.placeholder("matplotlib.pyplot", "matplotlib"))
        data.repair_dataset(patches)
        places.on_arguments(
            patches, check_flags, inputs=["input", "mask", "edge"], folders=["path"], outputs=["output"]
        )
        patches.enter_context(Patch.around(import_module("src.config").Config, "__init__", settings.read))
        program_class = import_module("src.edge_connect").EdgeConnect
        patches.enter_context(Patch.around(program_class, "__init__", construct))
        patches.enter_context(Patch.around(program_class, "train", _train_and_save))
        patches.enter_context(Patch.around(program_class, "test", _test))
        run_script(checkout / ("test.py" if options.test else "train.py"), arguments)


def _require_weights(config: Any) -> None:
    """Refuse to run a generator that has no weights and isn't being trained."""
    testing = config.MODE == TESTING
    needed = {
        "EdgeModel": config.MODEL == EDGE_INPAINT or (testing and config.MODEL != INPAINT),
        "InpaintingModel": testing and config.MODEL != EDGE,
    }
    for name, is_needed in needed.items():
        if is_needed and not (path := Path(config.PATH, f"{name}_gen.pth")).is_file():
            if testing:
                raise InputError(
                    f"There is no {path}, so --test would run an untrained generator. Check --checkpoints and --model."
                )
            raise InputError(
                f"There is no {path}, so model 3 would learn from the edges of an untrained generator. "
                "Train with --model 1 first, or train both generators with --model 4."
            )


def _load(original: Callable[[], None], *, model: Any) -> None:
    generator, discriminator = Path(model.gen_weights_path), Path(model.dis_weights_path)
    training = model.config.MODE == TRAINING
    try:
        original()
    except Exception as error:  # torch.load has no one type for a damaged file.
        if is_out_of_memory(error):
            raise
        names = " or ".join(str(path) for path in (generator, discriminator)[: 1 + training] if path.exists())
        reason = " ".join(str(error).split())[:200]
        if "module." in str(error):
            cure = "It was saved with another number of GPUs. List as many under GPU in config.yml."
        else:
            cure = "It is damaged, or holds another network's weights."
        raise InputError(f"Can't load {names} ({type(error).__name__}: {reason}). {cure}") from error
    is_frozen = model.config.MODEL == EDGE_INPAINT and generator.name.startswith("Edge")
    if training and not is_frozen and generator.exists() != discriminator.exists():
        missing = discriminator if generator.exists() else generator
        warn(f"There is no {missing}, so that network starts untrained against a trained one.")


def _train_and_save(original: Callable[[Any], None], program: Any) -> None:
    config = program.config
    done = (program.edge_model if config.MODEL == EDGE else program.inpaint_model).iteration
    if done >= config.MAX_ITERS:
        warn(
            f"These weights have had {done} iterations, so only one more is run. "
            f"Raise MAX_ITERS {settings.where(config)}."
        )
    original(program)
    program.save()  # Its loop ends at MAX_ITERS before it asks whether to save.
    tell(f"the weights are in {config.PATH}.")


def _test(original: Callable[[Any], None], program: Any) -> None:
    original(program)
    tell(f"the results are in {program.config.RESULTS}.")
