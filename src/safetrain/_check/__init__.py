"""`safetrain check`: watches an unedited script (`watch`), and judges what reached its optimizers."""
