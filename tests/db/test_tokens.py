import pytest

from tests.app.workers import echo
from tests.internals import database, translate

SPELLINGS = {"index": "USING {}", "in_list": "= ANY(?)", "by_id": "{}", "by_id(a)": "a BY KEY"}


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        (
            "t @index(newest) WHERE a = ? AND b @in_list",
            "t USING newest WHERE a = $1 AND b = ANY($2)",
        ),
        ("@by_id(a) JOIN @by_id(b)", "a BY KEY JOIN b"),
        ("SUM(x) OVER (PARTITION BY x)", "SUM(x) OVER (PARTITION BY x)"),
        ("'it''s @index(x)?' = ?", "'it''s @index(x)?' = $1"),
    ],
)
def test_only_tokens_are_changed(written, sent):
    assert translate(written, SPELLINGS, "${}") == sent


def test_a_misspelt_token_is_refused():
    with pytest.raises(KeyError, match="indx"):
        translate("t @indx(newest)", SPELLINGS, "?")


def test_ordinary_sql_reaches_the_database_whole(db):
    job = echo.enqueue()
    sql = """SELECT 'killed BY admin?', COUNT(*) OVER (PARTITION BY queue)
        FROM @by_id(moul_job) WHERE id @in_list"""
    assert list(database().rows(sql, [job.id])) == [("killed BY admin?", 1)]
