"""Comparison of the coefficients of two runs."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from dask_distinf.errors import StorageError, format_names
from dask_distinf.jobs.history import find_run, list_runs, require_latest
from dask_distinf.jobs.publish import Manifest, get_marker_name
from dask_distinf.jobs.result_files import ResultFiles
from dask_distinf.reporting.section import Changes
from dask_distinf.storage.files import Location, StorageOptions, Url
from dask_distinf.summaries.terms import Label, Term

MIN_STANDARDIZED_CHANGE = 2.0
MIN_RELATIVE_CHANGE = 0.1  # For a coefficient without a standard error.

_ESTIMATE_COLUMNS = ("estimate", "coefficient", "coef")
_CHANGE_KINDS = ("entered", "left", "moved")
_INTERCEPT = "intercept"


class _Coefficient(NamedTuple):
    estimate: float
    std_error: float


type _Coefficients = dict[str, _Coefficient]  # By feature.


@dataclass(frozen=True)
class RunDiff:
    """The differences between two runs.

    Parameters
    ----------
    old_path, new_path : str
        The runs' directories, relative to the output.
    analyses : dict
        For each analysis of either run, a `description` and a `table` of the features that entered, left or moved.
    """

    old_path: str
    new_path: str
    analyses: dict[str, Changes]


def diff_runs(
    output: Url, old_run: str | None = None, new_run: str | None = None, storage_options: StorageOptions = None
) -> RunDiff:
    """Compare the coefficients of two published runs.

    Parameters
    ----------
    output : str or path
        A job's output.
    old_run : str, optional
        The name of a directory in `runs`. By default the run before `new_run`, by logical date.
    new_run : str, optional
        By default the latest run.
    storage_options : dict, optional
        Passed to the file system.

    Returns
    -------
    RunDiff
    """
    location = Location.from_url(output, storage_options)
    new = find_run(location, new_run or require_latest(location)["path"])
    old = find_run(location, old_run) if old_run else _find_preceding_run(location, new)
    analyses = {}
    for name in new["analyses"] | old["analyses"]:
        if name not in old["analyses"] or name not in new["analyses"]:
            description = f"This analysis is only in the {'new' if name in new['analyses'] else 'old'} run."
            analyses[name] = Changes(description, pd.DataFrame())
            continue
        changes = None
        if "p_value" not in new["analyses"][name]:  # A test's table has differences between samples.
            changes = compare_results(_read_files(location, old, name), _read_files(location, new, name), old)
        analyses[name] = changes or Changes("This analysis has no coefficients to compare.", pd.DataFrame())
    return RunDiff(old_path=old["path"], new_path=new["path"], analyses=analyses)


def _find_preceding_run(output: Location, run: Manifest) -> Manifest:
    older_runs = [manifest for manifest in list_runs(output) if get_marker_name(manifest) < get_marker_name(run)]
    if not older_runs:
        raise StorageError(f"{output} has no run before {run['run_id']!r} to compare it with.")
    return older_runs[-1]


def _read_files(output: Location, run: Manifest, analysis: str) -> ResultFiles:
    if (files := ResultFiles.read(output / run["path"], analysis)) is None:
        raise StorageError(f"The files of {analysis!r} in {output / run['path']} are missing or damaged.")
    return files


def compare_results(old: ResultFiles, new: ResultFiles, old_run: Manifest) -> Changes | None:
    """Return the changes of one analysis since `old_run`, or None if its table has no coefficients."""
    if (new_blocks := _get_coefficient_blocks(new.summary)) is None:
        return None
    prefix = f"Compared with run {old_run['run_id']} (as of {old_run['as_of'][:10]})"
    old_blocks = _get_coefficient_blocks(old.summary)
    if old_blocks is None or old.model != new.model or old.summary.index.names != new.summary.index.names:
        return Changes(f"{prefix}, the method, target or grouping differs.", pd.DataFrame())
    rows = []
    for block in new_blocks | old_blocks:
        group = None if None in new.reference_levels else block[0]
        old_coefficients = old_blocks.get(block, {})
        new_coefficients = new_blocks.get(block, {})
        old_references = old.reference_levels.get(group, {})
        _align_references(old_coefficients, new_coefficients, old_references, new.reference_levels.get(group, {}))
        for feature in new_coefficients | old_coefficients:
            if change := _classify_change(old_coefficients.get(feature), new_coefficients.get(feature)):
                rows.append(((*block, feature), change))
    rows.sort(key=lambda row: (_CHANGE_KINDS.index(row[1].change), -abs(row[1].z) if math.isfinite(row[1].z) else 0))
    index = pd.MultiIndex.from_tuples([labels for labels, _ in rows], names=new.summary.index.names)
    table = pd.DataFrame(
        [change for _, change in rows], index if index.nlevels > 1 else index.get_level_values(0), _Change._fields
    )
    clauses = []
    for kind in _CHANGE_KINDS:
        if names := [" / ".join(labels) for labels, change in rows if change.change == kind]:
            clauses.append(f"{format_names(names)} {kind}")
    return Changes(f"{prefix}, {'; '.join(clauses) or 'no feature entered, left or moved'}.", table)


def _get_coefficient_blocks(summary: pd.DataFrame) -> dict[tuple[str, ...], _Coefficients] | None:
    """Return the coefficients for each combination of the outer index levels, such as a group and a quantile."""
    column = next((name for name in _ESTIMATE_COLUMNS if name in summary), None)
    if column is None or summary.index.names[-1] != "feature":
        return None
    std_errors = summary["std_error"].tolist() if "std_error" in summary else [math.nan] * len(summary)
    levels = [map(str, summary.index.get_level_values(level).tolist()) for level in range(summary.index.nlevels)]
    blocks: dict[tuple[str, ...], _Coefficients] = defaultdict(dict)
    for labels, estimate, std_error in zip(
        zip(*levels, strict=True), summary[column].tolist(), std_errors, strict=True
    ):
        blocks[labels[:-1]][labels[-1]] = _Coefficient(estimate, std_error)
    return blocks


class _Change(NamedTuple):
    change: str
    old_estimate: float
    new_estimate: float
    z: float = math.nan


def _classify_change(old: _Coefficient | None, new: _Coefficient | None) -> _Change | None:
    if old is None or new is None:
        old_estimate = old.estimate if old else math.nan
        return _Change("left" if old else "entered", old_estimate, new.estimate if new else math.nan)
    difference = new.estimate - old.estimate
    magnitude = max(abs(old.estimate), abs(new.estimate))
    std_error = math.hypot(old.std_error, new.std_error)
    if std_error > 0:
        z = difference / std_error
        has_moved = abs(z) > MIN_STANDARDIZED_CHANGE
    else:
        z = math.nan
        has_moved = abs(difference) > MIN_RELATIVE_CHANGE * magnitude
    return _Change("moved", old.estimate, new.estimate, z) if has_moved else None


def _align_references(
    old: _Coefficients, new: _Coefficients, old_references: Mapping[str, Label], new_references: Mapping[str, Label]
) -> None:
    """Express, in place, each column whose reference level differs as contrasts with a level that both runs have."""
    for column in old_references.keys() & new_references.keys():
        old_reference = Term(column, old_references[column]).name
        new_reference = Term(column, new_references[column]).name
        if old_reference == new_reference:
            continue
        candidates = [new_reference, old_reference, *(name for name in new if name.startswith(f"{column}="))]
        for level in candidates:
            if (level in old or level == old_reference) and (level in new or level == new_reference):
                _rebase_column(old, column, old_reference, level)
                _rebase_column(new, column, new_reference, level)
                break


def _rebase_column(coefficients: _Coefficients, column: str, reference: str, new_reference: str) -> None:
    """Change the reference level of `column` in place. The standard errors ignore the covariances."""
    if reference == new_reference:
        return
    shift = coefficients.pop(new_reference)
    coefficients[reference] = _Coefficient(0.0, 0.0)
    for name, coefficient in coefficients.items():
        if name == _INTERCEPT or name.startswith(f"{column}="):
            estimate = coefficient.estimate + (shift.estimate if name == _INTERCEPT else -shift.estimate)
            coefficients[name] = _Coefficient(estimate, math.hypot(coefficient.std_error, shift.std_error))
