"""Local and remote files through fsspec, and the formats that they hold."""
