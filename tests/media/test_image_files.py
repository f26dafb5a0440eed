"""From what a caller sent to pixels. The only host is a server of the test's own, on loopback."""

import base64
import io
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail import HookRequest
from handrail.core.errors import InputError
from handrail.core.prompt import Image
from handrail.core.settings import Settings
from handrail.media import files
from handrail.protocols.images import is_image

pytestmark = pytest.mark.once
NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20, 4), np.uint8))


def saved(kind="PNG", mode="RGB", **options):
    NOISE.convert("L" if mode == "I;16" else "RGBA").convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(source, **settings):
    settings = Settings(**settings)
    return files.open_image(files.read_image(Image(source, "photo"), settings), "photo", settings)


def refusal(source, **settings):
    with pytest.raises(InputError) as caught:
        opened(source, **settings)
    assert caught.value.field == "photo" and "image" in caught.value.problem
    return caught.value.problem


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


FILES = [
    *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGBA", "I;16")),
    *(("JPEG", mode, {}) for mode in ("L", "CMYK")),
    *(("JPEG", "RGB", turned(orientation)) for orientation in range(1, 9)),
    *((kind, "RGB", turned(6)) for kind in ("PNG", "WEBP", "TIFF", "AVIF")),
    *((kind, "RGB", {"save_all": True, "append_images": [NOISE.convert("RGB").rotate(90)]}) for kind in ("GIF", "MPO")),
    *((kind, "RGB", {}) for kind in ("BMP", "PPM", "JPEG2000", "TGA", "PCX")),
    ("TIFF", "F", {}),
]


@pytest.mark.parametrize(("kind", "mode", "options"), FILES)
def test_the_pixels_are_those_of_transformers(kind, mode, options):
    from transformers.image_utils import load_image

    data = saved(kind, mode, **options)
    expected = load_image(text := base64.b64encode(data).decode())
    for source in (data, text, PIL.Image.open(io.BytesIO(data))):
        np.testing.assert_array_equal(opened(source).convert("RGB"), expected)
    assert is_image(text) == (kind not in ("PPM", "JPEG2000", "TGA", "PCX"))


def test_a_hook_gets_a_clear_ground_as_white():
    ink = PIL.Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    assert np.array(HookRequest().open_image(ink)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@given(st.binary(min_size=1, max_size=300), st.sampled_from(["", "data:text/plain;base64,", "DATA:;base64,"]))
def test_base64_is_read_as_people_send_it(tail, header):
    data = saved("JPEG")[:30] + tail
    plain, wrapped = base64.b64encode(data).decode(), base64.encodebytes(data).decode()
    forms = [plain.rstrip("="), wrapped, wrapped.replace("\n", "\r\n"), base64.urlsafe_b64encode(data).decode()]
    for form in forms + [quote(plain, safe="")] * bool(header):
        assert files.read_image(Image(f" {header}{form}\n"), Settings()) == data


@given(st.sampled_from(FILES), st.integers(0, 400), st.binary(max_size=4), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pixels_or_an_input_error(file, at, junk, cut):
    data = saved(*file[:2], **file[2])
    with suppress(InputError):
        assert opened(data[:at] + junk + (b"" if cut else data[at + len(junk) :]), max_image_pixels=9999).mode == "RGB"


def test_what_is_no_image_is_refused_by_cause_and_never_quoted(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(saved())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a program was run"))
    causes = [
        *((source, "never reads a local file") for source in (str(path), path.as_uri(), "a.png", r"C:\a")),
        (path, "PosixPath"),
        (None, "holds nothing"),
        ("", "not an image"),
        (b"%PDF-1.7 private", "not an image"),
        (saved("EPS"), "not an image"),
        ("private words, really", "not valid base64"),
        ("data:image/png;base64,private\ud83d", "not valid base64"),
        (saved()[:200], "cut short"),
        (PIL.Image.new("RGB", (0, 5)), "0 by 5"),
    ]
    for source, cause in causes:
        assert cause in (problem := refusal(source)) and "private" not in problem


def test_limits_are_checked_before_decoding(monkeypatch):
    data = saved()
    assert opened(base64.b64encode(data).decode(), max_image_bytes=len(data), max_image_pixels=240).size == (20, 12)
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for source in (data, PIL.Image.open(io.BytesIO(data))):
        assert "max_image_pixels" in refusal(source, max_image_pixels=239)
    assert "max_image_pixels" in refusal(b"P6 20000 20000 255 ")
    for source in (data, "!" * 2 * len(data)):
        assert "max_image_bytes" in refusal(source, max_image_bytes=len(data) - 1)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, action, rest = self.path.split("/", 2)
        ok = b"HTTP/1.0 200 OK\r\n"
        head, again = {
            "file": (ok + b"\r\n" + saved(), b""),
            "to": (f"HTTP/1.0 302 Found\r\nLocation: {unquote(rest)}\r\n\r\n".encode(), b""),
            "gone": (b"HTTP/1.0 404 Not Found\r\n\r\n", b""),
            "garbled": (b"private\r\n", b""),
            "declared": (ok + b"Content-Length: 9999999999\r\n\r\n", b"."),
            "endless": (ok + b"\r\n", b"." * 9999),
            "slow-head": (ok, b"."),
            "slow-body": (ok + b"\r\n" + saved(), b"."),
        }[action]
        with suppress(OSError):
            self.wfile.write(head)
            while self.wfile.write(again):
                time.sleep(0.01)


@pytest.fixture(scope="module")
def _server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture
def host(_server):
    _server.asked, _server.url = [], f"http://127.0.0.1:{_server.server_port}"
    return _server


def test_only_a_listed_host_is_asked_at_any_hop(host):
    port, hosts = host.server_port, {"image_hosts": ["127.0.0.1"]}
    for listed in ([], ["localhost"], [f"127.0.0.1:{port - 1}"]):
        assert "image_hosts" in refusal(f"{host.url}/file/", image_hosts=listed)
    assert "login" in refusal(f"http://localhost@127.0.0.1:{port}/file/", image_hosts=["localhost", "127.0.0.1"])
    assert host.asked == []
    assert "redirects to an address on 'localhost'" in refusal(f"{host.url}/to/http://localhost:{port}/file/", **hosts)
    assert "not http" in refusal(f"{host.url}/to/file:///a.png", **hosts)
    assert len(host.asked) == 2
    assert opened(f"{host.url}/to//to//to//file/é 1.png?a=b#c", image_hosts=[f"127.0.0.1:{port}"]).size == (20, 12)
    assert opened(f"{host.url}/file/é 1.png?a=%2F#c", **hosts) and host.asked[-1] == "/file/%C3%A9%201.png?a=%2F"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/to//to//to//to//file/", "more than 3 times"),
        ("/gone/", "answered 404"),
        ("/garbled/", "BadStatusLine"),
        ("/declared/", "max_image_bytes"),
        ("/endless/", "max_image_bytes"),
        ("/slow-head/", "took over 0.2 s"),
        ("/slow-body/", "took over 0.2 s"),
    ],
)
def test_a_fetch_is_bounded(host, monkeypatch, path, cause):
    if "slow" in path:
        monkeypatch.setattr(files, "FETCH_SECONDS", 0.2)
    problem = refusal(f"{host.url}{path}?key=private", image_hosts=["127.0.0.1"], max_image_bytes=20_000)
    assert cause in problem and "private" not in problem
