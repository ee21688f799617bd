"""The wrapper of NVIDIA/vid2vid."""
