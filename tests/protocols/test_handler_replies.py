"""The settings that make the handler reply as another handler did, tested through Python and through HTTP."""

from contextlib import contextmanager

import pytest

from handrail import EndpointHandler, InputError, OverloadedError
from handrail.core.errors import ClosedError, SettingsError
from handrail.core.settings import Settings
from handrail.core.settings_sources import resolve_settings
from handrail.protocols.handler import inline_error
from tests.support.deploy import model_folder, witnesses
from tests.support.server import serving

EMPTY = "inputs[1]: is empty. Send some text."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def interfaces(folder, monkeypatch):
    made = witnesses(monkeypatch)

    @contextmanager
    def both(**settings):
        with EndpointHandler(folder, **settings) as handler, serving(handler._service) as live:

            def call(**payload):
                reply, over_http = handler(payload), live.post("/", **payload)
                assert (over_http.status_code, over_http.json()) == (200, reply)
                return reply

            yield call, live, made[-1]

    return both


def test_a_string_for_one_prompt_and_a_list_for_a_list(interfaces):
    with interfaces(reply_format="string", error_format="text") as (call, live, _):
        assert call(inputs="a") == call(inputs=[{"role": "user", "content": "a"}]) == "Paris"
        assert call(inputs=["a"]) == ["Paris"]
        assert call(inputs=["a", ""]) == [f"Error: {EMPTY}"] * 2
        assert live.post("/invocations", instances=["a", "b"]).json() == {"predictions": ["Paris"] * 2}


def test_an_inline_error_is_counted_as_a_failure_and_never_answers_a_stream(interfaces):
    with interfaces(error_format="error") as (call, live, model):
        assert call(inputs=["a", ""]) == [{"error": EMPTY}] * 2
        assert 'tgi_request_failure{err="validation"} 1.0' in live.http.get("/metrics").text
        assert live.post("/", inputs="", stream=True).status_code == 422
        with pytest.raises(InputError, match="extend_host"):
            call(inputs="a", stream="true")
        model.fault = RuntimeError("choked")
        assert list(call(inputs="a")[0]) == ["error"]


@pytest.mark.parametrize("error", [OverloadedError("full"), ClosedError("closed")])
def test_what_a_retry_would_cure_is_never_inline(error):
    assert inline_error(error, {"inputs": "a"}, Settings(error_format="error")) is None


def test_unknown_parameters_are_passed_over_and_known_ones_still_checked(interfaces):
    with interfaces(ignore_unknown_parameters=True, reply_keys="generated_text") as (call, live, _):
        reply = call(inputs="a", paramters={}, max_new_tokens=9, parameters={"max_new_tokens": 3, "num_beams": 4})
        assert reply == [{"generated_text": "Pa"}]
        assert list(call(inputs="a", details=True)[0]) == ["generated_text", "details"]
        assert live.post("/", inputs="a", top_p=7).status_code == 422
        assert live.post("/v1/completions", prompt="a", wibble=1).status_code == 400


def test_a_clamp_holds_on_every_route_and_for_defaults(interfaces):
    with interfaces(clamp={"max_new_tokens": [2, 4], "top_k": [1, 1]}) as (call, live, model):
        counts = [call(inputs="a", max_new_tokens=n)[0]["generated_tokens"] for n in (None, -5, 3, "99", 10**30)]
        assert counts == [4, 2, 3, 4, 4]
        assert call(inputs="a", max_tokens=99)[0]["generated_tokens"] == 4
        assert live.post("/v1/completions", prompt="a", top_k=50).json()["usage"]["completion_tokens"] == 4
        assert model.request.params.top_k == 1
        for bad in (True, "many", [1], "nan"):
            assert live.post("/", inputs="a", max_new_tokens=bad).json()["error"].startswith("max_new_tokens")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"clamp": {"temprature": [0, 1]}}, "none of .*temperature"),
        ({"clamp": {"top_p": [1, 0.1]}}, "lowest top_p first"),
        ({"clamp": {"top_p": [0, 2]}}, "less than or equal to 1"),
        ({"clamp": {"max_new_tokens": [1, 2.5]}}, "integer"),
        ({"clamp": {"max_new_tokens": 100}}, "a list"),
        ({"reply_keys": ["finish_reason"]}, "generated_text"),
    ],
)
def test_bad_settings_are_refused(setting, words):
    with pytest.raises(SettingsError, match=words):
        resolve_settings(setting)


@pytest.mark.parametrize("samples", [True, False, None])
def test_do_sample_can_be_left_to_the_model(tmp_path, samples):
    (file := tmp_path / "handrail.toml").write_text('do_sample = "model"\ntemperature = 0.6')
    settings = resolve_settings({}, file, {} if samples is None else {"do_sample": samples})
    assert (settings.do_sample, settings.temperature) == (samples, 0.6)
