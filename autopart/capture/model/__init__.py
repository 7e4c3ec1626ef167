"""What capture reads from the model itself: its tensors, layers, outputs and side effects."""
