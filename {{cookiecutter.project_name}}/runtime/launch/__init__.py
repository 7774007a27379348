"""Small programs that stand between a launcher and a training script."""
