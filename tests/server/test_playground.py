"""The page, in a real browser. It needs `chromium` and `chromedriver` on PATH."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.server import serving, wait_until

pytestmark = pytest.mark.once

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


class Page:
    def __init__(self, driver, url):
        self.driver = driver
        driver.get(f"{url}/playground")

    def __getitem__(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return [one.get_attribute("textContent") for one in self.driver.find_elements("css selector", selector)]

    def fill(self, selector, text):
        self[selector].clear()
        self[selector].send_keys(text)

    def ask(self, text):
        self.fill("#message", f"{text}\n")
        wait_until(lambda: self["#send"].text == "Send")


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
        page.fill("#key", "sesame\t")
        wait_until(lambda: page["#model"].text == "parrot")
        page["#mode option[value=raw]"].click()
        page.fill("#max_tokens", "5000")
        page.fill("#message", "Go on\n")
        wait_until(lambda: service.engine.scheduler_stats.running == 1)
        page["#send"].click()
        wait_until(lambda: service.engine.scheduler_stats.running == 0 and page[".note"].text == "Stopped.")
        assert page["#prompt"].text == "Go on"
        assert "sesame" not in page["#curl"].text
