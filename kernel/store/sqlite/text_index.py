"""The text index on SQLite: an FTS5 table that keeps neither text nor offsets."""

from collections.abc import Sequence

from sqlalchemy import Connection, Integer, column, select, table

from ..text_index import Keep

_TERMS = table("search_terms", column("rowid", Integer), column("search_terms"))


class Index:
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

    def having(
        self, connection: Connection, term: str, owner: str | None, keep: Keep, limit: int
    ) -> Sequence[int]:
        query, id = f'"{term}_"*' if owner is None else f'"{term}_{owner}"', _TERMS.c.rowid
        found = select(id).where(_TERMS.c.search_terms.match(query), keep(id))
        return connection.scalars(found.order_by(id.desc()).limit(limit)).all()
