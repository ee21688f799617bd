"""Where saved activations go: dropped and recomputed, or offloaded to the host."""
