"""The playground, a page for trying the model.

Its scripts and styles are inlined, so it needs no further routes in a host's app or behind a key.
"""

from importlib.resources import files
from string import Template

# The scripts are joined in this order, and each uses only the scripts before it.
_SCRIPTS = ("client", "work", "storage", "request", "view", "inspector", "connection", "images", "send", "page")


def render_page() -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    script = "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    return Template(read("index.html")).substitute(style=read("style.css"), script=script)
