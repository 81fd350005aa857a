"""`redraft submit`: a job or a cache build, through the Ray Jobs API."""
