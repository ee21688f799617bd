"""Mode, device and range guards. The `*_rules` modules judge and return findings; the guards raise them."""
