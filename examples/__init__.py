"""Complete training programs built on safetrain. Run them from the repository root with `python -m`."""
