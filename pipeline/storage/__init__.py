"""Files and parquet through fsspec."""
