"""Keeps the best reply to each prompt, on disk, and writes the rows that are left."""

import json
import os
import sqlite3
import tempfile
from collections import Counter
from enum import IntEnum
from pathlib import Path

import xxhash

from handrail.capture.records import json_line
from handrail.core.json_values import Json
from handrail.core.prompt import Message

_TABLES = """
CREATE TABLE rows (prompt, reply, trust, row);
CREATE TABLE wrong (prompt, reply, PRIMARY KEY (prompt, reply) ON CONFLICT IGNORE);
"""
# TRL needs these columns in every row if one row has them.
_OPTIONAL: Json = {"tools": "[]", "chat_template_kwargs": {}}


class Trust(IntEnum):
    """Where a reply comes from. Of the replies to one prompt, only the most trusted kind is kept."""

    UNRATED = 0
    GOOD = 1
    ADDED = 2
    CORRECTED = 3


# Earlier training rows may give one prompt several replies on purpose. Of captured ones, the last counts.
_BEST = f"""
SELECT trust, row FROM rows WHERE rowid IN (
    SELECT max(id)
    FROM (SELECT rowid AS id, prompt, reply, trust, max(trust) OVER (PARTITION BY prompt) AS best FROM rows)
    WHERE trust = best GROUP BY prompt, CASE trust WHEN {Trust.ADDED:d} THEN reply END
) ORDER BY rowid
"""
_DELETE_WRONG = f"DELETE FROM rows WHERE trust < {Trust.ADDED:d} AND (prompt, reply) IN (SELECT * FROM wrong)"


def digest(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))


class RowStore:
    """Rows by their served prompt, in a temporary database. Its methods raise OSError or `sqlite3.Error`."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)
        self._columns: Json = {}
        self.count = 0

    def add(self, prompt: str, reply: Message, trust: Trust, row: Json) -> None:
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", (*_key(prompt, reply), int(trust), json.dumps(row)))
        self._columns |= {name: empty for name, empty in _OPTIONAL.items() if name in row}
        self.count += 1

    def add_wrong(self, prompt: str, reply: Message) -> None:
        """Note a reply that was rated bad. Other callers may have got the same, and not rated it so."""
        self._db.execute("INSERT INTO wrong VALUES (?, ?)", _key(prompt, reply))

    def delete_wrong(self) -> int:
        """Delete the model's own replies that some caller has rated bad, and return how many there were."""
        self.count -= (deleted := self._db.execute(_DELETE_WRONG).rowcount)
        return deleted

    def write(self, out: Path) -> Counter[Trust]:
        """Write the best rows to a file that only its owner can read, whole or not at all, and count them."""
        counts = Counter[Trust]()
        descriptor, draft = tempfile.mkstemp(prefix=f".{out.name}.", dir=out.parent)
        try:
            with os.fdopen(descriptor, "wb") as stream:
                for trust, text in self._db.execute(_BEST):
                    row = json.loads(text)
                    stream.write(json_line(row | self._columns | row))
                    counts[Trust(trust)] += 1
            Path(draft).replace(out)
        finally:
            Path(draft).unlink(missing_ok=True)
        return counts

    def close(self) -> None:
        self._db.close()


def _key(prompt: str, reply: Message) -> tuple[bytes, bytes]:
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    return digest(prompt), digest(json.dumps([reply["content"], calls]))
