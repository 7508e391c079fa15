import pytest
from django.db import connection


@pytest.mark.on("postgresql")
def test_no_key_has_a_second_index_for_like(db):
    with connection.cursor() as cursor:
        cursor.execute("SELECT indexname FROM pg_indexes WHERE tablename LIKE 'moul%'")
        names = [name for (name,) in cursor]
    assert "moul_job_pkey" in names
    assert not [name for name in names if name.endswith("_like")]
