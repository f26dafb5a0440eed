"""The commands that change a running server's versions."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from handrail.cli.app import app
from handrail.core.errors import HandrailError
from tests.support.server import wait_until
from tests.support.versions import ask, started

pytestmark = pytest.mark.once


def run(*arguments, key="root", **environment):
    environment["HANDRAIL_ADMIN_KEY"] = key
    result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def traffic(table):
    return {line.split()[1]: line.split()[3] for line in table.splitlines() if line.startswith("support")}


@contextmanager
def other_server(status, location=""):
    """Yield the address of a server that is not Handrail, and a list of the keys that it is sent."""
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers["authorization"])
            self.send_response(status)
            self.send_header("location", location)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", keys
        finally:
            server.shutdown()


def test_a_version_is_shipped_and_taken_back_with_commands_alone(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with started("alpha") as live:
        url = live.url.removeprefix("http://")
        assert traffic(run("load", url, "bravo", "--shadow"))["candidate"] == "shadow"
        ask(live)
        wait_until(lambda: "0 same, 1 different" in run("versions", url))
        assert traffic(run("promote", url, "--share", "10%")) == {"live": "90%", "candidate": "10%"}
        assert traffic(run("promote", f"{live.url}/v1/")) == {"live": "100%", "previous": "0%"}
        assert ask(live) == "bravo"
        run("rollback", url)
        run("load", url, "./gamma", "--name", "acme")
        assert (ask(live), ask(live, model="acme")) == ("alpha", "gamma")
        run("load", f"{url}#acme", "bravo", "--share", "100%")
        assert (ask(live), ask(live, model="acme")) == ("alpha", "bravo")
        with pytest.raises(HandrailError, match="#NAME"):
            run("rollback", f"{url}#acme", "--name", "support")
        run("unload", url, "acme")
        assert [card["path"] for card in json.loads(run("versions", url, "--json"))] == [str(folder / "alpha")]
        with pytest.raises(HandrailError, match="admin key is missing or wrong"):
            run("rollback", url, key="guess")


def test_the_key_goes_to_no_redirect_and_no_proxy():
    with other_server(200) as (elsewhere, leaked), other_server(307, elsewhere) as (url, keys):
        with pytest.raises(HandrailError, match="redirect"):
            run("versions", url, http_proxy=elsewhere, HTTP_PROXY=elsewhere, no_proxy="", NO_PROXY="")
        assert (keys, leaked) == (["Bearer root"], [])
        with pytest.raises(HandrailError, match="not as Handrail does"):
            run("versions", elsewhere)


def test_bad_arguments_are_refused_before_anything_is_sent():
    with other_server(200) as (url, keys):
        for arguments, key, problem in [
            (("promote", url, "--share", "1"), "root", "percent sign"),
            (("promote", url, "--share", "nan%"), "root", "percent sign"),
            (("versions", url), "", "HANDRAIL_ADMIN_KEY"),
            (("versions", url), "a\nb", "line break"),
            (("versions", url.replace("//", "//me@")), "root", "server's address"),
            (("load", "./v2", url), "root", "server's address"),
        ]:
            with pytest.raises(HandrailError, match=problem):
                run(*arguments, key=key)
        assert keys == []
