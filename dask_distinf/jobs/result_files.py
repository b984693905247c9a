"""The two files that a run publishes for each analysis, and what a later run reads from them."""

import datetime
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic_core

from dask_distinf.base.result import Result
from dask_distinf.jobs.references import ReferenceLevels
from dask_distinf.storage.files import Location


@dataclass(frozen=True)
class ResultFiles:
    """The contents of `<analysis>.json` and `<analysis>.parquet`.

    A few keys are read from the JSON directly. Loading a result with many groups would take as long as fitting it.
    """

    saved_result: bytes
    table: bytes

    @classmethod
    def from_result(cls, result: Result, *, analysis: str, run_id: str, as_of: datetime.datetime) -> ResultFiles:
        """Return the files of `result`. Its table gets the columns `run_id`, `as_of` and `analysis`."""
        run_columns = {
            "run_id": pa.scalar(run_id),
            "as_of": pa.scalar(as_of.astimezone(datetime.UTC), pa.timestamp("us", "UTC")),
            "analysis": pa.scalar(analysis),
        }
        summary = result.summary()
        new_names = {name: f"{name}_" for name in run_columns}  # For example for `group_by: as_of`.
        summary = summary.rename(columns=new_names).rename_axis([new_names.get(n, n) for n in summary.index.names])
        table = pa.Table.from_pandas(summary, preserve_index=True)
        for name, value in run_columns.items():
            table = table.append_column(name, pa.repeat(value, len(table)))
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink)
        return cls(result.to_json(), sink.getvalue().to_pybytes())

    @classmethod
    def read(cls, run_directory: Location, analysis: str) -> ResultFiles | None:
        """Return the files of `analysis` in a published run, or None if they are absent or damaged."""
        saved_result = (run_directory / f"{analysis}.json").read_if_present()
        table = (run_directory / f"{analysis}.parquet").read_if_present()
        files = cls(saved_result or b"", table or b"")
        try:
            _ = files.reference_levels, files.model, files.summary
        except ValueError, LookupError, TypeError, AttributeError, OSError:
            return None
        return files

    def name_files(self, analysis: str) -> dict[str, bytes]:
        """Return the content of each file by its name."""
        return {f"{analysis}.json": self.saved_result, f"{analysis}.parquet": self.table}

    @cached_property
    def summary(self) -> pd.DataFrame:
        return pq.ParquetFile(pa.BufferReader(self.table)).read(use_threads=False).to_pandas(use_threads=False)

    @cached_property
    def _members(self) -> dict[str | None, dict[str, Any]]:
        """The saved result of each group, by its label as text; or the only one, by None."""
        saved = pydantic_core.from_json(self.saved_result)
        if saved["kind"] == "GroupedResult":
            return {str(label): member for label, member in saved["content"]["groups"]}
        return {None: saved}

    @cached_property
    def model(self) -> tuple[object, ...]:
        """What two results must have in common for their coefficients to be comparable."""
        member = next(iter(self._members.values()))
        return member["kind"], member["content"].get("target_"), member["content"].get("family")

    @cached_property
    def reference_levels(self) -> ReferenceLevels:
        designs = {label: member["content"].get("design_") or {} for label, member in self._members.items()}
        return {label: design.get("references", {}) for label, design in designs.items()}
