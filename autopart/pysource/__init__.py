"""Names, tensors and text -> Python source that is safe and tidy. Read `names.py` first."""
