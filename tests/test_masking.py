import json
import time

import pytest

from tests.internals import MASK, Masker, declare_task, is_secret

SECRET_NAMES = """password new_password1 passWord PASSWD pw pwd pin client_secret token tokens
    access_tokens input_token csrfmiddlewaretoken apiKey APIKey X-Api-Key apikey key Authorization
    cookie bearer cardnumber creditcard cc_number card cvv iban payeeIBAN verification_code otp
    2fa_code session sessionid session_key JSESSIONID signature"""
HARMLESS_NAMES = """max_tokens maxOutputTokens token_count token_type tokenizer session_title
    password_changed_at idempotency_key author keyword monkey shipping discard country_code code
    passenger caliban cc email order"""


def test_names_are_judged_however_they_are_spelt():
    assert [name for name in SECRET_NAMES.split() if not is_secret(name)] == []
    assert [name for name in HARMLESS_NAMES.split() if is_secret(name)] == []


@pytest.mark.parametrize(
    "template",
    [
        "https://example.com/hook?token={}",
        "https://example.com/?page=2&api_key={}&sort=name",
        "https://example.com/login?next=/reset?token={} was fetched",
        "https://example.com/login?next=%2Freset%3Ftoken%3D{}",
        "https://example.com/callback?code={}",
        "postgres://ann:{}@db/shop",
        "smtp://ann@example.com:{}@mail.example.com:587",
        "redis://:{}@cache",
        "refused Bearer {} at noon",
        "Host: example.com\nAuthorization: {}\nAccept: */*",
        "Host: example.com\nX-Auth-Token: {}\nAccept: */*",
        "db:\n  user: ann\n  password: {}\n  port: 5432",
    ],
)
@pytest.mark.parametrize("secret", ["hunter2", "hun/ter+2"])
def test_a_secret_in_text_is_hidden_and_nothing_else(template, secret):
    masker = Masker("send", {"to": template.format(secret)})
    assert masker.args == {"to": template.format(MASK)}
    assert masker.text(f"{secret} was refused") == f"{MASK} was refused"


@pytest.mark.parametrize(
    ("shown", "hidden"),
    [
        ("host=db password=", "hunter2 user=ann"),
        ("Login(user='ann', password=", "'hunter2')"),
        ('{"user": "ann", "password": ', '"hunter2"}'),
        ("{'password': ", "['hunter2']}"),
        ("{'token': ", "{'value': 'hunter2'}}"),
        ("Authorization=", "Basic hunter2"),
        ("password=", "two words"),
        ("Signing in with the password: ", "hunter2 failed"),
        ("AccessToken: ", "hunter2"),
        ("password = ", "'hunter2'"),
        ("[('user', 'ann'), ('password', ", "'hunter2')]"),
        ("mysql --user ann --password ", "hunter2 shop"),
    ],
)
def test_free_text_is_hidden_from_a_secret_name_to_the_end_of_the_line(shown, hidden):
    assert Masker().text(f"{shown}{hidden}\nnext") == f"{shown}{MASK}\nnext"


def test_an_errors_class_is_not_a_secrets_name():
    line = "InvalidToken: signature has expired"
    assert Masker().error_line(line) == line


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com:8443/users/ann@example.com?max_tokens=5",
        "jwt.InvalidToken: signature has expired",
        "TokenError: signature has expired",
        "https://auth.example.com:8443/users",
        "KeyError: 'token'",
        "Reset your password now, or use --password --verbose",
        "if token == expected: exit(code=3)",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Masker().text(text) == text


def test_a_name_need_not_be_a_key():
    args = {
        "headers": [["Authorization", "hunter2"], ["Accept", "text/html"]],
        "fields": [{"name": "password", "value": "hunter3"}, {"name": "city", "value": "Oslo"}],
        "command": ["mysql", "--password", "hunter4", "shop"],
        "mail": ["Reset your password", "Hello"],
    }
    shown = json.dumps(Masker("send", args).args)
    assert "hunter" not in shown
    assert all(word in shown for word in ("text/html", "Oslo", "shop", "Hello"))


def test_a_tasks_positional_arguments_are_judged_by_their_parameters():
    args = {"args": ["ann", "hunter2"]}
    assert Masker("masking.log_in", args, {"task": {}}).args["args"] == [MASK, MASK]
    declare_task("masking.log_in", ["user", "password"])
    assert Masker("masking.log_in", args).args["args"] == ["ann", MASK]


def test_a_jobs_secrets_are_hidden_wherever_they_turn_up():
    password = "pä ss\\word's end"
    masker = Masker("log_in", {"password": password, "pin": 1234}, {"auth": {"id": "t0ps3cret"}})
    assert masker.text(f"{password!r} {json.dumps(password)}") == f'"{MASK}" "{MASK}"'
    assert masker.text("PIN 1234 of order 912345") == f"PIN {MASK} of order 912345"
    assert masker.text(f"cut short: {password[:12]}") == f"cut short: {MASK}"
    assert masker.data({"digits": [1234, 12345]}) == {"digits": [MASK, 12345]}
    assert masker.data({"echo": ["t0ps3cret"]}) == {"echo": [MASK]}
    assert masker.data({"hunted": {"t0ps3cret": 1}}) == {"hunted": {MASK: 1}}


@pytest.mark.parametrize(
    "piece", ["://a:", "token=", "a", "://a.", "pw=,", " ", "a-", "\n", "confirm", "('a", ".Aa"]
)
def test_a_long_text_of_near_misses_takes_no_quadratic_time(piece):
    text = piece * (2**17 // len(piece)) + ": x"
    began = time.process_time()
    assert Masker("send", {text: text}).args
    assert time.process_time() - began < 3


def test_a_token_that_a_step_returned_under_an_innocent_key_is_hidden():
    steps = {"get token": {"access": "sekretwordish", "status": "refused"}}
    assert Masker(steps=steps).text("sekretwordish was refused") == f"{MASK} was refused"


def test_the_many_secrets_of_steps_do_not_crowd_out_those_of_the_arguments():
    steps = {f"page {n}": {"next_page_token": f"{n:064}"} for n in range(300)}
    masker = Masker("pages", {"password": "swordfish"}, steps=steps)
    assert masker.data(f"Used swordfish and {0:064}") == f"Used {MASK} and {MASK}"
