"""Rules with the rows that are hardest to score in SQL. Every engine under test must agree with Python on them."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa

from dask_distinf.prediction.linear_rule import LinearRule
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import Term

SPECIAL_NAMES = [
    "two words", "it's", 'a "quote"', "back`tick", "back\\slash", "ends\\", "é中🙂", "<script>", "select", "a.b",
    "'; DROP TABLE t; --", "/* comment", "[x]", "100%", "?", ":name", "{x}", "new\nline", " padded ", "1",
]  # fmt: skip
SPECIAL_LEVELS = [
    *SPECIAL_NAMES, "", "NULL", "Select", "padded", "${env:HOME}", "$${a}${b}", "\\n", "\\u0041",
    "\t\r\a\b\f\v", "a\\\nb",
]  # fmt: skip


def make_rule(terms, score_count=1, scale=1.0, **options):
    """Return a rule with random coefficients, in which an unseen level has an effect too."""
    rng = np.random.default_rng(len(terms))
    return LinearRule(
        columns=tuple(dict.fromkeys(term.column for term in terms)),
        terms=tuple(terms),
        coef=scale * rng.normal(size=(len(terms), score_count)),
        intercept=rng.normal(size=score_count),
        unseen_effects={term.column: scale * rng.normal(size=score_count) for term in terms if term.level is not None},
        **options,
    )


def make_slope_rule(slopes, **options):
    """Return a rule on the column x with a score for each of `slopes`, and no intercept."""
    coef = np.array([slopes], dtype=float)
    return LinearRule(columns=("x",), terms=(Term("x"),), coef=coef, intercept=np.zeros(len(slopes)), **options)


def make_level_terms(column, labels):
    return [Term(column, label) for label in labels]


def make_mixed_rows(row_count=200):
    """Return a number and a category, with a null, a NaN and a level that no rule here has."""
    rng = np.random.default_rng(0)
    x = [None, np.nan, *rng.normal(size=row_count - 2).tolist()]
    g = [*rng.choice(["a", "b", "c", "reference", "unseen"], row_count - 1).tolist(), None]
    return pa.table({"x": x, "g": g, "exposure": [*rng.normal(size=row_count - 2).tolist(), None, 0.0]})


def zero_coefficients(rule, index):
    rule.coef[index] = 0
    return rule


def make_mixed_case(**options):
    return make_rule(MIXED_TERMS, references={"g": "reference"}, **options), make_mixed_rows()


MIXED_TERMS = [Term("x"), *make_level_terms("g", "abc")]
LARGE_ID = 10**30
NUMERIC_COLUMNS = {
    "boolean": pa.array([True, False, None, True]),
    "int8": pa.array([127, -128, 3, 0], pa.int8()),
    "int64": pa.array([2**63 - 1, -(2**63), 5, 1]),
    "float32": pa.array([0.1, 1e30, 2.0, np.nan], pa.float32()),
    "decimal": pa.array([Decimal("1.10"), Decimal("-99999999999.99"), Decimal("0.01"), None], pa.decimal128(38, 2)),
}
NOON = datetime.datetime(2013, 1, 2, 12)
MIDNIGHT = datetime.datetime(2013, 1, 2)
LEVEL_COLUMNS = {  # The levels of a rule, and the values to score.
    "integer": ([-1, 0, 2**53 + 1], [-1, 0, 2**53 + 1, 2**53, None]),
    "large decimal": ([LARGE_ID, LARGE_ID + 1], pa.array([LARGE_ID + i for i in range(3)], pa.decimal128(38, 0))),
    "float": ([0, 0.1, 2], [0.1, 2.0, -0.0, 7.5, np.nan, None]),
    "boolean": ([True], [True, False, None]),
    "date": (["2013-01-02"], [datetime.date(2013, 1, 2), datetime.date(2013, 1, 3), None]),
    "timestamp": (["2013-01-02", "2013-01-02T12:00:00"], [MIDNIGHT, NOON, NOON.replace(microsecond=1), None]),
    "zoned timestamp": (
        ["2013-01-02T00:00:00+00:00", "2013-01-02T12:00:00+00:00"],
        pa.array([MIDNIGHT, NOON, NOON.replace(hour=5), None], pa.timestamp("us", "America/New_York")),
    ),
    "UUID": ([str(uuid.UUID(int=2**127))], [uuid.UUID(int=2**127), uuid.UUID(int=1), None]),
}
NEAR_ZERO = pa.table({"x": [-1.0, -0.0, 0.0, 1.0]})
EXTREME_SCORES = pa.table({"x": [-1e300, -800, -745.2, -720, -709, 0, 709, 709.7, 710, 800, 1e300, None]})

CASES = {
    "nulls, NaN and unseen levels": make_mixed_case(),
    "null in an unused column": (zero_coefficients(make_rule(MIXED_TERMS), 0), make_mixed_rows()),
    "seen level with a zero coefficient": (zero_coefficients(make_rule(MIXED_TERMS), 1), make_mixed_rows()),
    "imputed": make_mixed_case(fills={"x": 0.25, "g": "b"}),
    "imputed with the reference level": make_mixed_case(fills={"g": "reference"}),
    "imputed with an unseen level": make_mixed_case(fills={"g": "unseen"}),
    "nothing selected": make_mixed_case(scale=0),
    "tiny coefficients": (make_rule([Term("x")], scale=1e-200), pa.table({"x": [1e200, 3e199, 1e-200, 5e-324]})),
    "logit link": make_mixed_case(link="logit"),
    "logit link at extreme scores": (make_slope_rule([1], link="logit"), EXTREME_SCORES),
    "log link with an offset": make_mixed_case(link="log", offset="exposure"),
    "log link at extreme scores": (make_slope_rule([1], link="log"), EXTREME_SCORES),
    "several outputs": make_mixed_case(score_count=3, outputs=(0.1, 0.5, 0.9)),
    "two classes": make_mixed_case(classes=(False, True)),
    "two classes, tied": (make_slope_rule([1], classes=(-1, 1)), NEAR_ZERO),
    "many classes": make_mixed_case(score_count=3, classes=("it's", "${b}", "c\\")),
    "many classes, tied": (make_slope_rule([0, 1, 1], classes=(0.5, 1.5, 2.5)), NEAR_ZERO),
    "null in a column of one class's score": (
        zero_coefficients(make_rule(MIXED_TERMS, score_count=3, classes=(1, 2, 3)), np.s_[0, :2]),
        make_mixed_rows(),
    ),
    "special names": (
        make_rule([Term(name) for name in SPECIAL_NAMES]),
        pa.table({name: [index, 2.0**index] for index, name in enumerate(SPECIAL_NAMES)}),
    ),
    "special levels": (
        make_rule(make_level_terms("g", SPECIAL_LEVELS)),
        pa.table({"g": [*SPECIAL_LEVELS, "unseen", None]}),
    ),
    "vectors": (
        make_rule([Term("v", position=0), Term("v", position=2)]),
        pa.table({"v": [[1.0, 2.0, 3.0], None, [4.0, None, 6.0], [None, 8.0, 9.0], [1.0, 2.0, np.nan]]}),
    ),
    **{f"{name} column": (make_rule([Term("x")]), pa.table({"x": values})) for name, values in NUMERIC_COLUMNS.items()},
    **{
        f"{name} levels": (make_rule(make_level_terms("g", labels)), pa.table({"g": values}))
        for name, (labels, values) in LEVEL_COLUMNS.items()
    },
}


def assert_agrees(actual, expected):
    """Compare an engine's column, as a list in which a missing value must be None and not NaN, with Python's."""
    if expected.dtype.kind == "f":
        assert not any(value != value for value in np.array(actual, dtype=object).ravel())
        np.testing.assert_allclose(np.array(actual, dtype=float), expected, rtol=1e-11, atol=1e-300)
    else:
        assert actual == expected.tolist()


def predict_table(rule, rows):
    return rule.evaluate(Table(rows.column, len(rows)))
