"""What several of the passes that use torch have in common."""
