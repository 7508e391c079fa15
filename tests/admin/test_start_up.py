import sys

import pytest


def print_what_is_imported():
    print(*sys.modules)


@pytest.mark.on("sqlite")
def test_a_process_that_shows_no_page_imports_none(site):
    process = site.call(print_what_is_imported)
    assert process.wait() == 0
    modules = process.output.split()
    assert "django_moul.admin" in modules
    assert not {"django_moul.admin.display", "django_moul.operate.search"} & set(modules)
