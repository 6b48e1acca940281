"""Reading a site's file, and the command's outputs."""

import re
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from secagg import InputError
from secagg.fl.analytics import TableSettings, compute_statistics
from secagg.fl.analytics.table import Table
from secagg.fl.cli import main

QUERY = {
    "columns": {"age": {"min": 0, "max": 100, "bins": 2}, "grade": {"categories": ["I", "II"]}},
    "survival": {"time": "age", "event": "died", "max": 100, "bins": 2},
}
FRAME = pd.DataFrame({"age": [30.5, None, 70], "grade": ["I", "II", None], "died": [0, 1, 1]})
CLEAN = "age,grade,died\n30.5,I,0\n,II,1\n70,,1\n"
AMBIGUOUS_POINT = "in column 'age', each number with a point is like 1.234"


def compute_figures(source, **settings):
    return compute_statistics(QUERY, [source, FRAME[:0], FRAME[:0]], **settings).figures


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace(",", "\t"),
        "Died, GRADE ,Age\nno,i,30.5\nTRUE, ii ,NA\n1.0,N/A, 70\n",
        "Cohort export\n\n" + CLEAN.replace("\n", "\n\n"),
        "Cohort export,,\n,,\n" + CLEAN + ",,\n",
        CLEAN + ' , ,\t\n"","",""\n',
        'id,age,grade,died\n#1,"30.5",I,0\n"2,a",,II,1\n3,70,,1\n',
    ],
)
def test_file_variant_gives_the_clean_result(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    assert compute_figures(tmp_path / "table.csv") == compute_figures(FRAME)


def test_parquet_and_stated_conventions_give_the_clean_result(tmp_path):
    FRAME.to_parquet(tmp_path / "table.parquet")
    FRAME.to_csv(tmp_path / "table.csv", sep=";", decimal=",", encoding="utf-16")
    expected = compute_figures(FRAME)
    assert compute_figures(tmp_path / "table.parquet") == expected
    assert compute_figures(tmp_path / "table.csv", decimal_comma=True, encoding="utf-16") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age;grade;died\n1,234;I;0\n", "column 'age' has '1,234', which is not a number.*decimal_comma"),
        (CLEAN + "3,I,0\n" * 70_000 + "<5,I,0\n", "column 'age' has '<5'"),
        ("age,grade,died\n950,I,0\n1.814,I,0\n", AMBIGUOUS_POINT),
        ("age;grade;died\n1.814;I;0\n.;I;0\nNA;I;0\n 2.018 ;I;1\n", AMBIGUOUS_POINT),
        ("age,grade,died\n30,I,1\n40,I,\n", "column 'died' is an event, and all its values are 1.*event_coding"),
        ("age,grade,died\n" + "950,I,0\n" * 70_000 + "1.814,I,0\n", AMBIGUOUS_POINT),
        (CLEAN + "  \n", ".*a line of spaces"),
        (CLEAN + "3,I,0\n" * 30_000 + "3,I,0\r\n3,I,0\r\n", "cannot be read.*line ending"),
        (CLEAN + "3,I,2\n", "column 'died' has 2; an event must be.*event_coding.* to 1/2"),
        (CLEAN + "3,I,dead\n", "column 'died' has 'dead'"),
        ("age,Age,grade,died\n1,2,I,0\n", "2 columns are named 'age'"),
        ("years,grade,died\n1,I,0\n", "there is no column 'age'"),
        (CLEAN + "3,I\n4,I,0\n", "there is no column|cannot be read"),
        (CLEAN + "3,I,0\n" * 70_000 + "3,I\n", "cannot be read"),
        ("", "the file is empty"),
    ],
    ids=lambda value: value[-20:],
)
def test_ambiguous_file_is_rejected_with_its_cause(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=f"table.csv: ({message})"):
        compute_figures(tmp_path / "table.csv")


def test_stated_decimal_point_is_not_ambiguous(tmp_path):
    (tmp_path / "table.csv").write_text("age,grade,died\n1,I,0\n1.814,I,0\n")
    assert compute_figures(tmp_path / "table.csv", decimal_comma=False)["columns"]["age"]["mean"] == pytest.approx(
        1.407
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("event_coding", "values", "event_count"),
    [
        ("0/1", [1, 1, 1], 3),
        ("1/2", [1, 1, 1], 0),
        ("1/2", [1, 2, 2], 2),
        ("1/2", [True, False, False], 1),
        ("1/2", ["yes", "no", "2"], 2),
    ],
)
def test_event_coding_decides_which_rows_are_events(tmp_path, suffix, event_coding, values, event_count):
    path = tmp_path / f"table.{suffix}"
    getattr(FRAME.assign(age=5, died=values), f"to_{suffix}")(path)
    assert compute_figures(path, event_coding=event_coding)["survival"]["events"] == event_count


def test_zero_is_rejected_under_the_other_event_coding():
    with pytest.raises(InputError, match="column 'died' has 0; an event must be 2, or 1 if"):
        compute_figures(FRAME, event_coding="1/2")


@pytest.mark.parametrize("rows", ["", "1.814,1\n", "1.814,1\n1.5,0\n"])
def test_outcome_under_a_budget_depends_on_the_settings_and_not_on_valid_rows(tmp_path, rows):
    (tmp_path / "table.csv").write_text(f"age,died\n{rows}")
    settings = {"columns": {"age": "number", "died": "event"}, "decimal_comma": False, "event_coding": "0/1"}
    with Table(tmp_path / "table.csv", TableSettings(**settings), has_budget=True) as table:
        assert table.row_count == rows.count("\n")
    for key in ("decimal_comma", "event_coding"):
        with pytest.raises(InputError, match=f"a site with a budget must state.*{key}"):
            Table(tmp_path / "table.csv", TableSettings(**settings | {key: None}), has_budget=True)


@pytest.mark.parametrize(
    "columns",
    [
        {"age": pa.array([30.5, None, 70], pa.float32()), "died": pa.array([False, True, True])},
        {"grade": pa.array(["i", "II", None], pa.large_string()), "died": pa.array([0, 1, 1], pa.uint8())},
        {"age": pa.array(["30.5", "NA", "70"]), "nested": pa.array([{"age": 1}] * 3)},
    ],
)
def test_parquet_types_give_the_clean_result(tmp_path, columns):
    pq.write_table(pa.table(FRAME.to_dict("series") | columns), tmp_path / "table.parquet", row_group_size=2)
    assert compute_figures(tmp_path / "table.parquet") == compute_figures(FRAME)


def test_parquet_group_may_be_an_offered_column(tmp_path):
    FRAME.assign(grade=[1, 2, 2]).to_parquet(tmp_path / "table.parquet")
    with Table(tmp_path / "table.parquet", TableSettings(columns={"grade": "category"}, group="grade")) as table:
        assert table.group_count == 2
        assert sorted(table.read_categories("grade", ["2"], 0, 3)) == [0, 0, 1]


def test_damaged_parquet_file_is_rejected(tmp_path):
    path = tmp_path / "table.parquet"
    FRAME.assign(grade="marker").to_parquet(path, compression=None)
    intact = path.read_bytes()
    for data in (intact.replace(b"marker", b"mark\xff\xff"), intact.replace(b"died", b"\x9fied"), CLEAN.encode()):
        path.write_bytes(data)
        with pytest.raises(InputError, match=r"table\.parquet: cannot be read"):
            compute_figures(path)


def test_late_decimal_number_resolves_an_ambiguous_point(tmp_path):
    (tmp_path / "table.csv").write_text("age,grade,died\n1.814,I,0\n" + "1,I,0\n" * 200 + "1.5,I,0\n")
    assert compute_figures(tmp_path / "table.csv")["rows"] == 202


def test_missing_value_in_a_file_with_one_column_is_counted(tmp_path):
    FRAME[["age"]].to_csv(tmp_path / "table.csv", index=False)
    statistics = compute_statistics({"columns": {"age": QUERY["columns"]["age"]}}, [tmp_path / "table.csv"] * 3)
    assert statistics.figures["columns"]["age"]["missing"] == 3


@pytest.mark.parametrize("label", ["2.5", "2,5"])
def test_decimal_comma_applies_to_categories(tmp_path, label):
    (tmp_path / "table.csv").write_text("id;dose\n1;2,5\n2;5\n")
    query = {"columns": {"dose": {"categories": [label, 5]}}}
    statistics = compute_statistics(query, [tmp_path / "table.csv"] * 3, decimal_comma=True)
    assert statistics.figures["columns"]["dose"]["histogram"] == [3, 3]


def test_missing_group_is_rejected():
    with pytest.raises(InputError, match="column 'patient' has the missing value 'na'"):
        Table(FRAME.assign(patient=["a", "NA", "b"]), TableSettings(columns={"age": "number"}, group="patient"))


def test_pandas_types_give_the_clean_result():
    expected = compute_figures(FRAME)
    assert compute_figures(FRAME.astype("category")) == expected
    assert compute_figures(FRAME.convert_dtypes().assign(month=pd.period_range("2020-01", periods=3))) == expected


def test_repeated_name_in_a_frame_is_rejected():
    with pytest.raises(InputError, match="2 columns are named 'age'"):
        compute_figures(FRAME.assign(AGE=1))


def test_path_is_neither_a_pattern_nor_sql_nor_a_partition(tmp_path):
    directory = tmp_path / "age=5"
    directory.mkdir()
    (directory / "t'[a]*.csv").write_text(CLEAN)
    (directory / "t'a.csv").write_text(CLEAN + "1,I,0\n")
    assert compute_figures(directory / "t'[a]*.csv") == compute_figures(FRAME)


def test_labels_stay_text_in_every_output(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = '=x"); <script>alert(1)</script>'
    labels = ["=1+1", "$\\frac{$", "<img src=x>", "a\x1b[2J\n@b"]
    pd.DataFrame({name: labels, "t": 1, "e": 0}).to_csv("t.csv", index=False)
    query = {"columns": {name: {"categories": labels}}, "survival": {"time": "t", "event": "e", "max": 2, "by": name}}
    (tmp_path / "q.yaml").write_text(yaml.safe_dump({"query": query}))
    assert main(["stats", "q.yaml", "--local", "t.csv", "t.csv", "t.csv"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"=1\+1 +3\n", output)
    assert "\x1b" not in output and not re.search(r"^[=@+-]", output, re.MULTILINE)
    page = (tmp_path / "statistics/q.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<script" not in page and "<img src=x" not in page


def test_command_prints_the_json_keys_and_imports_no_torch(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    (tmp_path / "q.yaml").write_text(yaml.safe_dump({"query": QUERY}))
    program = "import sys; from secagg.fl.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "stats", "q.yaml", "--json", "--local", "t.csv", "t.csv", "t.csv"]
    result = yaml.safe_load(subprocess.check_output(command, cwd=tmp_path).splitlines()[-1])
    assert result["rows"] == 9
    expected = {"count": 6, "missing": 3, "mean": 50.25, "std": pytest.approx(21.635041), "histogram": [3, 3]}
    assert {key: result["columns"]["age"][key] for key in expected} == expected


def test_training_epsilon_is_not_spent_on_a_query(tmp_path, secagg):
    (tmp_path / "q.yaml").write_text(yaml.safe_dump({"query": QUERY}))
    privacy = {"enabled": True, "unit": "record", "target_epsilon": 3, "max_records": 100}
    config = {"aggregation": {"num_rounds": 5}, "security": {"differential_privacy": privacy}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"coordinator": config}))
    assert "--epsilon" in secagg("stats", tmp_path / "q.yaml", "--config", tmp_path / "c.yaml", status=2)
