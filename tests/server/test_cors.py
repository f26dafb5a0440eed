"""Which pages a browser would let read the server's replies."""

import pytest

from handrail.core.errors import SettingsError
from handrail.core.settings_sources import resolve_settings
from tests.support.server import say, serving

pytestmark = pytest.mark.once

ALLOW = "access-control-allow-origin"
CHAT = "/v1/chat/completions"
APP = "https://app.example"


def preflight(live, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    return live.http.options(CHAT, headers={"origin": origin} | asked)


def test_no_page_is_let_in_by_default(live):
    assert ALLOW not in preflight(live, APP).headers
    assert ALLOW not in live.http.get("/info", headers={"origin": APP}).headers


def test_a_listed_origin_reads_replies_streams_and_errors(service):
    with serving(service, cors_origins=[APP], api_key="k") as live:
        asked = preflight(live, APP)  # a browser sends no key with it
        assert (asked.status_code, asked.headers[ALLOW]) == (200, APP)
        assert "x-stainless-os" in asked.headers["access-control-allow-headers"]
        assert ALLOW not in preflight(live, f"{APP}.other.example").headers

        live.http.headers["origin"] = APP
        replies = [live.post(CHAT)]
        live.http.headers["x-api-key"] = "k"
        replies += [live.post(CHAT), live.post("/nowhere"), live.post(CHAT, messages=say("a"), stream=True)]
    assert [reply.status_code for reply in replies] == [401, 400, 404, 200]
    assert {reply.headers[ALLOW] for reply in replies} == {APP}


@pytest.mark.parametrize(
    ("typed", "origins"),
    [
        ("https://App.example/", (APP,)),
        (f"{APP}:443, http://localhost:8080", (APP, "http://localhost:8080")),
        (f'["{APP}"]', (APP,)),
        ("*", ("*",)),
    ],
)
def test_origins_are_read_as_people_type_them(monkeypatch, typed, origins):
    monkeypatch.setenv("HANDRAIL_CORS_ORIGINS", typed)
    assert resolve_settings({}).cors_origins == origins


@pytest.mark.parametrize("typed", ["app.example", f"{APP}/chat", "https://*.example", "null"])
def test_what_no_browser_sends_as_an_origin_is_refused(typed):
    with pytest.raises(SettingsError, match="cors_origins.*with a scheme"):
        resolve_settings({"cors_origins": typed})


def test_a_repo_cannot_let_pages_in():
    with pytest.raises(SettingsError, match="HANDRAIL_CORS_ORIGINS"):
        resolve_settings({}, 'cors_origins = ["*"]')
