"""The text index on PostgreSQL: our own terms as the lexemes of a tsvector, under GIN."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Connection, Select, cast, column, select, table
from sqlalchemy.dialects.postgresql import TSQUERY

from ..derived import Keep

_TERMS = table("search_terms", column("id", BigInteger), column("terms"))
# A tsvector holds at most 1 MB, so a long text takes several rows.
_TERMS_A_ROW = 2000


class PostgresTextIndex:
    def reset(self, connection: Connection) -> None:
        connection.exec_driver_sql("DROP TABLE IF EXISTS search_terms")
        connection.exec_driver_sql(
            "CREATE TABLE search_terms (id bigint NOT NULL, terms tsvector NOT NULL)"
        )
        # Every search reads the whole pending list, whoever's entries are in it.
        connection.exec_driver_sql(
            "CREATE INDEX ON search_terms USING gin (terms) WITH (gin_pending_list_limit = 256)"
        )

    def add(self, connection: Connection, entries: Sequence[tuple[int, str, list[str]]]) -> None:
        rows = [
            (id, " ".join(f"{term}_{owner}" for term in terms[start : start + _TERMS_A_ROW]))
            for id, owner, terms in entries
            for start in range(0, len(terms), _TERMS_A_ROW)
        ]
        connection.exec_driver_sql(
            "INSERT INTO search_terms SELECT id, array_to_tsvector(string_to_array(terms, ' ')) "
            "FROM unnest(%s::bigint[], %s::text[]) AS entry (id, terms)",
            ([id for id, _ in rows], [terms for _, terms in rows]),
        )

    def retain(self, connection: Connection, ids: Select[Any]) -> None:
        # NOT IN would take quadratic time once the ids outgrow the server's working memory.
        kept = ids.where(ids.selected_columns[0] == _TERMS.c.id)
        connection.execute(_TERMS.delete().where(~kept.exists()))

    def having(
        self, connection: Connection, term: str, owner: str | None, keep: Keep, limit: int
    ) -> Sequence[int]:
        # The planner takes one owner's term for a fixed share of the table, and so as the table
        # grows it would scan all of it, or start workers or a compiler for a handful of rows.
        connection.exec_driver_sql(
            "SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true), "
            "set_config('max_parallel_workers_per_gather', '0', true)"
        )
        query, id = f"'{term}_':*" if owner is None else f"'{term}_{owner}'", _TERMS.c.id
        found = select(id).where(_TERMS.c.terms.op("@@")(cast(query, TSQUERY)))
        newest = found.order_by(id.desc()).offset(0).subquery()
        return connection.scalars(select(newest).where(keep(newest.c.id)).limit(limit)).all()
