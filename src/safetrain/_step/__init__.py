"""gan_step: reading graphs, routing gradients, applying updates."""
