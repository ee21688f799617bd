"""`safetrain doctor`: whether compiled code suits the GPU, and whether the machine suits training."""
