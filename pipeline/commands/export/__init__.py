"""`redraft export`: a run's results as a table, as a folder of documents, or as changes to their sources."""

from .command import export

__all__ = ["export"]
