"""Running a bundle, in one process or on torch.distributed."""
