"""The `autopart` command."""
