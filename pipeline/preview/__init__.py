"""`redraft preview`: a few rewrites, and what the whole job would take."""
