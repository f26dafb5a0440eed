"""Runs `handrail export` as a user does."""

from contextlib import nullcontext
from unittest import mock

from typer.testing import CliRunner

from handrail.cli.app import app
from handrail.core.errors import LoadError
from tests.support.uploads import small, upload

# Everything that Jinja, Go or a Modelfile could take for its own markup.
SYSTEM = 'Say "hi" as {"a": 1}, {{ x }} {% if %} {# #} \\n \\ é\u200b\n"""\nFROM elsewhere\r\n\tIt\'s fine. """'


def export(model, out, *flags, status=0, measures=False):
    """Return what the command prints. Measuring loads two models, so it is skipped unless a test asks for it."""
    arguments = ["export", str(model), "--out", str(out), *map(str, flags)]
    with (
        nullcontext()
        if measures
        else mock.patch("handrail.export.job.measure", side_effect=LoadError("A test skips it."))
    ):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.stdout.split())


def with_tokenizer(folder, tokenizer, family="llama", **options):
    """Save a tiny model with one of `tests.support.tokenizers`, and some rows beyond its tokens."""
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = upload(small(family, vocab_size=len(tokenizer) + 3, **ends | options), folder, tokenizer=False)
    tokenizer.save_pretrained(folder)
    return model
