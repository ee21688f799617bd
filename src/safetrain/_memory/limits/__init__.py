"""Caps on a device's memory, and what the host has left."""
