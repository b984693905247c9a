"""Rows of a sparse approximate inverse of a correlation matrix, by a square-root lasso of each column on the rest."""

from collections.abc import Iterator

import numpy as np
from numba import njit

from dask_distinf.numerics.gram import Array, DenseGram, Gram, ImplicitGram
from dask_distinf.numerics.lasso import run_coordinate_descent

_MAX_BATCH_VALUES = 2**20
_MIN_RESIDUAL_NORM = 0.01  # Keeps the penalty positive for a column that the others explain exactly.
_ZERO_RESIDUAL = 1e-8
_TOLERANCE = 1e-10


def solve_nodewise(
    gram: Gram, nodes: Array, penalty: float, refit: bool = False
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of rows T of the approximate inverse, scaled so that T @ G is one at each row's node.

    The residual z of column j minimizes ``norm(z) + penalty * sum(abs(slopes))``, so no other column has a
    correlation with z above `penalty`.

    Parameters
    ----------
    gram : Gram
        Its diagonal is one.
    nodes : array of int
        The columns to regress.
    penalty : float
    refit : bool
        Whether z is the least-squares residual on the selected columns. Shrunken slopes leave in z a part of what
        all columns have in common, such as a latent factor.

    Yields
    ------
    nodes : array of int
    rows : array
        T.
    products : array
        T @ G.
    """
    feature_count = len(gram.diagonal)
    batch_size = max(_MAX_BATCH_VALUES // feature_count, 128)
    for batch in np.array_split(nodes, -(-len(nodes) // batch_size)):
        all_rows = np.arange(len(batch))
        rows = np.zeros((len(batch), feature_count))
        rows[all_rows, batch] = 1
        products = gram.multiply(rows)
        penalties = np.full(len(batch), penalty)
        working_sets = np.zeros(rows.shape, dtype=bool)
        pending = all_rows
        while len(pending := pending[_extend_working_sets(pending, batch, products, penalties, working_sets)]):
            _solve_pending(gram, pending, working_sets, rows, products, penalty, penalties)
        if refit:
            lasso_rows = rows.copy()
            lasso_products = products.copy()
            working_sets = rows != 0
            working_sets[all_rows, batch] = False
            _solve_pending(gram, all_rows, working_sets, rows, products, 0.0, penalties)
            is_spanned = products[all_rows, batch] < _ZERO_RESIDUAL  # For example, one of a full set of indicators.
            rows[is_spanned] = lasso_rows[is_spanned]
            products[is_spanned] = lasso_products[is_spanned]
        scale = 1 / products[all_rows, batch][:, None]
        yield batch, np.multiply(rows, scale, out=rows), np.multiply(products, scale, out=products)


def _solve_pending(
    gram: Gram, pending: Array, working_sets: Array, rows: Array, products: Array, base_penalty: float, penalties: Array
) -> None:
    """Update `rows`, `products` and `penalties` of the `pending` nodes to the solution on their working sets."""
    if isinstance(gram, DenseGram | ImplicitGram):
        source = gram.matrix if isinstance(gram, DenseGram) else gram.features
        source_indices = np.arange(rows.shape[1])
    else:
        is_requested = working_sets[pending].any(axis=0)
        source = gram.get_block(np.flatnonzero(is_requested))
        source_indices = is_requested.cumsum() - 1
    is_implicit = isinstance(gram, ImplicitGram)
    _run_descents(source, is_implicit, source_indices, pending, working_sets, rows, products, base_penalty, penalties)
    products[pending] = gram.multiply(rows[pending])


@njit(cache=True, nogil=True)
def _extend_working_sets(pending: Array, nodes: Array, products: Array, penalties: Array, working_sets: Array) -> Array:
    """Add columns to the working set of each pending node that is not optimal, and return the mask of those nodes."""
    is_violated = np.zeros(len(pending), dtype=np.bool_)
    for k, i in enumerate(pending):
        gradient = products[i]
        working_set = working_sets[i]
        node = nodes[i]
        max_gradient = 0.0
        max_new_count = 40
        for j in range(len(gradient)):
            if working_set[j]:
                max_new_count += 1
            elif j != node:
                max_gradient = max(max_gradient, abs(gradient[j]))
        if max_gradient > penalties[i] * (1 + _TOLERANCE):
            is_violated[k] = True
            threshold = 0.8 * penalties[i]
            for _ in range(20):
                new_count = 0
                for j in range(len(gradient)):
                    new_count += abs(gradient[j]) >= threshold and not working_set[j]
                if new_count <= max_new_count:
                    break
                threshold += (max_gradient - threshold) / 8
            for j in range(len(gradient)):
                working_set[j] |= abs(gradient[j]) >= threshold and j != node
    return is_violated


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def _run_descents(
    source: Array,
    is_implicit: bool,
    source_indices: Array,
    pending: Array,
    working_sets: Array,
    rows: Array,
    products: Array,
    base_penalty: float,
    penalties: Array,
) -> None:
    """Solve each pending node on its working set. Row `source_indices[j]` of `source` is row j of G, or else of X'."""
    indices = np.empty(rows.shape[1], dtype=np.intp)
    for i in pending:
        size = 0
        for j in range(len(indices)):
            if working_sets[i, j]:
                indices[size] = j
                size += 1
        block = np.empty((size, size))
        slopes = np.empty(size)
        gradient = np.empty(size)
        penalty = np.empty(size)
        for a in range(size):
            slopes[a] = -rows[i, indices[a]]
            gradient[a] = products[i, indices[a]]
            source_row = source[source_indices[indices[a]]]
            for b in range(a + 1):
                value = 0.0
                if is_implicit:
                    other_row = source[source_indices[indices[b]]]
                    for t in range(len(source_row)):
                        value += source_row[t] * other_row[t]
                else:
                    value = source_row[source_indices[indices[b]]]
                block[a, b] = block[b, a] = value
        score = gradient.copy()
        for a in range(size):
            for b in range(size):
                score[a] += block[a, b] * slopes[b]
        for _ in range(5000):
            rss = 1.0
            for a in range(size):
                rss -= slopes[a] * (score[a] + gradient[a])
            penalties[i] = base_penalty * np.sqrt(max(rss, _MIN_RESIDUAL_NORM**2))
            for a in range(size):
                penalty[a] = penalties[i]
            # Untyped literals would compile the callee a second time.
            if run_coordinate_descent(block, gradient, penalty, np.bool_(False), slopes, np.int64(1), _TOLERANCE):
                break
        for a in range(size):
            rows[i, indices[a]] = -slopes[a]
