"""`autopart verify`: a bundle and its original model -> a Verdict. Read `verifier.py` first."""
