"""`redraft train-draft`: an EAGLE-3 head from a domain's finished runs."""
