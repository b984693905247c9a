"""Li and Zhao's one-shot and two-round discriminants: partitions invert their own covariance and send O(p) numbers."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Literal

import numpy as np

from dask_distinf.discriminant.dense.exact import DiscriminantFit
from dask_distinf.discriminant.dense.local_scores import LocalDiscriminant, WeightedScoreSum
from dask_distinf.discriminant.fisher import ClassScores, compute_projected_slopes, resolve_priors
from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.layout import LayoutCheck
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError
from dask_distinf.storage.saved import Floats
from dask_distinf.summaries.alignment import expand_to_terms
from dask_distinf.summaries.classes import iterate_class_matrices
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.column_pass import compute_column_moments
from dask_distinf.summaries.design import CONSTANT, Design, drop_reference_levels
from dask_distinf.summaries.row_counts import NanPolicy
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Label, Term, get_indices, get_term_names

_MAX_TAIL_BIAS = 0.03  # A larger relative bias of the slopes costs one more round, which removes it.


def fit_protocol_discriminant(
    dataset: Dataset,
    target: str,
    *,
    method: Literal["two_round", "one_shot"],
    priors: Sequence[float] | None,
    published: bool,
    check_layout: bool,
    nan_policy: NanPolicy,
) -> DiscriminantFit:
    """Return the weighted average of the partitions' discriminants. The options are `LinearDiscriminant`'s."""
    features = tuple(dataset.get_features(target))
    columns = [*features, target]
    is_two_round = method == "two_round"
    local = LocalDiscriminant(features=features, target=target, published=published)
    check = LayoutCheck(
        f"method={method!r}", features, by=target, allow_class_imbalance=is_two_round, enabled=check_layout
    )
    with dataset.cache_partitions(columns, "few") if is_two_round else nullcontext(dataset) as cached:
        if is_two_round:
            summarize = partial(compute_column_moments, columns=features, by=target)
            class_moments = check.run_reduction(cached, Reduction(columns, summarize))
        else:
            class_moments, score_sums = check.run_reduction(cached, Reduction(columns, local.fit_one_shot))
        class_moments.tally.enforce(nan_policy)
        class_priors = resolve_priors(priors, class_moments.labels, class_moments.sizes, target)
        center = class_moments.sizes @ class_moments.means / class_moments.sizes.sum()
        if is_two_round:
            apply_precision = partial(local.apply_precision, class_moments.terms)
            score_sum = cached.run(Reduction(columns, apply_precision, broadcast=(class_moments.means - center,)))
        else:
            score_sum = score_sums.get(class_moments.labels)
        design, scores = _average_scores(score_sum, class_moments, check)
        indices = get_indices(design.terms, class_moments.terms)
        if is_two_round:
            scores = ClassScores.from_slopes(scores.slopes, class_moments.means[:, indices], center[indices])
        if score_sum.tail_bias / score_sum.weight >= _MAX_TAIL_BIAS:
            scores = _rescale_scores(cached, local, class_moments.take(design.terms), scores)
    return DiscriminantFit(
        design=design.with_means(center[get_indices(design.candidates, class_moments.terms)]),
        class_moments=class_moments,
        priors=class_priors,
        scores=scores,
        partition_count=score_sum.partition_count,
    )


def _average_scores(
    score_sum: WeightedScoreSum | None, class_moments: ColumnMoments, check: LayoutCheck
) -> tuple[Design, ClassScores]:
    """Return the design without the terms that no partition estimated, and the mean scores on its terms."""
    terms = class_moments.terms
    design = drop_reference_levels(terms, check.columns)
    if score_sum is None or 2 * score_sum.row_count < class_moments.tally.used:
        min_row_count = len(design.candidates) + len(class_moments.labels) + 3
        class_requirement = "" if check.allow_class_imbalance else f", and rows of every class of {check.by!r}"
        raise DataError(
            f"{check.protocol} needs partitions with more than {min_row_count:,} rows each{class_requirement}, but "
            "most rows are in other partitions. Use method='global', or fewer partitions from dask_distinf.deal."
        )
    slopes = expand_to_terms(score_sum.slopes, score_sum.terms, terms) / score_sum.weight
    intercepts = score_sum.intercepts / score_sum.weight
    for column, level in design.references.items():  # A partition that lacks the reference level used another.
        shift = slopes[:, terms.index(Term(column, level))].copy()
        slopes[:, [term.column == column for term in terms]] -= shift[:, None]
        intercepts = intercepts + shift[: len(intercepts)]
    estimated_names = {terms[index].name for index in np.flatnonzero(slopes.any(axis=0))}
    unestimated_names = set(get_term_names(design.candidates)) - estimated_names
    exclusions = {name: exclusion for name, exclusion in score_sum.exclusions.items() if name in unestimated_names}
    differs_by_class = np.ptp(class_moments.means, axis=0) > 1e-12 * np.abs(class_moments.means[0])
    for index in np.flatnonzero(differs_by_class & ~class_moments.squares.any(axis=0)):
        if exclusions.get(terms[index].name) == CONSTANT:
            raise DataError(
                f"{terms[index].name!r} separates the classes and is constant within them, so no partition can "
                "invert its covariance. Remove it, or use method='global'."
            )
    design = design.exclude(exclusions)
    return design, ClassScores(slopes.T[get_indices(design.terms, terms)], intercepts)


def _rescale_scores(
    dataset: Dataset, local: LocalDiscriminant, class_moments: ColumnMoments, scores: ClassScores
) -> ClassScores:
    """Return Fisher's exact rule on `scores`, from one round that computes their within-class scatter."""
    directions = np.diff(scores.slopes)
    directions = directions[:, directions.any(axis=0)]
    if not directions.size:
        return scores
    means = class_moments.means
    map_partition = partial(_compute_projected_scatter, local, class_moments.terms, class_moments.labels)
    scatter = dataset.run(Reduction([*local.features, local.target], map_partition, broadcast=(means, directions)))
    within = scatter / class_moments.sizes.sum()
    fractions = class_moments.sizes / class_moments.sizes.sum()
    center = fractions @ means
    variances = within.diagonal() + fractions @ ((means - center) @ directions) ** 2
    slopes = compute_projected_slopes(directions, within, variances, means - center)
    return ClassScores.from_slopes(slopes, means, center)


def _compute_projected_scatter(
    local: LocalDiscriminant,
    terms: Sequence[Term],
    labels: Sequence[Label | None],
    table: Table,
    means: Floats,
    directions: Floats,
) -> Floats:
    scatter = np.zeros((directions.shape[1], directions.shape[1]))
    for _, rows in iterate_class_matrices(table, local.features, local.target, terms, labels, means):
        projections = rows @ directions
        scatter += projections.T @ projections
    return scatter
