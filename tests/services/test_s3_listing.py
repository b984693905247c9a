"""Listings of MinIO, which has no directories."""

import pandas as pd
import pytest

import dask_distinf as di


@pytest.mark.parametrize(
    ("marker", "format_name"),
    [("_delta_log/0.json", "Delta Lake"), ("metadata/v1.metadata.json", "Iceberg"), ("_committed_7", "Databricks")],
)
def test_patterns_are_read_until_an_ancestor_has_a_marker(bucket, marker, format_name):
    for key in "ab":
        url = f"{bucket.url}/table/k={key}/part.parquet"
        pd.DataFrame({"x": [1.0]}).to_parquet(url, storage_options=bucket.storage_options)
    row_counts = {"table": 2, "table/k=a": 1, "table/*/*.parquet": 2, "**/k=b/p*": 1}
    for pattern, expected in row_counts.items():
        frame = di.read_parquet(f"{bucket.url}/{pattern}", storage_options=bucket.storage_options)
        assert len(frame.compute()) == expected
    bucket.filesystem.pipe_file(f"{bucket.url}/table/{marker}", b"{}")
    for pattern in row_counts:
        with pytest.raises(di.DataError, match=format_name):
            di.read_parquet(f"{bucket.url}/{pattern}", storage_options=bucket.storage_options)
