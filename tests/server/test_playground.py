"""The page, in a real browser. It needs `chromium` and `chromedriver` on PATH, and one test needs `nginx`."""

import copy
import json
import os
import socket
import subprocess
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from tests.support.browser import chromium, resize, texts
from tests.support.proxy import proxying
from tests.support.scripted import scripted
from tests.support.server import parrot_service, serving, wait_until
from tests.support.tokenizers import build
from tests.support.vision import as_base64, random_image

pytestmark = pytest.mark.once

PASTE = """
const clipboardData = new DataTransfer(), bytes = Uint8Array.from(atob(arguments[1]), (one) => one.charCodeAt(0));
clipboardData.items.add(new File([bytes], "image.png", { type: "image/png" }));
arguments[0].dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
"""
FILL_STORAGE = """
for (let size = 1 << 23; size; size >>= 1) try { localStorage.setItem(size, "x".repeat(size)); } catch {}
"""
# What the first release of the page stored.
FIRST_FORMAT = {
    "fields": {"adapter": "", "mode": "chat", "system": "Be brief.", "temperature": "0.7", "top_p": ""}
    | {"max_tokens": "256", "seed": "", "stop": "", "format": "text"},
    "grammars": {"json_schema": "{}", "regex": "[ab]", "choice": "yes"},
    "exchanges": {
        "chat": [{"user": "Hi", "images": [{"name": "a.png"}], "reasoning": "", "content": "Hello", "note": ""}],
        "raw": [{"user": "Once", "images": [], "reasoning": "", "content": " upon", "note": "Stopped."}],
    },
    "drafts": {"chat": "Unsent", "raw": ""},
}


class Page:
    def __init__(self, driver, url):
        self.driver = driver
        driver.get("about:blank")
        origin = str(httpx.URL(url).join("/")).rstrip("/")
        driver.execute_cdp_cmd("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "all"})
        driver.switch_to.new_window("tab")  # with a session of its own
        self._close_other_tabs()
        driver.get(f"{url}/playground")

    def _close_other_tabs(self):
        driver, own = self.driver, self.driver.current_window_handle
        for other in set(driver.window_handles) - {own}:
            driver.switch_to.window(other)
            driver.close()
        driver.switch_to.window(own)

    def __getitem__(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return texts(self.driver, selector)

    def value(self, selector):
        return self[selector].get_attribute("value")

    def choose(self, selector, value):
        self[f"{selector} option[value={value}]"].click()

    def fill(self, selector, text):
        self[selector].clear()
        self[selector].send_keys(text)

    def ask(self, text):
        self.fill("#message", f"{text}\n")
        wait_until(lambda: self["#send"].text != "Stop")

    def paste(self, text):
        """Fill the message box faster than typing can."""
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        self.driver.execute_script(script, self["#message"], text)

    def double_click(self, selector):
        from selenium.webdriver import ActionChains

        ActionChains(self.driver, duration=0).double_click(self[selector]).perform()

    def open_tab(self):
        url = self.driver.current_url
        self.driver.switch_to.new_window("tab")
        self.driver.get(url)

    def poll(self):
        """Have the page ask for the server's state, as it does every few seconds, and wait until all is well."""
        self.driver.execute_script(
            "arguments[0].textContent = '?'; document.dispatchEvent(new Event('visibilitychange'))", self["#status"]
        )
        wait_until(lambda: self.texts("#status") == [""])


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


def test_a_chat_shows_text_as_text_with_its_prompt_speed_and_curl(browser, live, parrot):
    page, markup, parrot.pause = Page(browser, live.url), "<img src=x onerror=alert('x')><b>it's</b>", 0.002
    page.fill("#system", "Be brief.")
    page.ask("say:<think>Hm</think>Hello")
    page.ask(f"say:{markup}")
    assert (page.texts(".content"), page.texts(".reasoning")) == (["Hello", markup], ["Hm", ""])
    assert page.texts("#chat img, #chat b, #prompt *") == []
    assert page["#model"].text == "parrot"
    assert float(page["#speed"].text) > 0
    wait_until(lambda: markup in page["#prompt"].text)
    assert page["#prompt"].text.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert "assistant\nHello<|im_end|>" in page["#prompt"].text
    copied = subprocess.run(["sh", "-c", page.texts("#curl")[0]], capture_output=True, check=True, timeout=20)
    assert json.loads(copied.stdout)["choices"][0]["message"]["content"] == markup


def test_a_schema_is_obeyed_and_a_refusal_keeps_the_message(browser, live):
    page = Page(browser, live.url)
    page["#format option[value=json_schema]"].click()
    page.fill("#temperature", "9")
    page.ask("say:no")
    assert "temperature" in page["#error"].text
    assert (page["#message"].get_attribute("value"), page.texts(".turn")) == ("say:no", [])
    page.fill("#temperature", "0")
    page.ask('say:{"name": "Ada", "age": 36} and so on')
    assert json.loads(page[".content"].text).keys() == {"name", "age", "city"}


def test_the_page_asks_for_the_key_and_stop_frees_the_slot(browser, service, parrot):
    with serving(service, api_key="sesame") as live:
        page, parrot.pause = Page(browser, live.url), 0.05
        wait_until(page["#key"].is_displayed)
        page.fill("#key", "wrong\t")
        wait_until(lambda: "refuses" in page["#key-error"].text)
        page.ask("say:no")
        page.fill("#key", "sesame")
        wait_until(lambda: page["#model"].text == "parrot")
        assert page.texts("#key-error, #status, #error") == ["", "", ""]
        browser.refresh()
        wait_until(lambda: page["#model"].text == "parrot")
        assert "sesame" not in browser.execute_script("return JSON.stringify(localStorage)")
        page["#mode option[value=raw]"].click()
        page.fill("#max_tokens", "5000")
        page.fill("#message", "Go on\n")
        wait_until(lambda: any(page.texts(".content")))
        page["#send"].click()
        wait_until(lambda: service.engine.scheduler_stats.running == 0 and page.texts("#chat .note") == ["Stopped."])
        assert page["#prompt"].text == "Go on"
        assert "sesame" not in page["#curl"].text


def port_of(live):
    return httpx.URL(live.url).port


def cut_connections(live):
    """Close the server's sockets, as the kernel does for a killed process."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.laddr.port == port_of(live) and connection.raddr:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as end:
                end.shutdown(socket.SHUT_RDWR)


def test_the_work_outlasts_a_reload_back_a_change_of_mode_and_the_tab(browser, live):
    page, schema = Page(browser, live.url), '{"enum": ["yes"]}'
    page.ask("say:Hello")
    page.fill("#system", "Be brief.")
    page.choose("#format", "json_schema")
    page.fill("#grammar", schema)
    page.fill("#message", "Unsent")

    def change_mode():
        page.choose("#mode", "raw")
        assert page.texts(".turn") == []
        page.choose("#mode", "chat")

    def go_back():
        browser.get(f"{live.url}/info")
        browser.back()

    for step in (browser.refresh, go_back, change_mode, page.open_tab):
        step()
        assert [page.value(each) for each in ("#system", "#grammar", "#message")] == ["Be brief.", schema, "Unsent"]
        assert page.texts(".content") == ["Hello"] and page["#grammar"].is_displayed()
    page.ask("say:no")
    assert json.loads(page.texts(".content")[1]) == "yes"


def test_the_page_follows_a_server_that_stops_loads_and_comes_back_with_another_model(browser, service, checkpoint):
    with serving(service) as live:
        page = Page(browser, live.url)
        wait_until(lambda: page["#model"].text == "parrot")
    page.ask("say:Hello")
    wait_until(lambda: "cannot be reached" in page["#status"].text)
    other, _ = parrot_service(checkpoint, served_name="magpie")
    with closing(other), serving(None, port=port_of(live)) as live:
        page["#message"].send_keys("\n")
        wait_until(lambda: "loading" in page["#status"].text)
        assert (page.value("#message"), page.texts(".turn")) == ("say:Hello", [])
        live.state.open(other)
        wait_until(lambda: page["#model"].text == "magpie")
        assert page["#status"].text == "" and page["#error"].text.startswith("Your message got no reply.")
        page.ask("say:Hello")
        assert page.texts(".content, .author, #error") == ["Hello", "magpie", ""]


def test_it_shows_the_wait_and_keeps_the_text_when_the_connection_breaks(browser, service, parrot):
    with serving(service) as live:
        page, parrot.pause = Page(browser, live.url), 0.05
        parrot.open.clear()
        page.fill("#message", f"say:{'word ' * 30}\n")
        wait_until(lambda: page.texts("#chat .note") == ["Waiting for the first token…"])
        parrot.open.set()
        wait_until(lambda: page.texts(".content")[0])
        parrot.open.clear()
        assert page.texts("#chat .note") == [""]
        cut_connections(live)
        wait_until(lambda: "connection was lost" in page.texts("#chat .note")[0])
        assert page.texts(".content")[0].startswith("word")
        parrot.open.set()


def test_long_integers_and_the_order_of_keys_are_sent_as_typed(browser, live, service, monkeypatch):
    seen, prepare = [], service.prepare
    monkeypatch.setattr(service, "prepare", lambda requests: seen.extend(requests) or prepare(requests))
    schema = '{"properties": {"b": {"type": "null"}, "2024": {"default": 12345678901234567891}}}'
    page = Page(browser, live.url)
    page.fill("#seed", "12345678901234567890")
    page.fill("#max_tokens", "2")
    page.choose("#format", "json_schema")
    page.fill("#grammar", schema)
    page.ask("Hi")
    [request] = seen
    assert request.params.seed == 12345678901234567890
    assert json.dumps(request.grammar.value["properties"]) in schema and schema in page.texts("#curl")[0]


def test_raw_mode_shows_the_truncated_prompt_and_goes_on_from_its_text(browser, checkpoint):
    service, _ = parrot_service(checkpoint, overflow="truncate", max_input_tokens=12)
    with closing(service), serving(service) as live:
        page, text = Page(browser, live.url), "1 2 3 4 5 6 7 8 9 ツ say:a b"
        page.choose("#mode", "raw")
        page.ask(text)
        wait_until(lambda: page.texts("#prompt")[0])
        [seen] = page.texts("#prompt")
        assert text.endswith(seen) and len(checkpoint.tokenizer.encode(seen)) == 12 and "ツ" in seen
        assert (page.texts(".content"), page["#send"].text) == (["a b"], "Continue")
        page.ask("")
        assert f'"prompt":"{text}a b"' in page.texts("#curl")[0] and len(page.texts(".content")) == 2


def test_a_double_click_sends_once_and_an_early_stop_leaves_no_turn(browser, live, parrot):
    page = Page(browser, live.url)
    parrot.open.clear()
    page.fill("#message", "say:Never\n")
    page["#send"].click()
    wait_until(lambda: page.value("#message") == "say:Never")
    assert page.texts(".turn") == []
    browser.refresh()
    page.fill("#message", "say:Hello")
    page.double_click("#send")
    parrot.open.set()
    wait_until(lambda: page["#send"].text == "Send")
    assert (page.texts(".user"), page.texts(".content")) == (["say:Hello"], ["Hello"])


def test_text_typed_and_a_key_mended_while_a_model_without_a_template_loads(browser):
    tokenizer = copy.deepcopy(build())
    tokenizer.chat_template = None
    service, _ = scripted(tokenizer, max_new_tokens=4)
    with closing(service), serving(None, api_key="sesame") as live:
        page = Page(browser, live.url)
        wait_until(page["#key"].is_displayed)
        page.fill("#key", "wrong\t")
        wait_until(lambda: "refuses" in page["#key-error"].text)
        page.fill("#key", "sesame\t")
        wait_until(lambda: "loading" in page["#status"].text)
        assert page["#key-error"].text == ""
        page.fill("#message", "Once")
        live.state.open(service)
        page.poll()
        assert (page.value("#mode"), page.value("#message")) == ("raw", "Once") and page["#no-template"].is_displayed()
        page.ask("Once")
        assert page["#error"].text == "" and "v1/completions" in page["#curl"].text


def test_dropping_turns_is_offered_only_if_it_helps_and_drops_no_more_than_it_must(browser, checkpoint):
    service, _ = parrot_service(checkpoint, max_input_tokens=120)
    with closing(service), serving(service) as live:
        page = Page(browser, live.url)
        for text in ("say:one", f"{'a ' * 20}say:two", "say:three"):
            page.ask(text)
        for words in (100, 40_000):  # the server refuses even to count the second
            page.paste("b " * words)
            page["#message"].send_keys("\n")
            wait_until(lambda: "Dropping turns would not help. Shorten the message." in page["#error"].text)
            assert not page["#make-room"].is_displayed()
        page.paste(f"{'b ' * 45}say:four")
        page["#message"].send_keys("\n")
        wait_until(page["#make-room"].is_displayed)
        assert page["#make-room"].text == "Drop the oldest 2 turns and send again"
        page["#make-room"].click()
        wait_until(lambda: page.texts(".content") == ["three", "four"] and page["#send"].text == "Send")
        page["#undo"].click()
        assert (page.texts(".content"), page["#error"].text) == (["one", "two", "three", "four"], "")


def test_a_double_click_drops_one_turn_and_drop_and_clear_can_be_undone(browser, live):
    page = Page(browser, live.url)
    for text in "abc":
        page.ask(f"say:{text}")
    page.double_click(".exchange:nth-child(2) .drop")
    assert page.texts(".content") == ["a", "c"]
    page["#clear"].click()
    page.ask("say:d")
    browser.refresh()
    assert page.texts(".content, #removed-text") == ["d", "Removed 2 turns."]
    page["#undo"].click()
    page["#undo"].click()
    assert page.texts(".content") == ["a", "b", "c", "d"] and not page["#undo"].is_displayed()


def test_no_tab_overwrites_what_another_has_added(browser, live, parrot):
    page, first = Page(browser, live.url), browser.current_window_handle
    page.open_tab()
    page.ask("say:a")
    browser.close()
    browser.switch_to.window(first)
    page.fill("#message", "Typed")
    page.open_tab()
    assert page.texts(".content") == ["a"]

    parrot.open.clear()  # both tabs now wait for a reply at once
    page.fill("#message", "say:b\n")
    browser.switch_to.window(first)
    wait_until(lambda: len(page.texts(".content")) == 2)
    page.fill("#message", "say:c\n")
    parrot.open.set()
    wait_until(lambda: page.texts(".content") == ["a", "b", "c"])
    page.open_tab()
    assert page.texts(".content") == ["a", "b", "c"]


def test_chats_that_the_first_release_stored_still_open(browser, live):
    page, own = Page(browser, live.url), copy.deepcopy(FIRST_FORMAT)  # a tab's copy, which went on by itself
    own["exchanges"]["chat"].append({"user": "More", "images": [], "reasoning": "Hm", "content": "Yes", "note": ""})
    for storage, stored in (("localStorage", FIRST_FORMAT), ("sessionStorage", own)):
        browser.execute_script(f"{storage}.setItem('handrail /playground', arguments[0])", json.dumps(stored))
    for _ in range(2):
        browser.refresh()
        assert page.texts(".content") == ["Hello", "Yes"] and "a.png was not kept" in page[".lost"].text
        assert [page.value(each) for each in ("#system", "#temperature", "#message")] == ["Be brief.", "0.7", "Unsent"]
    page.choose("#mode", "raw")
    assert page.texts(".user, .content") == ["Once", " upon"]


def test_no_parameter_is_sent_unasked_a_stop_string_may_be_a_newline_and_copy_outlasts_a_reload(browser, live):
    page = Page(browser, live.url)
    assert not page["#copy"].is_enabled()
    page.fill("#stop", "\\n")
    page.paste("say:one\ntwo")
    page["#message"].send_keys("\n")
    wait_until(lambda: page["#send"].text == "Send")
    assert page.texts(".content") == ["one"]
    [command] = page.texts("#curl")
    assert command.endswith("""-d '{"messages":[{"role":"user","content":"say:one\\ntwo"}],"stop":["\\n"]}'""")
    browser.refresh()
    browser.execute_cdp_cmd(
        "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
    )
    page["#copy"].click()
    wait_until(lambda: page["#copy"].text == "Copied")
    assert browser.execute_script("return navigator.clipboard.readText()") == command


@pytest.mark.parametrize("reveal", [False, True])
def test_the_place_of_the_operators_prompt_is_marked_unless_it_is_revealed(browser, checkpoint, reveal):
    service, _ = parrot_service(checkpoint, system_prompt="SECRET", reveal_prompt=reveal)
    with closing(service), serving(service) as live:
        page = Page(browser, live.url)
        page.ask("say:Hello")
        wait_until(lambda: page.texts("#prompt")[0])
        turns = "<|im_end|>\n<|im_start|>user\nsay:Hello<|im_end|>\n<|im_start|>assistant\n"
        assert page.texts("#prompt") == [f"<|im_start|>system\n{'SECRET' if reveal else ''}{turns}"]
        assert [mark.is_displayed() for mark in browser.find_elements("tag name", "mark")] == ([] if reveal else [True])
        assert ("reveal_prompt" in page["#prompt-note"].text) != reveal


def test_the_cause_of_a_closed_route_stays(browser, service):
    with serving(service, custom=lambda payload: "no") as live:
        page = Page(browser, live.url)
        page.ask("Hi")
        page.poll()
        assert "__call__" in page["#error"].text and (page["#model"].text, page.value("#message")) == ("parrot", "Hi")


def test_full_storage_is_pointed_out_and_the_chat_goes_on(browser, live):
    page = Page(browser, live.url)
    browser.execute_script(FILL_STORAGE)
    page.ask("say:a")
    page.ask("say:b")
    assert page.texts(".content") == ["a", "b"] and page["#unsaved"].is_displayed()


def test_behind_a_proxy_the_page_works_and_an_error_stays(browser, service, parrot, tmp_path):
    def assert_stays(error):
        wait_until(lambda: error in page["#error"].text)
        page.poll()
        assert error in page["#error"].text and page.texts(".content") == ["Hello"] and page.value("#message")

    with serving(service) as live, proxying(live.url, tmp_path) as url:
        page = Page(browser, url)
        page.ask("say:Hello")
        wait_until(lambda: "say:Hello" in page["#prompt"].text)
        assert page["#curl"].text.startswith(f"curl '{url}/v1/chat/completions'")
        for status in ("502", "503"):
            (tmp_path / status).touch()
            page.ask("say:no")
            assert_stays(f"answered with status {status}")
            (tmp_path / status).unlink()

        parrot.open.clear()
        page.fill("#message", "say:no\n")
        wait_until(lambda: service.engine.scheduler_stats.running + service.engine.scheduler_stats.waiting)
        cut_connections(live)
        assert_stays("The connection was lost")
        parrot.open.set()

        browser.execute_script("arguments[0].style.display = 'none'", page["#inspector"])  # it is slow to lay out
        page.paste("a" * 1_100_000)
        page["#send"].click()
        assert_stays("too large for it. Send less, or raise its limit. Dropping turns would not help.")


def test_images_are_attached_or_pasted_and_an_adapter_is_picked(browser, live, seeing, tmp_path):
    def expected(*turns):
        return seeing.handler({"inputs": list(turns), "adapter_id": "acme"})[0]["generated_text"]

    page = Page(browser, live.url)
    wait_until(lambda: page["#model"].text == "parrot")
    assert not page["#attach"].is_displayed() and not page["#adapter"].is_displayed()
    random_image(1).save(file := tmp_path / "it's <b>.png")
    with serving(seeing.service) as other:
        page = Page(browser, other.url)
        wait_until(page["#attach"].is_displayed)
        page.choose("#adapter", "acme")
        assert page["#model"].text.startswith("acme, an adapter on ")
        page.fill("#temperature", "0")
        page.fill("#max_tokens", "12")
        page["#files"].send_keys(str(file))
        wait_until(lambda: page.texts("#attached img"))
        page.ask("Hi")
        first = {"role": "user", "content": "Hi", "images": [random_image(1)]}
        assert page.texts(".content") == [answer := expected(first)]
        wait_until(lambda: "<image>" in page["#prompt"].text)
        copied = subprocess.run(["sh", "-c", page.texts("#curl")[0]], capture_output=True, timeout=20, cwd=tmp_path)
        assert json.loads(copied.stdout)["choices"][0]["message"]["content"] == answer

        browser.execute_script(PASTE, page["#message"], as_base64(random_image(2)))
        wait_until(lambda: page.texts("#attached img"))
        page.ask("")
        second = {"role": "user", "images": [random_image(2)]}
        assert page.texts(".content")[1] == expected(first, {"role": "assistant", "content": answer}, second)
        assert (len(page.texts("#chat img")), page.texts("#attached img")) == (2, [])

        browser.refresh()
        assert page.value("#adapter") == "acme" and page.texts("#chat img, #chat b") == []
        assert page.texts(".lost")[0].startswith(f"{file.name} was not kept")

        page.choose("#adapter", "''")
        page.ask("Hi")
        browser.refresh()
        assert page.texts(".author") == ["acme", "acme", seeing.service.info.name]


def test_a_bad_image_is_named_at_once_and_one_lost_in_a_reload_holds_the_message_back(browser, seeing, tmp_path):
    random_image(1).save(good := tmp_path / "good.tiff")  # which the browser cannot read, and the server can
    random_image(2).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:-200])
    with (huge := tmp_path / "huge.png").open("wb") as stream:
        stream.truncate(30_000_000)
    with serving(seeing.service) as live:
        page = Page(browser, live.url)
        wait_until(page["#attach"].is_displayed)
        page["#files"].send_keys(f"{huge}\n{cut}\n{good}")
        wait_until(lambda: "cut.png is an image that is damaged" in page["#error"].text and page.texts("#attached img"))
        assert "huge.png has 30 MB, and the limit (max_image_bytes) is 20 MB." in page["#error"].text
        browser.refresh()
        page.ask("What is it?")
        assert "good.tiff was not kept" in page["#error"].text
        assert (page.texts(".turn"), page.value("#message")) == ([], "What is it?")
        wait_until(page["#attach"].is_displayed)
        page["#files"].send_keys(str(good))
        wait_until(lambda: page.texts("#attached img") and not page.texts(".lost"))
        page.ask("What is it?")
        turn = {"role": "user", "content": "What is it?", "images": [random_image(1)]}
        assert page.texts(".content") == [seeing.handler({"inputs": [turn]})[0]["generated_text"]]


@pytest.mark.parametrize("width", [375, 920, 1200])
def test_the_message_box_is_usable_in_a_narrow_window(browser, live, width):
    page = Page(browser, live.url)
    resize(browser, width, 700)
    box = page["#message"].rect
    assert box["width"] > 240 and box["y"] + box["height"] < 700
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
