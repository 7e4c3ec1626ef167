"""Showing results to people and to programs. It needs no torch.

Takes a Plan, a Profile, a Measurement or a Verdict. Gives text for the terminal (`plans.py`,
`terminal.py`), JSON (`figures.py`, `measured.py`), an HTML page (`page.py`) or a trace
(`traces.py`). Read `words.py` first: it has the sentences that the terminal and the page share.
"""
