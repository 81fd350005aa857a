"""Small parquet inputs."""

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.output.parts import footer_of
from pipeline.storage.parquet import ParquetBuffer


def write(path, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def write_plain(path, texts):
    """Without compression or statistics, so that other texts of the same length give the same footer."""
    path.parent.mkdir(exist_ok=True)
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "row_group_size": 20}
    pq.write_table(pa.table({"text": texts}), path, **options)


def sentences(count):
    return [f"Party {row} shall pay {row * 7} dollars." for row in range(count)]


def store_part(folder, manifest, table, stats):
    folder.part(stats.shard).publish(ParquetBuffer(table).finish(footer_of(manifest.run_id, stats)))
