"""The wrapper of knazeri/edge-connect."""
