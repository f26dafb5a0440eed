"""Captures that the real writer makes of bodies that the real protocols have parsed, with no model."""

import json
from contextlib import closing

from handrail.capture.feedback import Feedback
from handrail.capture.writer import CaptureWriter
from handrail.core.output import RequestOutput
from handrail.core.settings import Settings
from handrail.protocols.handler import HandlerRequest


def add(writer, id, body, *replies, protocol=HandlerRequest, settings=None, route="/", shadow=False, **output):
    """Hand the writer a request with these replies, and return whether it took them."""
    settings = settings or Settings()
    requests = protocol.parse(body, settings).to_requests(settings)
    output = {"finish_reason": "eos_token", "model": "tickets", "fingerprint": "v1"} | output
    outputs = [RequestOutput(index, text=text, **output) for index, text in enumerate(replies)]
    return writer.add_replies(id, route, requests, outputs, body_size=len(str(body)), shadow=shadow)


def ask(writer, id, question, reply, **options):
    return add(writer, id, {"inputs": question}, reply, **options)


def tell(writer, id, **feedback):
    return writer.add_feedback(Feedback.parse({"id": id, **feedback}, Settings()), body_size=100)


def records(folder):
    """Return the records of all whole lines, oldest file first."""
    files = sorted(folder.glob("capture-*Z-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]


def capturing(folder, **options):
    """Return a context manager for a writer, after which all of its records are on disk."""
    return closing(CaptureWriter(folder, 1_000_000_000, **options))
