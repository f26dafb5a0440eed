"""`bundle --data`: puts the settings that give callers the prompt of training into handrail.toml."""

import ast
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from handrail.batch.model import without_settings_warnings
from handrail.check.training.findings import DataReport
from handrail.check.training.run import TrainingCheck, TrainingData
from handrail.core.errors import BundleError, HandrailError
from handrail.core.settings import PromptSettings, Settings
from handrail.deploy import settings_file
from handrail.handler.file import HANDLER_FILE
from handrail.opening.checkpoint import open_checkpoint


def with_training_settings(
    root: Path, text: str, flags: Mapping[str, Any], variables: Collection[str], handler: bytes, data: TrainingData
) -> tuple[str, DataReport]:
    """Return the settings file `text` with the changes that the rows call for, and the comparison that found them.

    `variables` names the settings that only this machine's environment gives, and that the host will therefore lack.
    """
    try:
        with without_settings_warnings():
            checkpoint = open_checkpoint(str(root), settings_file.values_of(text) | dict(flags), text)
        shaping = {*PromptSettings.model_fields, "stop", "eos_token_id"}.intersection(variables)
        on_host = checkpoint.settings.model_copy(update=Settings().model_dump(include=shaping))
        report = TrainingCheck(replace(checkpoint, settings=on_host), data).compare()
    except HandrailError as error:
        raise BundleError(f"Nothing was written. {error}") from error
    if report.fix and _may_change_prompts(handler):
        raise BundleError(
            f"Nothing was written, as {HANDLER_FILE} has code that may already add what training had, and bundle does "
            f"not run it. Run `handrail check` with --data and --handler {root / HANDLER_FILE}, and make the changes "
            "that it names. Then bundle without --data."
        )
    if given := sorted(report.fix.keys() & flags.keys()):
        flag = f"--{given[0].replace('_', '-')}"
        raise BundleError(
            f"Nothing was written, as {flag} contradicts --data. {report.mismatches[0]} Drop one of them."
        )
    kept = settings_file.without(text, [name for name, value in report.fix.items() if value is None])
    return settings_file.with_values(kept, {name: it for name, it in report.fix.items() if it is not None}), report


def _may_change_prompts(handler: bytes) -> bool:
    functions = (node.name for node in ast.walk(ast.parse(handler)) if isinstance(node, ast.FunctionDef))
    return not {"preprocess", "__call__"}.isdisjoint(functions)
