"""A page for trying the model. It is one response, so it needs no more routes, in a host's app or behind a key."""

from importlib.resources import files
from string import Template

_PARTS = {"style": "style.css", "client": "client.js", "work": "work.js", "page": "page.js"}


def render_page() -> str:
    folder = files(__name__)
    parts = {name: folder.joinpath(file).read_text("utf-8") for name, file in _PARTS.items()}
    return Template(folder.joinpath("index.html").read_text("utf-8")).substitute(parts)
