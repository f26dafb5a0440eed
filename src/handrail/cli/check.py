"""`handrail check`: what would be served, and how its report is printed."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.data_report import data_lines
from handrail.cli.options import AdapterId, Handler, Images, Model, label_scores, read_images, with_settings
from handrail.core.settings import HandlerSettings, LimitSettings, ServerSettings
from handrail.core.terminal import printable

if TYPE_CHECKING:
    from handrail.check.report import Report
    from handrail.check.training.run import TrainingData


_HARDWARE = "Plan for this in place of the machine at hand: t4, l4, a10g, l40s, a100, h100, a10gx4, cpu-32gb, ..."
_VERIFY = "Compare the served model's logprobs with those of plain transformers and peft. Exit 1 if they disagree."
_DATA = "The training rows, as a file, a folder or a Hub data set. Callers must get the prompt that they had."
_CONFIG = "With --data: the YAML or JSON file that axolotl, LLaMA-Factory or ms-swift was run with."
Data = Annotated[str | None, typer.Option(metavar="TRAIN", help=_DATA, show_default=False)]
TrainerConfig = Annotated[Path | None, typer.Option(metavar="FILE", help=_CONFIG, show_default=False)]
_INDENT = 12
_RUN = re.compile(r"([<\[][^\s<\[]{1,40}?[>\]])\1{7,}")  # a long run of the token that stands for an image


@with_settings(ServerSettings, HandlerSettings, LimitSettings)
def check(
    model: Model,
    data: Data = None,
    trainer_config: TrainerConfig = None,
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help=_HARDWARE, show_default=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    generate: Annotated[bool, typer.Option(help="Load the model and answer one question, if it fits here.")] = True,
    verify: Annotated[bool, typer.Option("--verify", help=_VERIFY)] = False,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Ask this in place of our question.")] = None,
    image: Images = None,
    adapter_id: AdapterId = None,
    handler: Handler = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Show how a model would be served, or what is wrong with it.

    \b
    Examples:
      handrail check ./my-model --data train.jsonl
      handrail check ./my-model --hardware t4
      handrail check ./config.json --hardware l4
    """
    for flag, given in {"--verify": verify, "--image": image, "--adapter-id": adapter_id and not data}.items():
        if given and not generate:
            raise typer.BadParameter(f"{flag} runs the model, and --no-generate loads nothing. Drop one of them.")
    if verify and adapter_id:
        raise typer.BadParameter("--verify compares the model itself. To verify an adapter, give its folder as MODEL.")
    from handrail.check.report import IMAGE_QUESTION, QUESTION, check_model

    if not logging.getLogger("handrail").isEnabledFor(logging.DEBUG):
        logging.getLogger("handrail.service.assembly").setLevel(logging.WARNING)  # the report says the same
        if data:  # the base is then loaded too, and would be announced under the model's name
            logging.getLogger("handrail.service.adapters").setLevel(logging.WARNING)
    stdout, images, has_shown_plan = sys.stdout, read_images(image), False
    question = prompt if prompt is not None else IMAGE_QUESTION if images else QUESTION

    def show_plan(so_far: "Report") -> None:  # prints the plan early, as the answer may take minutes
        nonlocal has_shown_plan
        if has_shown_plan := not as_json:
            with redirect_stdout(stdout):
                print_lines(_findings(so_far))

    with redirect_stdout(sys.stderr):  # what libraries or a repo's own code print must not mix with the report
        report = check_model(
            model,
            settings,
            hardware,
            generate,
            question,
            show_plan,
            verify,
            handler=handler,
            images=images,
            adapter_id=adapter_id,
            data=training_data(data, trainer_config),
            config_suffices=bool(hardware),
        )
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    elif has_shown_plan:
        print_lines(_outcome(report))
    else:
        print_report(report)
    if verify and not as_json:
        from handrail.check.verify_report import verify_report

        print(f"\nFor a bug report:\n{verify_report(report)}")
    if report.fault:
        raise typer.Exit(1)


def training_data(data: str | None, trainer_config: Path | None) -> "TrainingData | None":
    from handrail.check.training.run import TrainingData

    if data is None and trainer_config:
        raise typer.BadParameter("--trainer-config says how rows were formatted. Give them with --data.")
    return None if data is None else TrainingData(data, trainer_config)


def print_report(report: "Report", remaining: Sequence[str] = ()) -> None:
    """Print a whole report. `remaining` are mismatches with the training data, which take the place of its result."""
    *lines, result = (*_findings(report), *_outcome(report))
    print_lines([*lines, *([("Mismatch", text) for text in remaining] or [result])])


def print_lines(lines: Iterable[tuple[str, str]]) -> None:
    """Print each text beside its title. A title that repeats is shown only once."""
    previous = None
    for title, text in lines:
        heading = typer.style(f"{title if title != previous else '':<{_INDENT}}", bold=True)
        # Names and text come from the repo, and a terminal would obey their control characters.
        shown = printable(text)
        colour = {"Fault": "red", "Mismatch": "red", "Warning": "yellow", "Result": "green"}.get(title)
        typer.echo(heading + typer.style(shown.replace("\n", "\n" + " " * _INDENT), fg=colour))
        previous = title


def _findings(report: "Report") -> Iterator[tuple[str, str]]:
    """Yield the titles and texts of what is known before the model is loaded."""
    from handrail.planning.option import size

    if model := report.model:
        yield "Model", model["name"] + (f" at {model['revision'][:12]}" if model["revision"] else "")
        count = f"{model['parameters']:,} parameters" if model["parameters"] else "quantised"
        yield "Model", f"{model['family']}, {count}, {size(model['weight_bytes'])}, context {model['context_length']:,}"
        if adapter := model["adapter"]:
            yield "Adapter", f"{adapter['kind']} on {adapter['base']}"
        if model["processor"]:
            yield "Images", f"taken, with the processor from {model['processor']}"
        for each in model["adapters"]:
            yield "Adapters", f"{each['name']}: {each['kind']}, {size(each['weight_bytes'])}, from {each['folder']}"
    yield from (("Notes", note) for note in report.notes)
    yield from (("Warning", warning) for warning in report.warnings)
    if prompt := report.prompt:
        yield "Prompt", _spelt_out(prompt["text"])
        yield "Prompt", f"({prompt['tokens']} tokens)"
        for other in prompt["other_routes"]:
            yield other["title"], f"({other['routes']})"
            yield other["title"], _spelt_out(other["text"])
        if not (report.model and report.model["labels"]):
            yield "End tokens", ", ".join(f"{token['text']} ({token['id']})" for token in report.end_tokens) or "none"
    if report.hardware:
        yield "Hardware", report.hardware
    if plan := report.plan:
        yield "Plan", plan["summary"]
        need, room, weights = (size(plan[f"{part}_bytes"]) for part in ("need", "room", "weight"))
        yield "Plan", f"needs {need} of {room} free; the weights take {weights}"
        if capacity := plan["capacity"]:
            tokens, sequences = capacity["tokens"], capacity["sequences"]
            yield "Plan", f"the KV cache holds {tokens:,} tokens, and up to {sequences:,} requests run at once"
        if fit := report.at_once:
            usual = (
                f"{fit['requests']:,} requests like the data's fit at once ({fit['mean_tokens']:,} tokens on average)"
            )
            yield "Plan", f"{usual}, or {fit['longest_requests']:,} like its longest ({fit['longest_tokens']:,})"
        if plan["graphs"]:
            yield "Plan", "decodes in CUDA graphs, if the model passes their self-check at load"
        for option in report.ladder[: report.ladder.index(plan)]:
            yield "Passed over", f"{option['summary']}: {option['obstacle']}"
        yield from (("Warning", f"This plan {cost}.") for cost in plan["costs"])
    yield from (("Requires", f"the line `{line}` in requirements.txt") for line in report.requirements)


def _spelt_out(prompt: str) -> str:
    """Return a prompt with its line breaks made visible, and each long run of image tokens shortened to a count."""
    prompt = _RUN.sub(lambda run: f"{run[1]} ({len(run[0]) // len(run[1]):,} times) ", prompt)
    return prompt.replace("\\", "\\\\").replace("\n", "\\n\n").removesuffix("\n")


def _outcome(report: "Report") -> Iterator[tuple[str, str]]:
    """Yield the titles and texts of the model's answer, the verification and the result."""
    if reply := report.generation:
        if report.prompt and reply["prompt"] != report.prompt["text"]:
            yield "As sent", _spelt_out(reply["prompt"])
        yield "Answer", reply["text"]
        made = f"{reply['tokens']} tokens, {reply['finish_reason']}" if reply["finish_reason"] else "by your __call__"
        made = label_scores(reply.get("labels", ())) or made
        adapter = f"adapter {reply['adapter']}; " if reply["adapter"] else ""
        yield "Answer", f"({made}; {adapter}{reply['runner']}, {reply['loaded_as']})"
    if report.verification:
        yield from _verification(report.verification, bool(report.model and report.model["labels"]))
    if report.data:
        yield from data_lines(report.data)
    if report.not_generated:
        yield "Not run", report.not_generated
    yield ("Fault", report.fault) if report.fault else ("Result", "No fault found.")


def _verification(found: dict[str, Any], classifies: bool) -> Iterator[tuple[str, str]]:
    title, lengths = "Agrees" if found["agrees"] else "Differs", ", ".join(map(str, found["prompt_tokens"]))
    compared = f"logprobs compared, from prompts of {lengths} tokens and their replies"
    if classifies:
        compared = f"logits compared, from texts of up to {max(found['prompt_tokens']):,} tokens"
    yield "Reference", found["reference"]
    yield "Reference", f"{found['logprobs']:,} {compared}"
    if token_ids := found.get("token_ids"):
        yield "Reference", f"{token_ids:,} token ids compared"
    for kind in ("largest", "mean"):
        allowed = f" (up to {limit:.2g} is allowed)" if (limit := found[f"{kind}_tolerance"]) else ""
        yield title, f"{kind} difference {found[f'{kind}_difference']:.2g}{allowed}"
    yield from (("Warning", line) for line in (*found["reference_faults"], *found["warnings"]))
