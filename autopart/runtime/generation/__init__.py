"""`generate`: Transformers prepares a call, a *search* chooses tokens, and the stages make logits.

Read `session.py` first. It all happens on the *driver*, the rank that has the logits:
`stand_in.py` gets a `request.py` from Transformers, `tokens.py` or `beams.py` searches under its
`rules.py`, and `batching.py` forms groups of sequences. `engine.py` takes their passes through the
`stages.py` of all ranks, whom `messages.py` tells of them, and each holds a `cache.py`.
`uncached.py` is for models that have no such passes.
"""
