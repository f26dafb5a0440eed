"""Reads an image as it was sent, and decodes it. Nothing here opens a path, or quotes what was sent in an error."""

import base64
import io
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import PIL.Image
import PIL.ImageOps

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import InputError
from handrail.core.prompt import Image
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.core.version import VERSION

FETCH_SECONDS = 10.0  # for one image, with its redirects
MAX_REDIRECTS = 3

# Of Pillow's others, EPS runs Ghostscript, some hold a file of any format, and ICO is decoded as it is opened.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "QOI", "PCX", "TGA")
_SEND = "Send the image's file as base64, or as a data URL."
_DATA_URL = re.compile(r"data:[^,]{0,256},", re.IGNORECASE)
_PATH = re.compile(r"(file:|~|\.{0,2}[/\\]|[a-z]:).{0,255}|.{1,255}\.\w{2,5}", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PORTS = {"http": 80, "https": 443}


def read_image(image: Image, settings: Settings) -> bytes | PIL.Image.Image:
    """Return the bytes of an image's file, fetched or decoded from base64 if need be. Raise InputError if that fails.

    An image that came as a Pillow image is returned as it is.
    """
    source, name = image.source, image.name
    if isinstance(source, PIL.Image.Image):
        return source
    if isinstance(source, str):
        source = source.strip()
        is_address = source[:8].lower().startswith(("http://", "https://"))
        source = _fetch(source, name, settings) if is_address else _from_base64(source, name, settings)
    if not isinstance(source, bytes | bytearray | memoryview):
        held = "nothing" if source is None else f"a value of type {type(source).__name__}"
        raise InputError(name, f"should hold an image, and holds {held}. {_SEND}")
    _check_bytes(len(source), name, settings)
    return bytes(source)


def open_image(data: bytes | PIL.Image.Image, name: str, settings: Settings) -> PIL.Image.Image:
    """Return the first frame upright, in RGBA if it has transparency and else in RGB. Raises InputError."""
    check_cancelled()
    limit = f"the limit (max_image_pixels) is {settings.max_image_pixels:,}. Scale the image down."
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_formats()) if isinstance(data, bytes) else data
        if 0 < image.width * image.height <= settings.max_image_pixels:
            upright = PIL.ImageOps.exif_transpose(image)
            return upright.convert("RGBA" if "A" in upright.getbands() or "transparency" in upright.info else "RGB")
        size = f"has {image.width:,} by {image.height:,} pixels"
        problem = f"{size}, and {limit}" if image.width * image.height else f"{size}. Send an image that has some."
    except PIL.Image.DecompressionBombError:
        problem = f"has more pixels than Pillow opens, and {limit}"
    except PIL.UnidentifiedImageError:
        problem = "is not an image in a format that is read here. Send a JPEG, PNG, WebP, GIF, BMP or TIFF file."
    except Exception:  # Pillow's readers raise many kinds, and may quote the file
        problem = "is an image that is damaged or cut short. Send the whole file."
    raise InputError(name, problem)


def on_white(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return a result of `open_image` in RGB. Transparent pixels are often stored as black, and here become white."""
    if image.mode == "RGB":
        return image
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _formats() -> list[str]:
    """Return the allowed formats that Pillow can open now. A handler may register HEIF's plugin at any time."""
    PIL.Image.init()
    return [name for name in _FORMATS if name in PIL.Image.OPEN]


def _check_bytes(size: int, name: str, settings: Settings) -> None:
    if size > (most := settings.max_image_bytes):
        raise InputError(name, f"is too large an image: the limit (max_image_bytes) is {most:,} bytes. Compress it.")


def _from_base64(text: str, name: str, settings: Settings) -> bytes:
    """Decode base64 or a data URL, in either alphabet, with or without line breaks and padding.

    A data URL's media type is ignored.
    """
    if header := _DATA_URL.match(text):
        text = unquote(text[header.end() :])
    elif _PATH.fullmatch(text) and not text.startswith("/9j/"):  # which is how a JPEG starts
        raise InputError(name, f"looks like a path, and a request never reads a local file. {_SEND}")
    digits = text.encode(errors="replace").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    _check_bytes(len(digits) * 3 // 4, name, settings)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise InputError(name, f"is not valid base64. {_SEND}") from None


def _fetch(address: str, name: str, settings: Settings) -> bytes:
    deadline = time.monotonic() + FETCH_SECONDS
    try:
        for hop in range(MAX_REDIRECTS + 1):
            check_cancelled()
            _check_host(url := urlsplit(address), "redirects to" if hop else "is", name, settings)
            with _get(url, deadline) as response:
                if response.status in (301, 302, 303, 307, 308):
                    address = urljoin(address, response.getheader("location", ""))
                    continue
                if response.status != 200:
                    raise InputError(name, f"could not be fetched: its host answered {response.status}. {_SEND}")
                _check_bytes(response.length or 0, name, settings)
                return response.read(settings.max_image_bytes + 1)
        problem = f"it redirects more than {MAX_REDIRECTS} times"
    except InputError:
        raise
    except (OSError, HTTPException, ValueError) as error:  # its text may hold the address, and that a key
        problem = f"it took over {FETCH_SECONDS:g} s" if time.monotonic() >= deadline else type(error).__name__
    raise InputError(name, f"could not be fetched: {problem}. {_SEND}")


def _check_host(url: SplitResult, verb: str, name: str, settings: Settings) -> None:
    """Raise InputError unless the URL is http or https, has no login, and is on a host in `image_hosts`.

    A host that is listed with a port admits only that port.
    """
    if url.scheme not in _PORTS or not url.hostname or "@" in url.netloc:
        raise InputError(name, f"{verb} an address that is not http or https, or has a login in it. {_SEND}")
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    if {host, f"{host}:{url.port or _PORTS[url.scheme]}"}.isdisjoint(map(str.lower, settings.image_hosts)):
        raise InputError(name, f"{verb} an address on {brief(host)}, which the setting image_hosts lacks. {_SEND}")


@contextmanager
def _get(url: SplitResult, deadline: float) -> Iterator[HTTPResponse]:
    """Send a GET request, and yield its response. Raise TimeoutError if it is not read by the deadline.

    A socket's timeout starts again with each byte, so a timer shuts the socket at the deadline.
    """
    kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
    target = quote(url._replace(scheme="", netloc="", fragment="").geturl() or "/", safe="%/:=&?~+!$,;'@()*[]")
    with closing(kind(str(url.hostname), url.port or _PORTS[url.scheme], timeout=deadline - time.monotonic())) as link:
        link.connect()
        timer = threading.Timer(deadline - time.monotonic(), _shut, [link.sock])
        timer.start()
        try:
            link.request("GET", target, headers={"user-agent": f"handrail/{VERSION}", "accept": "image/*"})
            with link.getresponse() as response:
                yield response
        finally:
            timer.cancel()
    if time.monotonic() >= deadline:  # to a reader, a socket that was shut is a file that has ended
        raise TimeoutError


def _shut(link: socket.socket) -> None:
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
