"""The text index on SQLite: an FTS5 table that keeps neither text nor offsets."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Integer, Select, column, func, select, table

from ..derived import Keep

_TERMS = table("search_terms", column("rowid", Integer), column("terms"), column("search_terms"))
_OLD = table("old_entries", column("doc"), column("term"))


class SQLiteTextIndex:
    def reset(self, connection: Connection) -> None:
        connection.exec_driver_sql("DROP TABLE IF EXISTS search_terms")
        connection.exec_driver_sql(
            "CREATE VIRTUAL TABLE search_terms USING fts5"
            "(terms, content='', detail=none, columnsize=0, tokenize=\"ascii tokenchars '_'\")"
        )

    def add(self, connection: Connection, entries: Sequence[tuple[int, str, list[str]]]) -> None:
        connection.exec_driver_sql(
            "INSERT INTO search_terms (rowid, terms) VALUES (?, ?)",
            [(id, f"_{owner} ".join([*terms, ""])) for id, owner, terms in entries],
        )

    def retain(self, connection: Connection, ids: Select[Any]) -> None:
        # FTS5 deletes a term by writing it once more, with a mark that can outlast a merge.
        # So what stays is copied to a new table.
        connection.exec_driver_sql("ALTER TABLE search_terms RENAME TO old_terms")
        connection.exec_driver_sql(
            "CREATE VIRTUAL TABLE old_entries USING fts5vocab(old_terms, instance)"
        )
        self.reset(connection)
        kept = select(_OLD.c.doc, func.group_concat(_OLD.c.term, " ")).group_by(_OLD.c.doc)
        connection.execute(
            _TERMS.insert().from_select(["rowid", "terms"], kept.having(_OLD.c.doc.in_(ids)))
        )
        connection.exec_driver_sql("DROP TABLE old_entries")
        connection.exec_driver_sql("DROP TABLE old_terms")

    def having(
        self, connection: Connection, term: str, owner: str | None, keep: Keep, limit: int
    ) -> Sequence[int]:
        query, id = f'"{term}_"*' if owner is None else f'"{term}_{owner}"', _TERMS.c.rowid
        found = select(id).where(_TERMS.c.search_terms.match(query), keep(id))
        return connection.scalars(found.order_by(id.desc()).limit(limit)).all()
