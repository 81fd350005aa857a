"""`redraft bench`: compares settings on a job's own rows."""
