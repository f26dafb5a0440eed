"""Turns a document into a contact: your own steps before and after Handrail's. Copy it over a bundle's handler.py."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().with_name("handrail.zip")))

import handrail

CONTACT = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


class EndpointHandler(handrail.EndpointHandler):
    def __call__(self, payload):
        document = payload.get("inputs")
        if not isinstance(document, str):
            raise ValueError("inputs should be the text of a document.")
        [reply] = super().__call__(
            {
                "inputs": f"Who is this about?\n\n{document}",
                "parameters": {"grammar": {"type": "json_schema", "value": CONTACT}},
            }
        )
        return {"contact": json.loads(reply["generated_text"])}
