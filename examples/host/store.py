"""Models as bytes in SQLite."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from guards import Refused

FORMAT_VERSION = 1
# The kinds of a model's files. Those of a quantized one are stored as "int8", whatever precision it came to have.
TRAINED, QUANTIZED, REPORT, TEST_REPORT = "trained", "int8", "report", "test_report"
_SCHEMA = f"""
BEGIN;
CREATE TABLE models (id INTEGER PRIMARY KEY AUTOINCREMENT, facts TEXT NOT NULL);
CREATE TABLE files (
    model INTEGER NOT NULL REFERENCES models ON DELETE CASCADE, kind TEXT, key TEXT, data BLOB NOT NULL,
    PRIMARY KEY (model, kind, key)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with self._transaction() as database:
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    database.executescript(_SCHEMA)
                (version,) = database.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise Refused(f"{path}: cannot be used ({error}). Give another --database.") from error
        if version != FORMAT_VERSION:
            raise Refused(f"{path}: was not written by this version of the host. Give another --database.")

    def add(self, facts: Mapping[str, Any], files: Mapping[str, bytes]) -> int:
        with self._transaction() as database:
            model = database.execute("INSERT INTO models (facts) VALUES (?)", [json.dumps(facts)]).lastrowid
            self._put(database, model, TRAINED, files)
        return model

    def extend(self, model: int, facts: Mapping[str, Any], kind: str, files: Mapping[str, bytes]) -> None:
        with self._transaction() as database:
            database.execute("UPDATE models SET facts = json_patch(facts, ?) WHERE id = ?", [json.dumps(facts), model])
            self._put(database, model, kind, files)

    def models(self) -> list[dict[str, Any]]:
        with self._transaction() as database:
            rows = database.execute("SELECT id, facts FROM models ORDER BY id DESC")
            return [json.loads(facts) | {"id": model} for model, facts in rows]

    def facts(self, model: int) -> dict[str, Any]:
        if found := next((facts for facts in self.models() if facts["id"] == model), None):
            return found
        raise Refused(f"There is no model {model}. Reload the page.", 404)

    def files(self, model: int, kind: str) -> dict[str, bytes]:
        with self._transaction() as database:
            return dict(database.execute("SELECT key, data FROM files WHERE model = ? AND kind = ?", [model, kind]))

    def delete(self, model: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM models WHERE id = ?", [model])

    @staticmethod
    def _put(database: sqlite3.Connection, model: int, kind: str, files: Mapping[str, bytes]) -> None:
        rows = [(model, kind, key, data) for key, data in files.items()]
        database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection for each use, so that any thread may call."""
        with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
            database.execute("PRAGMA foreign_keys = ON")
            yield database
