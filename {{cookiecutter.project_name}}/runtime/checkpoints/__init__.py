"""Checkpoints, without a framework: their content, their files, and when to save and resume."""
