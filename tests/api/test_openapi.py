import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.api.conftest import KEY
from tests.api.test_jobs import dead
from tests.app.workers import echo
from tests.internals import urls

DESCRIPTION = Path(__file__).parents[2] / "docs/reference/openapi.yaml"


def test_every_route_is_described():
    described = yaml.safe_load(DESCRIPTION.read_text())["paths"]
    for route in [route for route in urls.urlpatterns if route.name != "watch"]:
        path = str(route.pattern).strip("^/?$").replace("(?P<", "{").replace(">[^/]+)", "}")
        assert described[f"/{path}"].keys() - {"parameters"} == route.callback.actions.keys() - {
            "head"
        }


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_the_server_keeps_to_its_description(live_server, tmp_path):
    """What a job may hold depends on its worker, so the description is narrowed to one."""
    description = yaml.safe_load(DESCRIPTION.read_text())
    description["components"]["parameters"]["queue"]["schema"]["enum"] = ["tasks_queue"]
    description["components"]["schemas"]["NewJob"]["properties"]["worker"]["enum"] = [echo.name]
    job = {"name": "id", "in": "path", "required": True}
    job["schema"] = {"enum": [dead("tasks_queue").id]}
    for action in "retry", "cancel", "steps":
        path = description["paths"][f"/{{queue}}/records/{{id}}/{action}"]
        path["parameters"] = [path["parameters"][0], job]
    (tmp_path / "openapi.yaml").write_text(yaml.safe_dump(description))
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.yaml"]
    command += ["--url", f"{live_server.url}/api/moul", "--header", f"X-Admin-Key: {KEY}"]
    command += ["--phases", "examples,fuzzing", "--max-examples", "10", "--seed", "1"]
    command += ["--exclude-checks", "positive_data_acceptance"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Tested: 13" in run.stdout
