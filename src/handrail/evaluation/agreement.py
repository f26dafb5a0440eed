"""How often two models give the same reply. This needs no labels, and does not say which of them is better."""

from collections import Counter
from collections.abc import Iterator, Sequence

from handrail.core.json_values import Json
from handrail.evaluation.examples import Example
from handrail.evaluation.matching import Rule
from handrail.evaluation.statistics import wilson_interval
from handrail.evaluation.trial import Answer

MAX_FIELDS = 200


def agreement(examples: Sequence[Example], ours: Sequence[Answer], theirs: Sequence[Answer], rule: Rule) -> Json:
    """Return how often two models agree on the rows that both answered, and which rows and fields differ."""
    rows = zip(examples, ours, theirs, strict=True)
    pairs = {each.number: (a, b) for each, a, b in rows if not (a.error or b.error)}
    changed = [number for number, (a, b) in pairs.items() if not _agree(a, b, rule)]
    fields: dict[str, list[int]] = {}
    for number in changed:
        a, b = (rule.structure(answer.text) for answer in pairs[number])
        if isinstance(a, dict) and isinstance(b, dict):
            for name in dict.fromkeys(_changed_fields(a, b, rule)):
                fields.setdefault(name, []).append(number)
    commonest = Counter({name: len(numbers) for name, numbers in fields.items()}).most_common(MAX_FIELDS)
    same = len(pairs) - len(changed)
    return {
        "rows": len(pairs),
        "agreement": same / len(pairs) if pairs else None,
        "agreement_interval": wilson_interval(same, len(pairs)) if pairs else None,
        "changed": changed,
        "changed_fields": {name: fields[name] for name, _ in commonest},
    }


def _agree(a: Answer, b: Answer, rule: Rule) -> bool:
    """Return whether each reply would be right if the other were the expected one."""
    if a.is_call != b.is_call:
        return False
    structures = rule.structure(a.text), rule.structure(b.text)
    if None not in structures:
        return rule.same(*structures)
    return rule.matches(a.text, b.text) and rule.matches(b.text, a.text)


def _changed_fields(a: Json, b: Json, rule: Rule) -> Iterator[str]:
    """Yield the dotted path of each field that differs, or that only one of the two objects has."""
    for got, wanted in ((a, b), (b, a)):
        yield from (name for name, is_same in rule.fields(got, wanted) if not is_same)
