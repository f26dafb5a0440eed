import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from handrail.core.errors import HandrailError
from handrail.deploy.container import BITSANDBYTES, NEEDED, PINS, merge_requirements, requirement_warnings

LINES = [
    "einops",
    "# note",
    "",
    "-r more.txt",
    "Pydantic==2.9.0  # mine",
    "bitsandbytes",
    "git+https://a.example/b.git",
]
IN_BOTH_HOSTS = {*PINS, "accelerate", "jinja2", "numpy", "packaging", "protobuf", "psutil", "pyyaml", "safetensors"}
IN_BOTH_HOSTS |= {"pillow", "regex", "sentencepiece", "starlette", "tokenizers", "tqdm", "typing-extensions", "uvicorn"}
FOR_COMMANDS = {"chardet", "ijson", "rich", "tomlkit", "typer"}


def name_of(line):
    return canonicalize_name(Requirement(line).name)


def test_every_dependency_of_the_project_is_accounted_for():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["dependencies"]
    lacking = [line for line in declared if name_of(line) not in IN_BOTH_HOSTS | FOR_COMMANDS]
    assert [line.partition(",")[0] for line in lacking] == [line.partition(",")[0] for line in NEEDED]


def test_nothing_added_depends_on_what_the_hosts_pin():
    names = [name_of(line) for line in NEEDED]
    for name in names:
        found = map(Requirement, requires(name) or ())
        names += {canonicalize_name(one.name) for one in found if not one.marker or one.marker.evaluate()} - {*names}
    assert {"pydantic-core", "python-dotenv"} <= {*names}
    assert not {*PINS, "starlette"} & {*names}


@given(st.lists(st.sampled_from(LINES)), st.booleans())
def test_the_users_lines_stay_and_a_second_merge_changes_nothing(lines, bitsandbytes):
    merged = merge_requirements("".join(f"{line}\n" for line in lines), bitsandbytes)
    assert merged.splitlines()[: len(lines)] == lines
    assert merge_requirements(merged, False) == merged
    assert (BITSANDBYTES in merged) == (bitsandbytes and "bitsandbytes" not in lines)
    assert ("pydantic>=" in merged) == (LINES[4] not in lines)


def test_an_older_block_is_renewed_and_a_stray_line_in_it_kept():
    older = merge_requirements("einops", False).replace(NEEDED[1], "llguidance>=0.7\nscipy")
    assert merge_requirements(older, False) == merge_requirements("einops\nscipy", False)


@pytest.mark.parametrize("line", ["pydantic==1.10.2", "pydantic<2.7", "llvmlite~=0.44.0", "bitsandbytes==0.41.*"])
def test_a_line_that_rules_ours_out_is_refused(line):
    with pytest.raises(HandrailError, match="Change or remove"):
        merge_requirements(line, True)


@pytest.mark.parametrize("line", ["pydantic>2.8", "pydantic!=2.8", "bitsandbytes==0.46.*", "pydantic<2; os_name=='nt'"])
def test_a_line_that_leaves_room_is_not(line):
    assert merge_requirements(line, True).startswith(line)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("transformers>=4.40", 0),
        ("torch", 0),
        ("torchvision==0.1", 0),
        ("transformers[torch]>=5", 1),
        ("Huggingface_Hub==0.20.0  # old", 1),
        ("starlette>=1", 1),
        ("git+https://a.example/b/transformers.git@main", 1),
        ("handrail", 1),
        ("einops==0.8 --hash=sha256:00", 1),
    ],
)
def test_a_line_that_would_break_the_endpoint_is_pointed_out(line, count):
    assert len(list(requirement_warnings(merge_requirements(line, True)))) == count
