"""What the wrappers and the repository's examples both use."""
