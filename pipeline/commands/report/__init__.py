"""`redraft report`: one self-contained page about a run."""
