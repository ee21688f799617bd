"""Survives running out of memory without running any of the user's code twice. `guard.py` is the way in."""
