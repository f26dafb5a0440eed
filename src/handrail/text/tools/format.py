from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are JSON objects with a name and arguments: `start`, an object, (`link`, an object)..., `end`.

    These are spelt as the model's template spells them. A reply may differ from that in whitespace.
    """

    marker: str  # announces calls; often a token of its own
    start: str  # empty if calls may open a reply unannounced
    link: str
    end: str
    arguments_key: str
    signature: str  # shows that a template writes this format
