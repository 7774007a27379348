"""The PyTorch loop, and the strategies that distribute it."""
