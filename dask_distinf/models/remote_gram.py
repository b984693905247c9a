"""The Gram matrix of a partitioned dataset, fetched in parts."""

from collections.abc import Sequence

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import LimitError
from dask_distinf.numerics.psd import invert_psd
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Term

MAX_WORKING_SET = 8_000


class RemoteGram:
    """The `Gram` of the columns ``(terms - center) / norms``. Each request for entries not yet cached costs a round.

    Parameters
    ----------
    dataset : Dataset
    terms : sequence of Term
    required_columns : sequence of str
        Rows with a null in one of these columns are omitted.
    center, norms : array
    max_prefetch : int
        A product that involves at most this many uncached rows of the matrix fetches and caches those rows.

    Attributes
    ----------
    block_indices : array
        The features whose cross-products with each other are cached.
    """

    def __init__(
        self,
        dataset: Dataset,
        terms: Sequence[Term],
        required_columns: Sequence[str],
        center: Array,
        norms: Array,
        max_prefetch: int = 0,
    ) -> None:
        self.dataset = dataset
        self.terms = tuple(terms)
        self.required_columns = tuple(required_columns)
        self.center = center
        self.norms = norms
        self.max_prefetch = max_prefetch
        self.diagonal = np.ones(len(terms))
        self.block_indices = np.zeros(0, dtype=np.intp)
        self._block = np.zeros((0, 0))
        self._rows: dict[int, Array] = {}

    def get_block(self, indices: Array) -> Array:
        """Return ``G[indices][:, indices]``. Only new entries are sent, and only their columns are read."""
        if len(new_indices := np.setdiff1d(indices, self.block_indices)):
            self._extend_block(new_indices)
        order = self.block_indices.argsort()
        positions = order[self.block_indices.searchsorted(indices, sorter=order)]
        return self._block[np.ix_(positions, positions)]

    def get_rows(self, indices: Array) -> Array:
        """Return ``G[indices]``."""
        if len(new_indices := self.find_uncached_rows(indices)):
            new_rows = self._fetch_product(new_indices, np.eye(len(new_indices)))
            self._rows |= zip(new_indices.tolist(), new_rows, strict=True)
        return np.array([self._rows[index] for index in indices]).reshape(len(indices), len(self.terms))

    def multiply(self, vectors: Array) -> Array:
        """Return ``vectors @ G``, for one sparse vector or a matrix with one in each row."""
        if vectors.ndim == 1:
            return self.multiply(vectors[None])[0]
        support = np.flatnonzero(vectors.any(axis=0))
        if len(self.find_uncached_rows(support)) <= max(self.max_prefetch, len(vectors)):
            return vectors[:, support] @ self.get_rows(support)
        return self._fetch_product(support, vectors[:, support])

    def solve(self, right_side: Array) -> Array:
        """Return a solution of ``G @ x = right_side``, exact if `right_side` is a combination of the cached rows."""
        cached = np.fromiter(self._rows, dtype=np.intp)
        solution = np.zeros(right_side.shape)
        solution[cached] = invert_psd(self.get_rows(cached)[:, cached]) @ right_side[cached]
        return solution

    def find_uncached_rows(self, indices: Array) -> Array:
        """Return those of `indices` whose rows of the matrix have not been fetched."""
        return np.array(sorted(set(indices.tolist()) - self._rows.keys()), dtype=np.intp)

    def _extend_block(self, new_indices: Array) -> None:
        cached_count = len(self.block_indices)
        indices = np.concatenate([self.block_indices, new_indices])
        if len(indices) > MAX_WORKING_SET:
            raise LimitError(
                f"The fit involves over {MAX_WORKING_SET:,} features, too many to solve for on the client. "
                "Use a larger penalty, or request fewer coefficients."
            )
        terms = tuple(self.terms[index] for index in indices)
        reduction = Reduction(
            self._get_columns(terms),
            _compute_new_entries,
            broadcast=(terms, self.required_columns, self.center[indices], cached_count),
            is_row_additive=True,
        )
        block = np.zeros((len(indices), len(indices)))
        is_new = np.tri(len(new_indices), len(indices), cached_count, dtype=bool)
        block[cached_count:][is_new] = self.dataset.run(reduction)
        block /= np.outer(self.norms[indices], self.norms[indices])
        block += np.tril(block, -1).T
        block[:cached_count, :cached_count] = self._block
        self.block_indices = indices
        self._block = block

    def _fetch_product(self, support: Array, values: Array) -> Array:
        reduction = Reduction(
            self._get_columns(self.terms),
            _compute_product,
            broadcast=(self.terms, self.required_columns, self.center, support, (values / self.norms[support]).T),
            is_row_additive=True,
        )
        return self.dataset.run(reduction).T / self.norms

    def _get_columns(self, terms: Sequence[Term]) -> list[str]:
        return list(dict.fromkeys([*(term.column for term in terms), *self.required_columns]))


def _compute_new_entries(
    table: Table, terms: tuple[Term, ...], required_columns: tuple[str, ...], center: Array, cached_count: int
) -> Array:
    """Return the lower triangle of a partition's X'X, without its first `cached_count` rows."""
    products = np.zeros((len(terms) - cached_count, len(terms)))
    for block in RowBlocks(table, terms, required_columns, center):
        matrix = block.to_matrix()
        products += matrix[:, cached_count:].T @ matrix
    return products[np.tri(len(products), len(terms), cached_count, dtype=bool)]


def _compute_product(
    table: Table,
    terms: tuple[Term, ...],
    required_columns: tuple[str, ...],
    center: Array,
    support: Array,
    values: Array,
) -> Array:
    """Return a partition's ``X'X[:, support] @ values``."""
    coef = np.zeros((len(terms), values.shape[1]))
    coef[support] = values
    product = np.zeros(coef.shape)
    for block in RowBlocks(table, terms, required_columns, center):
        product += block.tdot(block.dot(coef))
    return product
