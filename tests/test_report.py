import duckdb
import pytest

from grpoflow.core.files import read_record
from grpoflow.errors import UserError
from grpoflow.report.page import write_report

MARKUP = "<script>alert(1)</script><img src=x>"


def test_markup_stays_text_and_nothing_is_fetched(project):
    store = project.edit(seeds=[1, 2], train={"steps": 2}).run().store
    with duckdb.connect(store.database) as db:
        for table, column in (("samples", "completion"), ("prompts", "prompt"), ("study", "source")):
            db.execute(f"UPDATE {table} SET {column} = ?", [MARKUP])
    write_report(store.database, store.report)
    page = store.report.read_text()
    assert page.count("&lt;script&gt;alert(1)") > 10
    assert not any(tag in page for tag in ("<script", "<img", 'href="http', "url(http"))


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        read_record(tmp_path / "run.json")
