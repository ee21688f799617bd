"""Runs each kind of fault under each tool, and judges what happened."""
