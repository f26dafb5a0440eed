import codecs

import pytest
from pydantic import ValidationError

from handrail.core.errors import SettingsError
from handrail.core.settings import Settings
from handrail.core.settings_sources import SettingsSources, resolve_settings

pytestmark = pytest.mark.once


@pytest.fixture
def toml(tmp_path):
    def write(content):
        file = tmp_path / "handrail.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return write


def test_later_sources_win(toml, monkeypatch):
    monkeypatch.setenv("HANDRAIL_TOP_P", "0.3")
    monkeypatch.setenv("HANDRAIL_MIN_P", "0.3")
    model = {"do_sample": True, "temperature": 0.1, "top_k": 1, "top_p": 0.1, "min_p": 0.1, "pad_token_id": 0}
    found = resolve_settings({"min_p": 0.4, "top_k": None}, toml("top_k = 2\ntop_p = 0.2\nmin_p = 0.2"), model)
    assert (found.temperature, found.top_k, found.top_p, found.min_p) == (0.1, 2, 0.3, 0.4)
    with pytest.raises(ValidationError):
        found.top_k = 5


@pytest.mark.parametrize(
    ("model", "arguments", "samples"),
    [
        ({"temperature": 0.7}, {}, False),
        ({"do_sample": True}, {}, True),
        ({"do_sample": False}, {"temperature": 0.7}, True),
        ({"do_sample": True}, {"temperature": 0}, False),
        ({"do_sample": True}, {"do_sample": "false", "top_p": 0.5}, False),
    ],
)
def test_each_source_decides_on_sampling_in_its_own_terms(model, arguments, samples):
    assert resolve_settings(arguments, None, model).do_sample is samples


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("trust_remote_code = true", "HANDRAIL_TRUST_REMOTE_CODE"),
        ('api_key = "k"', "may not"),
        ('host = "0.0.0.0"', "may not"),
        ("temprature = 1", "Did you mean temperature"),
        ("max_tokens = 3", "Did you mean max_new_tokens"),
        ("[generation]\ntop_p = 0.5", "top level"),
        ("do_sample = True", "line 1.*lower case"),
        ("top_p = 90", r"top_p in .*handrail\.toml"),
        ("top_p = ", "line 1|end of document"),
        ("format_version = 2", "Upgrade"),
        (b'system_prompt = "caf\xe9"', "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_cause(toml, content, cause):
    with pytest.raises(SettingsError, match=cause):
        resolve_settings({}, toml(content))


@pytest.mark.parametrize("encode", [lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.encode("utf-16")])
def test_a_file_saved_on_windows_reads_the_same(toml, encode):
    text = 'format_version = 1\r\nsystem_prompt = """café\r\nau lait"""\r\n'
    assert resolve_settings({}, toml(encode(text))).system_prompt == "café\nau lait"


@pytest.mark.parametrize(("text", "stops"), [('["a", "b"]', ("a", "b")), ("[INST]", ("[INST]",)), ("a,b", ("a,b",))])
def test_a_variable_holds_one_string_or_a_json_list(monkeypatch, text, stops):
    monkeypatch.setenv("HANDRAIL_STOP", text)
    assert resolve_settings({}).stop == stops


def test_stray_variables_and_options_are_reported_but_not_fatal(monkeypatch, caplog):
    monkeypatch.setenv("HANDRAIL_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("HANDRAIL_TEMPRATURE", "1")
    assert resolve_settings({}, None, {"num_beams": 4}).port is None
    assert "Did you mean temperature" in caplog.text
    assert "num_beams" in caplog.text


@pytest.mark.parametrize("value", ["[" * 2000, "9" * 5000], ids=["deep", "long"])
def test_a_value_that_overwhelms_a_parser_is_refused(tmp_path, monkeypatch, value):
    (tmp_path / "handrail.toml").write_text(f"top_k = {value}")
    with pytest.raises(SettingsError, match="cannot be read as TOML"):
        resolve_settings({}, tmp_path / "handrail.toml")
    monkeypatch.setenv("HANDRAIL_CLAMP", value)
    with pytest.raises(SettingsError, match="clamp"):
        resolve_settings({})


def test_a_load_reads_each_source_once(toml, monkeypatch, caplog):
    monkeypatch.setenv("HANDRAIL_TEMPRATURE", "1")
    file = toml("top_k = 2")
    sources = SettingsSources({"top_p": "0.5"}).with_file(file)
    file.unlink()
    assert sources.resolve().top_k == 2
    found = sources.resolve({"top_k": 1, "min_p": 0.1})
    assert (found.top_k, found.top_p, found.min_p) == (2, 0.5, 0.1)
    assert caplog.text.count("HANDRAIL_TEMPRATURE") == 1


def test_a_files_text_stands_in_for_the_file_under_the_same_rules():
    assert resolve_settings({}, "top_k = 2").top_k == 2
    with pytest.raises(SettingsError, match=r"handrail\.toml sets api_key"):
        resolve_settings({}, 'api_key = "k"')


def test_image_hosts_as_people_type_them():
    assert Settings(image_hosts="a.example, b.example:8443").image_hosts == ("a.example", "b.example:8443")
    for never_matched in ("https://a.example", "*.example"):
        with pytest.raises(ValueError, match="whole names of hosts"):
            Settings(image_hosts=never_matched)
