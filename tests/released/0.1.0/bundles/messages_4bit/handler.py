"""Serves the model in this folder with Handrail. Its settings are in handrail.toml."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().with_name("handrail.zip")))

import handrail  # noqa: E402


class EndpointHandler(handrail.EndpointHandler):
    """For your own pre- and post-processing, define __call__(self, payload) around super().__call__(payload)."""
