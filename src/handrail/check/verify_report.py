"""The verdict of `check --verify`, as text for a bug report."""

from collections.abc import Iterator

from handrail.check.report import Report
from handrail.service.bug_report import bug_report


def verify_report(report: Report) -> str:
    """Return the verdict with what it was reached on. A fault's words are left out, as they may quote the user's."""
    found = report.verification
    plan = found["plan"] if found else None if report.not_generated else report.plan
    family = report.model["family"] if report.model else None
    return bug_report("handrail check --verify", family, plan, _verdict(report))


def _verdict(report: Report) -> Iterator[str]:
    if not (found := report.verification):
        yield "Verdict: not verified, as a fault came before the comparison"
        return
    yield f"Verdict: {'agrees with' if found['agrees'] else 'differs from'} the reference ({found['reference']})"
    yield f"Compared: {found['logprobs']:,} scores, after prompts of up to {max(found['prompt_tokens']):,} tokens"
    for kind in ("largest", "mean"):
        allowed = f"up to {limit:.2g} is allowed" if (limit := found[f"{kind}_tolerance"]) else "no limit"
        yield f"{kind.capitalize()} difference: {found[f'{kind}_difference']:.2g} ({allowed})"
    yield "Token ids: differ" if found["token_difference"] else f"Token ids: {found['token_ids']:,} agree"
    if found["reference_faults"]:
        yield "The reference did not load the files in full."
    if found["agrees"] and report.fault:
        yield "The check found another fault."
