import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import LoadError
from handrail.repo.folder import read_json
from tests.support.uploads import POINTER

pytestmark = pytest.mark.once

TEXTS = st.text(st.sampled_from('a"\\/*,}] \né😀'), max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=6
)


@given(
    value=st.dictionaries(TEXTS, VALUES, min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    edited=st.booleans(),
)
def test_json_reads_the_same_however_it_was_saved(tmp_path, value, encoding, newline, edited):
    text = json.dumps(value, indent=1, ensure_ascii=False)
    if edited:
        text = f'// "mine"\n{text[:-1]}, /* one, more */\n}}'
    (tmp_path / "a.json").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_json(tmp_path / "a.json") == value


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b'{\n"a": 1\n"b": 2}', "line 3"),
        (b"[1]", "one object"),
        (b'{\n"a": "caf\xe9"}', r"not UTF-8 text \(line 2\)"),
        (POINTER.encode(), "LFS pointer"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_by_name(tmp_path, data, cause):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(LoadError, match=f"a.json.*{cause}"):
        read_json(tmp_path / "a.json")


def test_a_broken_link_is_named(tmp_path):
    (tmp_path / "a.json").symlink_to("../../blobs/gone")
    with pytest.raises(LoadError, match="link to a file that is not there"):
        read_json(tmp_path / "a.json")
