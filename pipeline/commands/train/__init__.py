"""`redraft train-draft`: distil an EAGLE-3 head from the job's model, on the rows of finished runs."""
