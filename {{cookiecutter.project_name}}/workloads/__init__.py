"""WHAT to train. Each folder has a train.py, and a tasks.py that gives it `inv` tasks."""
