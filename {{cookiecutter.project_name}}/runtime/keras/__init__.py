"""The Keras 3 loop, and the strategies that distribute it."""
