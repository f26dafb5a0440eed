"""The bundle's lines in requirements.txt, among the user's own."""

import re
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from handrail.deploy.container import PINS
from handrail.deploy.errors import BundleError

FILE = "requirements.txt"
# What the hosts lack. None of these depends on anything that a host pins. They are installed afresh at every start,
# so each has a ceiling: a new release must not take a running endpoint down.
NEEDED = (
    "json-with-comments>=1.3,<2",
    "llguidance>=1.9,<2",
    "llvmlite>=0.45,<0.51",
    "prometheus-client>=0.20,<1",
    "pydantic>=2.8,<3",
    "pydantic-settings>=2.7,<3",
)
# A later release may ask for a newer torch, and pip would fetch it.
BITSANDBYTES = "bitsandbytes>=0.45,<0.51"

_OPEN, _CLOSE = "# Handrail's lines. `handrail bundle` rewrites them, so put yours outside.", "# End of Handrail's."
_BLOCK = re.compile(rf"^{re.escape(_OPEN)}\n(.*?)^{re.escape(_CLOSE)}$\n?", re.DOTALL | re.MULTILINE)
_NAME = r"[A-Za-z0-9][\w.-]*"


def merge(text: str, bitsandbytes: bool) -> str:
    """`text` with our block brought up to date. Lines of the user's that strayed into it are moved out."""
    found = _BLOCK.search(text)
    ours = {_name(line) for line in (*NEEDED, BITSANDBYTES)}
    inside = found[1].splitlines() if found else []
    own = _BLOCK.sub("", text).splitlines() + [line for line in inside if _name(line) not in ours]
    # Once added it stays: an earlier run may have planned for smaller hardware.
    bitsandbytes |= any(_name(line) == "bitsandbytes" for line in inside)
    theirs = [parsed for line in own if (parsed := _parse(line))]
    lines = [line for line in (*NEEDED, *[BITSANDBYTES] * bitsandbytes) if not _is_covered(Requirement(line), theirs)]
    return "".join(f"{line}\n" for line in (*own, _OPEN, *lines, _CLOSE))


def hazards(text: str) -> Iterator[str]:
    """The user's own lines are kept, even those that would break the endpoint."""
    for line in text.splitlines():
        name, parsed = _name(line), _parse(line)
        has = PINS.get(name) or ("0.999" if name == "starlette" else None)
        if name == "handrail":
            yield f"{FILE} asks for handrail, which is on no index and is in the bundle already. Remove that line."
        elif has and (parsed.url or has not in parsed.specifier if parsed else "git+" in line):
            version = PINS.get(name, "below 1")
            yield f"`{line.strip()}` in {FILE} would replace the default container's {name} {version}. Remove it."
    if "--hash" in text:
        yield f"{FILE} has hashes, so pip will demand them of Handrail's lines too. Add them, or remove the others."


def _is_covered(ours: Requirement, theirs: list[Requirement]) -> bool:
    """Whether a line of the user's takes the place of ours. Raises if no version could satisfy both."""
    same = [one for one in theirs if canonicalize_name(one.name) == ours.name]
    for one in same:
        if not _admits_any(one.specifier & ours.specifier):
            raise BundleError(f"{FILE} has `{one}`, and Handrail needs `{ours}`. Change or remove that line.")
    # The container comes with an older llvmlite, which a loose line would leave in place.
    return bool(same) and ours.name != "llvmlite"


def _admits_any(specifier: SpecifierSet) -> bool:
    """If a range holds any version, it holds one of its own bounds or one just above."""
    bounds = [found[0] for clause in specifier if (found := re.match(r"\d+(\.\d+)*", clause.version))]
    exact = [clause.version for clause in specifier if clause.operator == "==" and "*" not in clause.version]
    return any(specifier.contains(v, prereleases=True) for v in (*exact, *bounds, *(f"{b}.0.0.1" for b in bounds)))


def _parse(line: str) -> Requirement | None:
    """None for comments, options and bare addresses, and for lines that apply to some machines only."""
    try:
        parsed = Requirement(re.split(r"(?:^|\s)#|\s--|\\$", line)[0].strip())
    except InvalidRequirement:
        return None
    return None if parsed.marker else parsed


def _name(line: str) -> str:
    found = re.match(rf"\s*(?:-e\s+)?git\+\S*?/({_NAME}?)(?:\.git)?(?:[@#]\S*)?(?:\s|$)|\s*({_NAME})", line)
    return canonicalize_name(found[1] or found[2]) if found else ""
