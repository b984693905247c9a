import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot
from hypothesis import given, strategies as st
from sqlglot import exp

import dask_distinf as di
from dask_distinf.summaries.terms import Term
from tests.sql_cases import CASES, assert_agrees, make_level_terms, make_rule, predict_table

TYPES_ABSENT_FROM_SQLITE = [
    "vectors",
    "several outputs",
    "large decimal levels",
    "timestamp levels",
    "zoned timestamp levels",
    "UUID levels",
]


@pytest.fixture(scope="module")
def run_duckdb():
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.execute("SET TimeZone = 'Asia/Tokyo'")  # No result may depend on the session's zone.

        def run_expression(expression, rows):
            connection.register("t", rows)
            return [value for (value,) in connection.execute(f"SELECT {expression} FROM t").fetchall()]

        yield run_expression


@pytest.mark.parametrize("case", CASES)
def test_duckdb_matches_predict(run_duckdb, case):
    rule, rows = CASES[case]
    assert_agrees(run_duckdb(rule.to_sql("duckdb"), rows), predict_table(rule, rows))


@pytest.mark.parametrize("case", [case for case in CASES if case not in TYPES_ABSENT_FROM_SQLITE])
def test_sqlite_matches_predict(case):
    rule, rows = CASES[case]
    frame = rows.to_pandas(integer_object_nulls=True)
    for column in rows.schema:
        if pa.types.is_decimal(column.type) or pa.types.is_date(column.type):  # SQLite stores these as text.
            frame[column.name] = rows[column.name].cast(pa.string()).to_pylist()
    with closing(sqlite3.connect(":memory:")) as connection:
        frame.to_sql("t", connection, index=False, dtype={"g": "BLOB"})
        actual = [value for (value,) in connection.execute(f"SELECT {rule.to_sql('sqlite')} FROM t")]
    assert_agrees(actual, predict_table(rule, rows))


@given(st.lists(st.text(min_size=1), min_size=2, max_size=5, unique=True))
def test_arbitrary_names_and_levels_are_quoted(run_duckdb, texts):
    name = "c" + texts[0].replace("\0", "")
    rule = make_rule(make_level_terms(name, texts[1:]))
    rows = pa.table({name: texts})
    assert_agrees(run_duckdb(rule.to_sql("duckdb"), rows), predict_table(rule, rows))


def test_nul_character_in_level_is_preserved(run_duckdb):
    rule = make_rule(make_level_terms("g", ["a\0b"]))
    rows = pa.table({"g": ["a\0b", "a", "ab"]})
    assert_agrees(run_duckdb(rule.to_sql("duckdb"), rows), predict_table(rule, rows))


def test_thousands_of_terms_stay_within_expression_depth_limit(run_duckdb, rng):
    labels = [f"level {index}" for index in range(1000)]
    rows = pa.table({f"x{index}": rng.normal(size=3) for index in range(2500)} | {"g": labels[-3:]})
    rule = make_rule([*map(Term, rows.column_names[:-1]), *make_level_terms("g", labels)])
    assert_agrees(run_duckdb(rule.to_sql("duckdb"), rows), predict_table(rule, rows))


def test_expression_can_be_an_operand(run_duckdb):
    rule, rows = CASES["nulls, NaN and unseen levels"]
    assert_agrees(run_duckdb(f"-2 * {rule.to_sql('duckdb')}", rows), -2 * predict_table(rule, rows))


def test_infinite_value_gives_null_class(run_duckdb):
    rule = make_rule([Term("x")], classes=("no", "yes"))
    assert run_duckdb(rule.to_sql("duckdb"), pa.table({"x": [np.inf, -np.inf]})) == [None, None]


@pytest.mark.parametrize("dialect", ["clickhouse", "databricks", "snowflake", "trino"])
@pytest.mark.parametrize("case", ["special levels", "special names", "vectors", "logit link", "many classes"])
def test_other_dialects_parse_back_to_the_same_names_and_levels(dialect, case):
    rule, _ = CASES[case]
    tree = sqlglot.parse_one(rule.to_sql(dialect), dialect=dialect)
    literals = {node.name for node in tree.find_all(exp.Literal)}
    assert {node.name for node in tree.find_all(exp.Column)} == set(rule.input_columns)
    assert {term.level for term in rule.terms if term.level and "${" not in term.level} <= literals


@pytest.mark.parametrize("case", ["special levels", "many classes", "two classes", "boolean levels"])
def test_tsql_has_only_unicode_literals_and_no_booleans(run_duckdb, case):
    rule, rows = CASES[case]
    sql = rule.to_sql("tsql")
    tree = sqlglot.parse_one(sql, dialect="tsql")
    assert not any(literal.is_string for literal in tree.find_all(exp.Literal))
    assert not any(text in sql for text in ("\\\n", "(1 = 1)", "(1 = 0)", "TRUE", "FALSE"))
    for national in list(tree.find_all(exp.National)):
        national.replace(exp.Literal.string(national.name))
    for dtype in tree.find_all(exp.DataType):  # FLOAT has 8 bytes in T-SQL.
        dtype.set("this", exp.DType.DOUBLE)
    assert_agrees(run_duckdb(tree.sql("duckdb"), rows), predict_table(rule, rows))


@pytest.mark.parametrize(
    ("terms", "dialect", "message"),
    [
        ([Term("x")], "duckbd", "Did you mean 'duckdb'"),
        ([Term("x"), Term("X")], "duckdb", "cannot tell the column 'x' from 'X'"),
        ([Term("${x}")], "spark", "as a variable"),
    ],
)
def test_unsupported_dialect_or_name_is_refused(terms, dialect, message):
    with pytest.raises(di.DistInfError, match=message):
        make_rule(terms).to_sql(dialect)


@pytest.mark.filterwarnings("ignore::dask_distinf.MissingValuesWarning", "ignore::dask_distinf.UnseenLevelsWarning")
@pytest.mark.parametrize(
    ("estimator", "make_target"),
    [
        (di.SelectiveLasso(), lambda signal: signal),
        (di.LinearDiscriminant(), lambda signal: np.array(["low", "mid", "high"])[np.digitize(signal, [0, 2])]),
        (di.GLM(family="binomial"), lambda signal: signal > 1),
    ],
)
def test_loaded_estimator_matches_predict_in_duckdb(run_duckdb, rng, tmp_path, estimator, make_target):
    X = pd.DataFrame({"x 1": rng.normal(size=400), "flag": rng.random(400) < 0.5, "g": rng.choice(["a", "b'"], 400)})
    fit = estimator.fit(X, make_target(X["x 1"] + X.flag + (X.g == "b'") + rng.normal(size=400)))
    fit.save(tmp_path / "fit.json")
    X.loc[:1, "g"] = ["unseen", None]
    X.loc[2, "x 1"] = np.nan
    assert_agrees(run_duckdb(di.load(tmp_path / "fit.json").to_sql(), X), fit.predict(X))
