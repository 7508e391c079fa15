"""Every refusal as `{"message": …}`, with `fields` where a field is at fault."""

from typing import Any

from rest_framework.exceptions import APIException
from rest_framework.response import Response

from django_moul.exceptions import DuplicateJob, InvalidJob, JobExecuting


class Refusal(APIException):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status


def respond(error: Exception, context: object) -> Response | None:
    """None leaves the error to Django, which logs it and answers 500."""
    body: dict[str, Any] = {"message": str(error)}
    if isinstance(error, InvalidJob):
        return Response(body | ({"fields": {error.field: str(error)}} if error.field else {}), 400)
    if isinstance(error, DuplicateJob | JobExecuting):
        return Response(body, 409)
    if not isinstance(error, APIException):
        return None
    detail: Any = error.detail
    if isinstance(detail, dict):  # As some authentication classes give it.
        body["message"] = detail.get("detail", str(error.default_detail))
    challenge = getattr(error, "auth_header", None)
    return Response(body, error.status_code, headers=challenge and {"WWW-Authenticate": challenge})
