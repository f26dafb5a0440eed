"""Replacing a served model: canaries, promotions, rollbacks and restarts, through a live server."""

import json
import logging
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from handrail import EndpointHandler, LoadError
from handrail.service.worker.remote import RemoteService
from tests.support.server import serving, wait_until
from tests.support.uploads import edit_json, served_logprobs, true_logprobs
from tests.support.versions import ADMIN, BODIES, CHAT, HEADER, admin, ask, author, cards, started

pytestmark = pytest.mark.once


class Hooked(EndpointHandler):
    unfiltered = ("tokens",)

    def preprocess(self, request):
        request.parameters["adapter_id"] = request.fields.pop("team", None)

    def postprocess(self, request, text):
        return text.upper()


def assert_weights(live, model):
    np.testing.assert_allclose(served_logprobs(live.state.service), true_logprobs(model), atol=2e-4)


def assert_every_route(live, name):
    fingerprint = cards(live)["live"]["fingerprint"]
    for path, body in BODIES:
        reply = live.post(path, **body)
        assert (author(reply), reply.headers[HEADER]) == (name, fingerprint), path
    assert live.http.get("/info").json()["digest"] == cards(live)["live"]["digest"]


@pytest.fixture(params=["plain", "hooked", "worker"])
def any_server(request, folder):
    if request.param != "worker":
        with started(folder / "alpha", Hooked if request.param == "hooked" else EndpointHandler) as live:
            yield live
        return
    service = RemoteService(str(folder / "alpha"), {"admin_key": "root", "served_name": "support"}, folder / "site")
    with closing(service), serving(service) as live:
        yield live


def test_the_default_name_moves_to_a_new_version_and_back_without_the_old_files(any_server, folder, trained):
    live = any_server
    shutil.rmtree(folder / "alpha")
    admin(live, "load", path=folder / "bravo")
    assert_every_route(live, "alpha")
    admin(live, "promote", share=0.5)
    assert {ask(live) for _ in range(4)} == {"alpha", "bravo"}
    admin(live, "promote")
    assert_every_route(live, "bravo")
    assert_weights(live, trained.models["bravo"])
    admin(live, "rollback")
    assert_every_route(live, "alpha")
    assert_weights(live, trained.models["alpha"])
    assert "no previous version" in admin(live, "rollback", 400)


@pytest.mark.parametrize("runner", ["fused", "packed", "sequential"])
def test_versions_that_are_trained_into_one_folder_stay_apart(folder, trained, runner):
    def retrain(name):
        for file in (folder / name).iterdir():  # in place, which would change any memory that maps the file
            (folder / "alpha" / file.name).write_bytes(file.read_bytes())

    with started(folder / "alpha", runner=runner, reveal_prompt=True) as live:
        assert "live already" in admin(live, "load", 400, path=folder / "alpha")
        retrain("bravo")
        assert_weights(live, trained.models["alpha"])
        admin(live, "load", path=folder / "alpha", share=1)
        retrain("gamma")
        admin(live, "load", path=folder / "alpha", share=1)
        assert ask(live) == "gamma"
        admin(live, "rollback")
        assert_weights(live, trained.models["bravo"])
        assert "Secret of bravo." in live.post("/chat_tokenize", messages=CHAT).json()["templated_text"]


def test_a_base_model_is_replaced_by_an_adapter_and_full_weights_get_advice(folder, trained):
    base = shutil.copytree(trained.root / "base", folder / "base")
    edit_json(base / "tokenizer_config.json", drop=["chat_template"])
    (folder / "bravo/chat_template.jinja").write_text("{{ messages[-1].content }}")
    with started(base, served_name=None) as live:
        assert "Full weights cannot be loaded into a running server" in admin(live, "load", 400, path=base)
        assert str(folder) in admin(live, "load", 400, path=trained.root / "bravo")  # it is not beside the model
        assert not live.http.get("/info").json()["has_chat_template"]
        admin(live, "load", path=folder / "bravo", share=1)
        assert ask(live, model=str(base)) == "bravo"
        assert live.http.get("/info").json()["has_chat_template"]


def test_the_working_directory_is_a_source_unless_it_is_the_root_or_others_are_listed(folder, trained, monkeypatch):
    with started(folder / "alpha") as live:
        monkeypatch.chdir(folder.root)
        assert "adapter_sources" in admin(live, "load", 400, path=trained.root / "bravo")
        monkeypatch.chdir(trained.root)
        admin(live, "load", path=trained.root / "bravo")
        live.state.settings = live.state.settings.model_copy(update={"adapter_sources": ("acme",)})
        for place in (folder, trained.root):
            assert "loads from acme" in admin(live, "load", 400, path=place / "gamma")


def test_a_version_loads_after_the_first_has_gone_with_files_that_its_base_lacks(folder, trained):
    base = shutil.copytree(trained.root / "base", folder / "base")
    edit_json(base / "tokenizer_config.json", drop=["chat_template"])
    (base / "generation_config.json").unlink()
    (folder / "alpha/chat_template.jinja").write_text("{{ messages[-1].content }}")
    (folder / "alpha/generation_config.json").write_text('{"max_new_tokens": 9}')
    with started(folder / "alpha", base_model=str(base)) as live:
        shutil.rmtree(folder / "alpha")
        admin(live, "load", path=folder / "bravo", share=1)
        assert ask(live) == "bravo"


def test_a_user_has_one_version_in_every_protocol_and_a_larger_share_moves_nobody_back(folder):
    with started(folder / "alpha") as live:
        admin(live, "load", path=folder / "bravo")
        users, earlier = [f"user-{number}" for number in range(24)], set()
        for share in (0.2, 0.5, 0.8):
            admin(live, "promote", share=share)
            moved = {user for user in users if ask(live, user=user) == "bravo"}
            assert earlier < moved < set(users)
            earlier = moved
        admin(live, "promote", share=0.5)
        for name, user in {ask(live, user=user): user for user in users}.items():
            named = {"/v1/messages": {"metadata": {"user_id": user}}, "/v1/responses": {"safety_identifier": user}}
            assert {author(live.post(path, **body | named.get(path, {"user": user}))) for path, body in BODIES} == {
                name
            }
            assert {author(live.post("/", inputs={"messages": CHAT, "user": user})) for _ in range(3)} == {name}
        admin(live, "promote", share=0.25)
        assert 9 <= Counter(ask(live) for _ in range(40))["bravo"] <= 11


def test_a_hook_that_chooses_an_adapter_gets_its_canary(folder):
    with started(folder / "alpha", Hooked, adapters={"acme": str(folder / "bravo")}) as live:
        admin(live, "load", name="acme", path=folder / "gamma", share=0.5)
        assert {ask(live, team="acme") for _ in range(4)} == {"bravo", "gamma"}
        assert {ask(live) for _ in range(3)} == {"alpha"}


def test_a_request_stays_on_its_version_through_a_promotion(folder):
    halfway, promoted = threading.Event(), threading.Event()

    class Twice(EndpointHandler):
        def __call__(self, payload):
            first = super().__call__({"inputs": payload["inputs"]})
            halfway.set()
            promoted.wait(20)
            return [*first, *super().__call__({"inputs": "Again", "model": "support"})]

    with started(folder / "alpha", Twice) as live, ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(live.post, "/", inputs="Hello")
        halfway.wait(20)
        old = admin(live, "load", path=folder / "bravo", share=1)["previous"]
        promoted.set()
        assert (author(under_way.result()), under_way.result().headers[HEADER]) == ("alpha", old["fingerprint"])
        admin(live, "load", path=folder / "gamma", share=0.5)
        assert len({ask(live, user="ann") for _ in range(4)}) == 1  # although `__call__` does not pass the user on


def test_logs_and_metrics_tell_versions_apart_and_forget_those_that_are_gone(folder, caplog):
    (folder / "bravo/handrail.toml").write_text('fixed = ["temperature"]\nmax_new_tokens = 2')
    with started(folder / "alpha") as live, caplog.at_level(logging.INFO, "handrail.server"):
        ask(live)
        new = admin(live, "load", path=folder / "bravo", share=1)["live"]["digest"]
        assert live.post("/", inputs="Hello", temperature=0.5).status_code == 422
        wait_until(lambda: cards(live)["live"]["requests"]["refused"] == 1)
        assert cards(live)["previous"]["requests"] == {"answered": 1, "refused": 0, "failed": 0, "cancelled": 0}
        assert f"digest={new[:12]}" in next(line for line in caplog.messages if "status=422" in line)
        series = f'handrail_version_requests_total{{digest="{new}",model="support",outcome="refused"}} 1.0'
        assert series in live.http.get("/metrics").text
        admin(live, "rollback")
        assert new not in live.http.get("/metrics").text


def test_a_rollback_waits_neither_for_a_full_queue_nor_for_a_load(folder, monkeypatch):
    go_on = threading.Event()

    class Slow(EndpointHandler):
        def preprocess(self, request):
            go_on.wait(20)

    with started(folder / "alpha", Slow, max_queue=1, max_batch_size=1) as live, ThreadPoolExecutor(3) as pool:
        admin(live, "load", path=folder / "bravo", share=1)
        wait_until(lambda: live.state.in_flight == 0)
        monkeypatch.setattr("handrail.checkpoint.named_adapter.AdapterReader.refresh", lambda _: go_on.wait(20))
        load = pool.submit(admin, live, "load", path=folder / "gamma")
        caller = pool.submit(ask, live)
        wait_until(lambda: live.state.in_flight == 2)
        assert live.post("/", inputs="Hello").status_code == 429
        assert admin(live, "rollback")["live"]["path"] == str(folder / "alpha")
        assert not load.done()
        go_on.set()
        assert caller.exception() is None and set(load.result()) == {"live", "candidate"}


def test_a_previous_version_gives_way_to_a_candidate_only_if_both_do_not_fit(folder):
    sizes = {name: (folder / name / "adapter_model.safetensors").stat().st_size for name in ("bravo", "gamma")}
    shutil.copytree(folder / "bravo", folder / "again")
    (folder / "again/handrail.toml").write_text("")
    with started(folder / "alpha", max_adapter_bytes=sum(sizes.values())) as live:
        admin(live, "load", path=folder / "bravo", share=1)
        assert set(admin(live, "load", path=folder / "gamma")) == {"live", "candidate", "previous"}
        admin(live, "promote")
        assert "max_adapter_bytes" in admin(live, "load", 400, path=folder / "again", name="acme")
        assert set(admin(live, "load", path=folder / "again")) == {"live", "candidate"}


def test_bad_steps_are_refused_and_change_nothing(folder):
    with started(folder / "alpha", api_key="caller") as live:
        before = cards(live)
        assert "no candidate" in admin(live, "promote", 400)
        assert "Did you mean support?" in admin(live, "load", 404, path=folder / "bravo", name="suport", share=0.1)
        assert "share" in admin(live, "load", 400, path=folder / "bravo", share=10)
        assert "shadow" in admin(live, "load", 400, path=folder / "bravo", share=0.1, shadow=True)
        assert "Did you mean share?" in admin(live, "promote", 400, shar=0.1)
        assert "no folder" in admin(live, "load", 400, path=folder / "nothing")
        caller = {"authorization": "Bearer caller"}
        assert live.http.get("/v1/versions", headers=caller).status_code == 401
        assert live.http.post("/v1/versions/rollback", json={}, headers=caller).status_code == 401
        assert cards(live) == before


def test_a_restart_keeps_every_change_even_with_other_settings(folder):
    settings = {"versions_file": str(folder / "versions.json"), "adapters": {"old": str(folder / "gamma")}}
    users = [f"user-{number}" for number in range(8)]
    with started(folder / "alpha", **settings) as live:
        admin(live, "load", path=folder / "bravo", share=1)
        admin(live, "load", path=folder / "gamma", share=0.5)
        admin(live, "load", path=folder / "alpha", name="new")
        assert live.http.post("/v1/unload_lora_adapter", json={"lora_name": "old"}, headers=ADMIN).is_success
        before = [ask(live, user=user) for user in users]
    assert set(before) == {"bravo", "gamma"}
    with started(folder / "alpha", **settings, served_name="renamed", max_new_tokens=30) as live:
        assert [ask(live, user=user) for user in users] == before
        assert [card["id"] for card in live.http.get("/v1/models").json()["data"]] == ["renamed", "new"]
        admin(live, "rollback")
        admin(live, "rollback")
        assert ask(live) == "alpha"


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "handrail.toml"])
def test_a_restart_serves_no_changed_folder_as_the_old_version(folder, file, caplog):
    def overwrite(name):
        files = [file, "adapter_config.json"] if file.startswith("adapter") else [file]
        for each in files:
            shutil.copy(folder / "gamma" / each, folder / name)

    settings = {"versions_file": str(folder / "versions.json")}
    with started(folder / "alpha", **settings) as live:
        admin(live, "load", path=folder / "bravo", share=1)
    overwrite("alpha")
    with started(folder / "alpha", **settings) as live:
        assert (ask(live), set(cards(live))) == ("bravo", {"live"})
    assert "The previous version of support cannot be loaded again" in caplog.text
    overwrite("bravo")
    with (
        pytest.raises(LoadError, match=r"bravo no longer holds .* delete .*versions\.json"),
        started(folder / "alpha", **settings),
    ):
        pass


def test_a_restart_on_another_model_does_not_take_away_the_prompt_that_a_version_had_from_the_first(folder):
    settings = {"versions_file": str(folder / "versions.json")}
    (folder / "bravo/handrail.toml").unlink()
    with started(folder / "alpha", **settings) as live:
        digest = admin(live, "load", path=folder / "bravo", share=1)["live"]["digest"]
    with pytest.raises(LoadError, match="bravo would answer otherwise"), started(folder / "bravo", **settings):
        pass
    with started(folder / "alpha", **settings) as live:
        assert cards(live)["live"]["digest"] == digest


def test_in_int4_a_version_answers_alike_whichever_model_the_server_began_with(folder, trained):
    def scores(live):
        reply = live.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], logprobs=True)
        return reply.headers["x-model-fingerprint"], reply.json()["choices"][0]["logprobs"]

    with started(folder / "bravo", quantize="int4") as live:
        alone = scores(live)
    with started(folder / "alpha", quantize="int4") as live:
        admin(live, "load", path=folder / "bravo", share=1)
        assert scores(live) == alone


def test_a_file_of_format_1_is_read_and_any_other_file_is_left_alone(folder):
    file = folder / "versions.json"
    with EndpointHandler(folder / "bravo") as handler:
        digest = handler._service.list_models()[0].digest
    source = {"path": str(folder / "bravo"), "on_hub": False, "files_digest": "0"}
    source["identity"] = {"name": "support", "base": "base", "digest": digest}
    saved = {"name": "support", "live": source, "candidate": None, "previous": None, "share": 0.0, "shadow": False}
    file.write_text(json.dumps({"versions_format": 1, "model": saved, "adapters": {}}))
    with started(folder / "alpha", versions_file=str(file)) as live:
        assert ask(live) == "bravo"
    for text, problem in {'{"versions_format": 2}': "has format 2", "{}": "no file of versions", "{": "JSON"}.items():
        file.write_text(text)
        with pytest.raises(LoadError, match=problem), started(folder / "alpha", versions_file=str(file)):
            pass
        assert file.read_text() == text


def test_a_rollback_takes_effect_and_says_so_when_the_file_cannot_be_written(folder):
    (state := folder / "state").mkdir()
    with started(folder / "alpha", versions_file=str(state / "versions.json")) as live:
        admin(live, "load", path=folder / "bravo", share=1)
        shutil.rmtree(state)
        assert "has taken effect, but a restart would undo it" in admin(live, "rollback", 500)
        assert ask(live) == "alpha"
