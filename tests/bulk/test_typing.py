"""What a user's type checker sees, and what `import handrail` loads."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.once
SCRIPT = """
from typing import Any, assert_type

from pydantic import BaseModel

import handrail


class Ticket(BaseModel):
    topic: str


async def main(handler: handrail.EndpointHandler) -> None:
    assert_type(handler.map(["Hi"], schema=Ticket, max_new_tokens=9)[0].parsed, Ticket | None)
    assert_type(handler.map(["Hi"], schema={"type": "object"}), list[handrail.Result[Any]])
    assert_type(next(handler.imap(["Hi"])).text, str | None)
    assert_type(await handler.amap(["Hi"], schema=Ticket), list[handrail.Result[Ticket]])
    async for result in handler.aimap(["Hi"], schema=Ticket):
        assert_type(result.parsed, Ticket | None)
    async for piece in handler.astream({"inputs": "Hi"}):
        assert_type(piece, str)
    assert_type(handrail.evaluate(handler, [{"prompt": "Hi"}], schema=Ticket).accuracy, float | None)
    handrail.evaluate(handler, "test.csv", match="near")  # type: ignore[arg-type]
    handler.map(["Hi"], column=3)  # type: ignore[arg-type]
"""
IMPORTS = """
import sys
import handrail

assert not {"asyncio", "rich", "tqdm", "handrail.bulk.answers", "handrail.data"} & {*sys.modules}
with handrail.EndpointHandler(sys.argv[1], max_new_tokens=1) as handler:
    handler.map(["Hi"], progress=True)
    handrail.evaluate(handler, [{"prompt": "Hi", "completion": "Ho"}])
print(sorted({"pandas", "datasets", "pyarrow", "torch", "transformers"} & {*sys.modules}))
"""


def run(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_users_script_passes_strict_mypy(tmp_path):
    pytest.importorskip("mypy", reason="comes with the extra lint")
    (tmp_path / "script.py").write_text(SCRIPT)
    # Skipping the libraries that the public names do not mention saves time.
    skipped = ",".join(f"{name}.*" for name in ("torch", "transformers", "peft", "numpy", "huggingface_hub", "rich"))
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = True\n[mypy-{skipped}]\nfollow_imports = skip\n")
    assert run("-m", "mypy", "script.py", cwd=tmp_path).startswith("Success")


def test_no_heavy_library_is_imported(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run("-c", IMPORTS, folder) == "[]\n"
