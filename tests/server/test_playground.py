"""The page, in a real browser. It needs `chromium` and `chromedriver` on PATH."""

import copy
import json
import os
import shutil
import socket
import subprocess
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from tests.support.scripted import scripted
from tests.support.server import parrot_service, serving, wait_until
from tests.support.tokenizers import build
from tests.support.vision import as_base64, picture

pytestmark = pytest.mark.once

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)
PASTE = """
const clipboardData = new DataTransfer(), bytes = Uint8Array.from(atob(arguments[1]), (one) => one.charCodeAt(0));
clipboardData.items.add(new File([bytes], "image.png", { type: "image/png" }));
arguments[0].dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
"""


class Page:
    def __init__(self, driver, url):
        self.driver = driver
        driver.get("about:blank")
        driver.execute_cdp_cmd("Storage.clearDataForOrigin", {"origin": url, "storageTypes": "all"})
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
        script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.textContent)"
        return self.driver.execute_script(script, selector)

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


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options.binary_location = binary
    root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*FLAGS.split(), "disable-dev-shm-usage", "window-size=1280,800", *(["no-sandbox"] if root else [])):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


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

    def open_a_tab():
        browser.switch_to.new_window("tab")
        browser.get(f"{live.url}/playground")

    for step in (browser.refresh, go_back, change_mode, open_a_tab):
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
    assert "cannot be reached" in page["#status"].text
    other, _ = parrot_service(checkpoint, served_name="magpie")
    with closing(other), serving(None, port=port_of(live)) as live:
        page["#message"].send_keys("\n")
        wait_until(lambda: "loading" in page["#status"].text)
        assert (page.value("#message"), page.texts(".turn")) == ("say:Hello", [])
        live.state.open(other)
        wait_until(lambda: page["#model"].text == "magpie")
        assert page.texts("#status, #error") == ["", ""]
        page.ask("say:Hello")
        assert page.texts(".content") == ["Hello"]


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
        for connection in psutil.Process().net_connections("tcp"):  # as the kernel does for a killed process
            if connection.laddr.port == port_of(live) and connection.raddr:
                with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as end:
                    end.shutdown(socket.SHUT_RDWR)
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
    from selenium.webdriver import ActionChains

    page = Page(browser, live.url)
    parrot.open.clear()
    page.fill("#message", "say:Never\n")
    page["#send"].click()
    wait_until(lambda: page.value("#message") == "say:Never")
    assert page.texts(".turn") == []
    browser.refresh()
    page.fill("#message", "say:Hello")
    ActionChains(browser).double_click(page["#send"]).perform()
    parrot.open.set()
    wait_until(lambda: page["#send"].text == "Send")
    assert (page.texts(".user"), page.texts(".content")) == (["say:Hello"], ["Hello"])


def test_a_model_without_a_template_opens_in_raw_mode(browser):
    tokenizer = copy.deepcopy(build())
    tokenizer.chat_template = None
    service, _ = scripted(tokenizer)
    with closing(service), serving(service) as live:
        page = Page(browser, live.url)
        wait_until(lambda: page.value("#mode") == "raw" and page["#no-template"].is_displayed())
        page.ask("Once")
        assert page["#error"].text == "" and "v1/completions" in page["#curl"].text


def test_a_chat_that_is_too_long_can_drop_turns(browser, checkpoint):
    service, _ = parrot_service(checkpoint, max_input_tokens=100)
    with closing(service), serving(service) as live:
        page = Page(browser, live.url)
        for text in (f"{'a ' * 25}say:one", "say:two", f"{'b ' * 25}say:three"):
            page.ask(text)
        assert "too long" in page["#error"].text
        page["#make-room"].click()
        wait_until(lambda: page.texts(".content") == ["two", "three"] and page["#send"].text == "Send")
        page[".drop"].click()
        assert (page.texts(".content"), page["#error"].text) == (["three"], "")


def test_images_are_attached_or_pasted_and_an_adapter_is_picked(browser, live, seeing, tmp_path):
    def expected(*turns):
        return seeing.handler({"inputs": list(turns), "adapter_id": "acme"})[0]["generated_text"]

    page = Page(browser, live.url)
    wait_until(lambda: page["#model"].text == "parrot")
    assert not page["#attach"].is_displayed() and not page["#adapter"].is_displayed()
    picture(1).save(file := tmp_path / "it's <b>.png")
    with serving(seeing.service) as other:
        page = Page(browser, other.url)
        wait_until(page["#attach"].is_displayed)
        page.choose("#adapter", "acme")
        page.fill("#temperature", "0")
        page.fill("#max_tokens", "12")
        page["#files"].send_keys(f"{file}\n{__file__}")
        wait_until(lambda: len(page.texts("#attached img")) == 2)
        page.ask("Hi")
        assert "is not an image" in page["#error"].text
        page["#attached button:last-child"].click()
        page.ask("Hi")
        first = {"role": "user", "content": "Hi", "images": [picture(1)]}
        assert page.texts(".content") == [answer := expected(first)]
        wait_until(lambda: "<image>" in page["#prompt"].text)
        copied = subprocess.run(["sh", "-c", page.texts("#curl")[0]], capture_output=True, timeout=20, cwd=tmp_path)
        assert json.loads(copied.stdout)["choices"][0]["message"]["content"] == answer

        browser.execute_script(PASTE, page["#message"], as_base64(picture(2)))
        wait_until(lambda: page.texts("#attached img"))
        page.ask("")
        second = {"role": "user", "images": [picture(2)]}
        assert page.texts(".content")[1] == expected(first, {"role": "assistant", "content": answer}, second)
        assert (len(page.texts("#chat img")), page.texts("#attached img")) == (2, [])

        browser.refresh()
        assert page.value("#adapter") == "acme" and page.texts("#chat img, #chat b") == []
        assert page.texts(".lost")[0].startswith(f"{file.name} was not kept")


@pytest.mark.parametrize("width", [920, 1200])
def test_the_message_box_is_usable_in_a_narrow_window(browser, live, width):
    page = Page(browser, live.url)
    size = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    box = page["#message"].rect
    assert box["width"] > 240 and box["y"] + box["height"] < 700
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
