"""Real ranks against the clock: a bundle beside its prediction, and the links between them."""
