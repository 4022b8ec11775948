import csv
import io
import json
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import ConfigError
from agentflow._cli import sheets
from agentflow._cli.batch_output import Outcome, OutputFile

FLOW = """
@agentflow.flow
async def label(text: str, times: int = 1) -> dict:
    first = await bot.a_ask(text * times)
    return {"label": (await bot.a_ask("PROMPT " + first.summary)).summary, "status": -1}
"""
COMMAND = ("batch", "flow.py:label", "rows.csv", "--key", "id", "--output", "out.csv")
CLEAN = 'id,text\n007,"café, ""noir""\nplease"\n008,tea\n'
ROWS = [{"id": "007", "text": 'café, "noir"\nplease'}, {"id": "008", "text": "tea"}]


def read(data, needed=("id", "text"), name="rows.csv"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [{k.lower(): cell for k, cell in row.items()} for row in sheets.read(Path(name), needed).rows]


def written():
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("needed", [("id", "text"), ("text",), ()])
@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"Orders of March,\n\n{CLEAN},\n\n",
        'Orders, March\nID;Text;\n;;\n007;"café, ""noir""\nplease";\n008;tea;',
        'sep=|\nid|text\n007|"café, ""noir""\nplease"\n008|tea',
        'id, "text"\n007, "café, ""noir""\nplease"\n008, tea\n',
    ],
)
def test_a_spreadsheets_csv_gives_the_rows_of_a_clean_one(data, needed):
    assert read(data, needed) == ROWS


cells = st.text(st.sampled_from('ab0,;\t|" \né='), max_size=8)


@given(st.lists(cells, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_whatever_a_writer_saves_reads_back(texts, separator, encoding):
    rows, file = [{"id": f"0{n}", "text": text} for n, text in enumerate(texts)], io.StringIO()
    writer = csv.DictWriter(file, ["id", "text"], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    assert read(file.getvalue().encode(encoding)) == rows


def test_a_single_column_keeps_its_commas():
    assert read("text\nhello, world\ntea\n", ["text"]) == [{"text": "hello, world"}, {"text": "tea"}]


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        ("id,txt\n1,a", "rows.csv", "line 1 .*no column 'text'"),
        ("id,text\n1,a\n2,b,c", "rows.csv", "line 3 .*this row has 3"),
        ("id,text\n1,a\n2", "rows.csv", "line 3 .*this row has 1"),
        ('id,text\n1,"a\n2,b', "rows.csv", "line 2 .*quote"),
        ("id,text,Text\n1,a,b", "rows.csv", "line 1 .*two columns"),
        ("id,text\n1,a\nid,text", "rows.csv", "line 3 .*header is repeated"),
        ("id,text\n1,café".encode("cp1252"), "rows.csv", "line 2 .*--encoding"),
        ("id,text\n", "rows.csv", "no rows"),
        ("", "rows.csv", "empty"),
        (b"PK\3\4", "rows.xlsx", "save it as CSV"),
        ('{"id": 1}\n\n[1]', "rows.jsonl", "line 3 .*JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_line(data, name, cause):
    with pytest.raises(ConfigError, match=cause):
        read(data, name=name)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("1,a,2\n2,b,3\nTotal,,5", "line 4 .*totals"),
        ('1,a,2\n,Subtotal:,"$1,002.50"\n2,b,3', "line 3 .*totals"),
        (",,kg\n1,a,2\n2,b,3", "line 2 .*units"),
        ("no.,(words),m2\n1,a,2\n2,b,3", "line 2 .*units"),
        ("1,a,2\n2,b,3\n3,total,5", None),
        ("a,a,2\nb,b,3\ntotal,a film,5", None),
        ("1,a,heavy\n2,b,3\n3,c,5", None),
        (",,n/a\n2,b,3\n3,c,5", None),
    ],
)
def test_a_row_of_totals_or_units_is_not_taken_for_data(rows, cause):
    Path("rows.csv").write_text(f"id,text,weight\n{rows}")
    with pytest.raises(ConfigError, match=cause) if cause else nullcontext():
        sheets.check_rows_are_data(sheets.read(Path("rows.csv"), ()))


def test_a_row_of_totals_runs_only_on_request(cli, lab):
    Path("flow.py").write_text("import agentflow\n@agentflow.flow\ndef label(text: str): return text")
    Path("rows.csv").write_text("id,text\n1,a\n2,b\nTotal,2")
    assert "line 4" in cli(*COMMAND, code=2).err
    cli(*COMMAND, "--all-rows")
    assert [row["id"] for row in written()] == ["1", "2", "Total"]


PRICED = """
import agentflow
@agentflow.flow
def label(text: str, price: float | None = None, count: int = 0):
    return {"said": text, "total": price * count}
"""


@pytest.mark.parametrize(
    ("rows", "totals"),
    [
        ("id;text;price;count\n1;1.000;12,50;1.000\n2;1.000;-1.234,5;1", ["12500,0", "-1234,5"]),
        ("id;text;price;count\n1;1.000;12.50;1,000\n2;1.000;1.234;1", ["12500.0", "1.234"]),
        ('id,text,price,count\n1,1.000,1.234,"1,000"', ["1234.0"]),
    ],
)
def test_numbers_are_read_and_written_as_the_spreadsheet_has_them(cli, rows, totals):
    Path("flow.py").write_text(PRICED)
    Path("rows.csv").write_text(rows)
    cli(*COMMAND)
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        found = list(csv.DictReader(file, delimiter=rows[2]))
    assert [(row["said"], row["total"]) for row in found] == [("1.000", total) for total in totals]
    assert [row["price"] for row in found] == [line.split(rows[2])[2] for line in rows.splitlines()[1:]]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("1;a;2;1.000", "could have thousands"), ("1;a;2,5;1\n2;b;2.5;1", "another decimal mark than '2,5' in line 2")],
)
def test_a_number_that_reads_in_two_ways_is_refused(cli, rows, cause):
    Path("flow.py").write_text(PRICED)
    Path("rows.csv").write_text(f"id;text;price;count\n{rows}")
    assert cause in cli(*COMMAND, code=2).err


def test_a_sample_of_like_rows_promises_no_exact_cost(cli):
    cli.write(FLOW)
    Path("rows.csv").write_text("id,text\n1,a\n2,b\n3,c")
    assert "about $0.7200, if the other rows are like these" in cli(*COMMAND, "--sample", "2").out


def test_no_text_becomes_a_formula():
    Path("rows.csv").write_text("id\n-5\n")
    file = OutputFile(Path("out.csv"), sheets.read(Path("rows.csv"), ()), is_queue=True)
    texts = ["=1", "+1", "-1+1", "@a", " \n=1", "\t1", "\uff1d1"]
    file.add(0, Outcome("done", None, 0.5, {"chat": dict(zip(texts, texts, strict=True)), "=key": -2}))
    file.write()
    [row] = written()
    assert [row[f"chat.{text}"] for text in texts] == [f"'{text}" for text in texts]
    assert (row["id"], row["'=key"]) == ("-5", "-2")


def test_from_a_sample_to_a_comparison(cli, lab):
    cli.write(FLOW)
    Path("rows.csv").write_text("ID,Text,Times\n" + "".join(f"0{n},t{n},\n" for n in range(5)))
    sampled = cli(*COMMAND, "--sample", "2", "--json").json
    assert (sampled["done"], sampled["left"], len(written())) == (2, 3, 2)
    assert sampled["estimate"]["usd"]["expected"] == pytest.approx(1.2)
    assert "5 rows: 5 done, for $1.2000" in cli(*COMMAND).out and lab.calls == 10
    assert written()[0] == {
        "ID": "00",
        "Text": "t0",
        "Times": "",
        "status": "done",
        "error": "",
        "usd": "0.24",
        "label": "bot(PROMPT bot(t0))",
        "output.status": "-1",
    }
    cli.write(FLOW.replace("PROMPT", "BETTER"))
    assert "--reuse" in cli(*COMMAND, code=5).err and len(written()) == 5
    cli(*COMMAND, "--run-id", "v2", "--reuse", sampled["run_id"])
    assert lab.calls == 15
    assert '+ "bot(BETTER bot(t0))"' in cli("compare", sampled["run_id"], "v2").out
    assert len(cli("compare", sampled["run_id"], "v2", "--json").json["changed"]) == 5
    assert "same command" in cli("resume", "v2", code=2).err


def test_finished_rows_are_in_the_output_after_a_kill(cli, lab):
    cli.write('queue = [chat("a", "{text}")]')
    lab.config("bot", "first", 400, lab.hang, "second", "third")
    Path("rows.jsonl").write_text("".join(json.dumps({"text": n}) + "\n" for n in range(3)))
    command = ("batch", "flow.py", "rows.jsonl", "--max-concurrency", "1")
    child, deadline, output = cli.start(*command), time.monotonic() + 60, Path("rows.out.jsonl")
    while not (output.exists() and "failed" in output.read_text() and lab.calls == 3):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    child.kill()
    child.communicate()
    assert [json.loads(line).get("a") for line in output.read_text().splitlines()] == ["first", None]
    cli(*command)
    assert [json.loads(line)["status"] for line in output.read_text().splitlines()] == ["done"] * 3 and lab.calls == 5


def test_a_repeated_key_or_a_bad_output_is_refused_before_any_call(cli, lab):
    cli.write(FLOW)
    Path("rows.csv").write_text('id,text\n1,"a\nb"\n1,c\n')
    assert "In line 4 of" in cli(*COMMAND, code=2).err
    assert "would replace" in cli(*COMMAND[:3], "--output", "rows.csv", code=2).err
    assert lab.calls == 0 and not Path(".agentflow").exists()
