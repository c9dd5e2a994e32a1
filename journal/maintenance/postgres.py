"""The maintenance that is specific to PostgreSQL, which is mostly checking and repairing the schema."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

from psycopg import sql

from jalon.journal.location import locate
from jalon.journal.maintenance.base import Maintenance
from jalon.journal.maintenance.copy import copy_journal
from jalon.journal.maintenance.schema_check import Fault, changed, column_names, foreign_trigger, lost_columns, missing
from jalon.journal.postgres import schema
from jalon.journal.postgres.database import PostgresDatabase
from jalon.journal.sqlite.database import SqliteDatabase

_COLUMNS: Final = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'jalon'"
_INDEXES: Final = "SELECT indexname FROM pg_indexes WHERE schemaname = 'jalon'"
_REFUSAL: Final = "SELECT prosrc FROM pg_proc WHERE proname = 'refuse' AND pronamespace = 'jalon'::regnamespace"
_TRIGGERS: Final = """
    SELECT relname, tgname, CASE WHEN tgenabled IN ('O', 'A') THEN pg_get_triggerdef(pg_trigger.oid) END
    FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
    WHERE relnamespace = 'jalon'::regnamespace AND NOT tgisinternal
"""


class PostgresMaintenance(Maintenance):
    db: PostgresDatabase

    def table_names(self) -> set[str]:
        return schema.table_names(self.db.conn)

    def _schema_faults(self) -> list[Fault]:
        return [*self._table_faults(), *self._trigger_faults()]

    def _table_faults(self) -> Iterator[Fault]:
        tables, columns = self.table_names(), set(self.db.execute(_COLUMNS))
        for table in schema.TABLES:
            if table not in tables:
                yield missing("table", table, schema.create_table(table))
            elif lacking := {name for name in column_names(self._scratch, table) if (table, name) not in columns}:
                yield lost_columns(table, lacking)
        for index in schema.INDEXES.keys() - {name for (name,) in self.db.execute(_INDEXES)}:
            yield missing("index", index, schema.create_index(index))

    def _trigger_faults(self) -> Iterator[Fault]:
        if self.db.execute(_REFUSAL).fetchall() != [(schema.REFUSAL,)]:
            yield changed("function", "refuse", schema.CREATE_REFUSAL)
        present = {(table, name): definition for table, name, definition in self.db.execute(_TRIGGERS)}
        for (table, name), definition in present.items():
            drop = sql.SQL("DROP TRIGGER {} ON {}").format(sql.Identifier(name), sql.Identifier(table)).as_string()
            if (table, name) not in schema.TRIGGERS:
                yield foreign_trigger(name, drop)
            elif definition != schema.TRIGGERS[table, name]:
                yield changed("trigger", name, drop, schema.TRIGGERS[table, name])
        for table, name in schema.TRIGGERS.keys() - present.keys():
            yield missing("trigger", name, schema.TRIGGERS[table, name])

    def _repair(self, statement: str) -> None:
        self.db.conn.execute(statement)

    def delete_entries(self, run_ids: Sequence[str]) -> None:
        delete = super().delete_entries
        self.db.retry_during_outage(lambda: delete(run_ids))

    def shrink(self) -> int:
        """Delete what processes and batches left behind long ago. The server's own vacuum reuses the space."""
        self.write(self._forget_leftovers)
        return 0

    def _forget_leftovers(self) -> None:
        self.db.execute("DELETE FROM commits WHERE at < now() - interval '30 days'")
        self.db.execute("DELETE FROM offers WHERE until < now() - interval '1 day'")
        self.db.execute("DELETE FROM duties WHERE taken_at < now() - interval '1 day'")

    def _copy_to(self, draft: Path) -> int:
        def copy_all() -> int:
            with closing(SqliteDatabase.open(locate(draft))) as copy, self.reading():
                return copy_journal(self.db, copy, self.raise_if_cancelled)

        return self.db.retry_during_outage(copy_all)
