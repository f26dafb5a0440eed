"""Sorts support tickets. Copy it and handrail.toml over a bundle's, or run `handrail serve MODEL --handler FILE`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().with_name("handrail.zip")))

import handrail


class EndpointHandler(handrail.EndpointHandler):
    def postprocess(self, request, text):
        return {"category": text, "confidence": request.labels[0]["score"]}
