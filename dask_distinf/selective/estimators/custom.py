"""The estimator for a selection rule that the user supplies."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import FiniteFloat, PlainSerializer
from pydantic.json_schema import SkipJsonSchema

from dask_distinf.selective.estimators.base import SelectiveEstimator
from dask_distinf.selective.options import RuleContext, RuleSpec
from dask_distinf.selective.rules.base import Rule
from dask_distinf.selective.rules.custom import Constraints, CustomRule
from dask_distinf.storage.saved import Floats, Matrix, saved_keys
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.terms import get_term_names

# Code is not saved: a loaded fit has its results, and no function.
RuleFunction = Annotated[
    SkipJsonSchema[Callable[[pd.Series, pd.DataFrame], Iterable[str]]], PlainSerializer(lambda _: None)
]


@saved_keys("rule", "features", "A", "b", "quadratic")
@dataclass(kw_only=True, eq=False, repr=False)
class SelectiveCustom(SelectiveEstimator):
    """Least squares on features selected by a rule of your own, with inference that allows for the selection.

    The rule may depend on the target only through Z = X'y. X and y are centered if there is an intercept, and X is
    standardized if `standardize` is set. Z has an entry for each feature that is not set aside, in column order.

    Parameters
    ----------
    rule : callable, optional
        Takes Z as a Series and X'X as a DataFrame, and returns the names of the features to select. They include every
        level of a column that has three or more. It is evaluated every 0.05 standard errors along each line.
    features : list of str, optional
        In place of `rule`: the features that were selected because Z satisfied the constraints. This Z omits the first
        level of each categorical column.
    A, b : array, optional
        The constraints ``A @ Z <= b``.
    quadratic : list of (Q, a, c), optional
        The constraints ``Z @ Q @ Z + a @ Z <= c``.
    """

    rule: RuleFunction | None = None
    features: list[str] | None = None
    A: Matrix | None = None
    b: Floats | None = None
    quadratic: list[tuple[Matrix, Floats, FiniteFloat]] | None = None

    _title = "Selective inference"

    def _get_rule_spec(self) -> RuleSpec:
        return RuleSpec(build=self._build_rule, needs_full_gram=True, has_fixed_event=self.rule is None)

    def _build_rule(self, context: RuleContext) -> Rule:
        problem = context.problem
        scales = problem.penalty_scales
        names = pd.Index(get_term_names(problem.terms))
        gram = pd.DataFrame(problem.matrix / scales / scales[:, None], index=names, columns=names)

        def choose_features(z: Array) -> Array:
            selected = self.rule(pd.Series(z, names), gram) if self.rule else self.features or []
            return np.unique(np.array([context.candidates.get_index(name) for name in selected], dtype=np.intp))

        if self.rule is not None:
            return CustomRule(choose_features)
        constraints = Constraints.from_options(problem.score / scales, self.A, self.b, self.quadratic)
        return CustomRule(choose_features, constraints)

    def _get_conflicts(self) -> Mapping[str, object]:
        has_constraints = any(part is not None for part in (self.A, self.b, self.quadratic))
        return {
            **super()._get_conflicts(),
            "Give either rule, or features with the constraints that selected them.": (
                (self.rule is None) == (self.features is None) or (self.rule is not None and has_constraints)
            ),
            'A custom rule has no signs of its own. Use condition="model".': self.condition == "signs",
            'Constraints describe one selection on all rows. A holdout and condition="feature" need rule.': (
                self.rule is None and (self.holdout is not None or self.condition == "feature")
            ),
        }

    def _describe_rule(self) -> str:
        return "a custom rule"
