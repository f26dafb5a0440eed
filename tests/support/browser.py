"""A real browser. The tests that use it are skipped unless `chromium` and `chromedriver` are on PATH."""

import os
import shutil
from contextlib import contextmanager

import pytest

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@contextmanager
def chromium():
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


def texts(driver, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.textContent)"
    return driver.execute_script(script, selector)


def resize(driver, width, height):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
