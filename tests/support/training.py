"""Training rows and tiny models for the tests of `check --data` and `bundle --data`."""

import json
import tomllib

from typer.testing import CliRunner

from handrail import EndpointHandler
from handrail.cli.app import app
from tests.support.templates import PLAIN
from tests.support.tokenizers import build
from tests.support.uploads import small

THINGS = (
    "parcel",
    "tablet",
    "invoice",
    "printer",
    "speaker",
    "refund",
    "cable",
    "lamp",
    "kettle",
    "desk",
    "app",
    "fan",
)
OPENINGS = ("Where is my", "I lost the", "Please send a new")
QUESTIONS = [f"{OPENINGS[at % 3]} {thing}{'?.!'[at % 3]}" for at, thing in enumerate(THINGS)]
REPLIES = [f"{thing.title()} number {at}" for at, thing in enumerate(reversed(THINGS))]
PAIRS = list(zip(QUESTIONS, REPLIES, strict=True))
NEW = "Has the order left?"


def chat(question, reply=None, system=None):
    turns = (("system", system), ("user", question), ("assistant", reply))
    return [{"role": role, "content": text} for role, text in turns if text is not None]


def chat_rows(system=None, **columns):
    return [{"messages": chat(question, reply, system), **columns} for question, reply in PAIRS]


def text_rows(format):
    return [{"text": format.format(question, reply)} for question, reply in PAIRS]


def save_model(folder, template=PLAIN, kind="bytes", **options):
    """Save a tiny model whose tokenizer adds a BOS, and return that tokenizer."""
    tokenizer = build(kind, template, **options)
    small(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def checked(folder, data, *flags):
    """Return the part of `check`'s report that is about the data."""
    result = run(
        "check", folder, "--data", data, "--json", *(flags if "--generate" in flags else (*flags, "--no-generate"))
    )
    report = json.loads(result.stdout)
    assert report["data"], report["fault"]
    assert result.exit_code == bool(report["data"]["mismatches"])
    return report["data"]


def served_ids(folder, inputs=NEW, **parameters):
    with EndpointHandler(str(folder), reveal_prompt=True) as handler:
        parameters |= {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
        [reply] = handler({"inputs": inputs, "parameters": parameters})
    return [token["id"] for token in reply["details"]["prefill"]]


def mended(folder, data, cause, *flags):
    """Assert that `check` names the cause and is content after `bundle`. Return the settings that were written."""
    before = checked(folder, data, *flags)
    assert any(cause in each for each in before["mismatches"]), before
    result = run("bundle", folder, "--data", data, *flags)
    assert result.exit_code == 0, result.output
    after = checked(folder, data, *flags)
    assert not after["mismatches"] and 2 * after["matching"] > after["rows"]
    written = tomllib.loads((folder / "handrail.toml").read_text())
    assert {name: written.get(name) for name in before["fix"]} == before["fix"]
    return before["fix"]
