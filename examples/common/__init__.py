"""What the EdgeConnect and vid2vid examples share.

An example's `main` reads like this:

    options = cli.parse(parser, argv, PRESETS)            # adds the shared flags
    with world.join(options.device) as here:              # the device, and the ranks under torchrun
        torch.manual_seed(options.seed)
        G = here.replicate(Generator())                   # a DDP wrapper if there are several ranks
        step = memory.guard_step(train_step, [G, D], options, limit=options.memory_limit, multiple_of=4)
        loop.train(loop.Job(recipe, state, batch, step, preview), options, here)

and is started by `cli.run(main)`.
"""

import time

# Taken before torch is imported, so that `--minutes` includes a slow start.
LAUNCHED = time.monotonic()
