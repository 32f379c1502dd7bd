"""A selection as SQL: for the batches in it, and for rows in it that have no batch."""

from typing import Any

from sanning_anchor import Selection
from sanning_anchor.plugins import MAX_SPAN_SECONDS
from sanning_anchor_backends.postgres.columns import as_text, selected

# Past this many, planning costs more than the spare batches that a store may yield.
_MAX_PREFIXES = 1000


def starts_with(column: str, parameter: str) -> str:
    """A range, which any index serves and in which "%" and "_" mean nothing."""
    return f"({column} >= %({parameter})s and {column} < %({parameter})s || chr(1114111))"


def _typed(text: str | None) -> str | None:
    """An argument may hold a lone surrogate, which no column does."""
    return as_text(text and text.encode(errors="replace").decode())


class Search:
    def __init__(self, schema: str, selection: Selection) -> None:
        self._schema = f'"{schema}"'
        runs = selection.runs if len(selection.runs) <= _MAX_PREFIXES else ()
        self._runs = {f"run{number}": _typed(run) for number, run in enumerate(runs)}
        self.parameters: dict[str, Any] = {
            "agent": _typed(selection.agent) or None,
            "case": _typed(selection.case) or None,
            "start": selection.start,
            "end": selection.end,
            **self._runs,
        }

    def _in_runs(self, column: str) -> str:
        return f"({' or '.join(starts_with(column, name) for name in self._runs)})"

    def _where(self, **conditions: str) -> str:
        """Those of the conditions whose parameter was given."""
        wanted = [sql for name, sql in conditions.items() if self.parameters.get(name) is not None]
        return " and ".join(wanted) or "true"

    def batches(self, has_labels: bool) -> str:
        """Starts with its key, to be paged in each writer's own order."""
        mentioned = f"(writer, batch) in (select writer, batch from {self._schema}.mentions where"
        where = self._where(
            agent="agent_id = %(agent)s",
            case=f"{mentioned} kind = 'case' and value = %(case)s)",
            run0=f"{mentioned} kind = 'run' and {self._in_runs('value')})",
            start="interval_end >= %(start)s",
            end="interval_start <= %(end)s and "
            f"interval_end <= %(end)s::timestamptz + interval '{MAX_SPAN_SECONDS} seconds'",
        )
        return f"""
            select writer, batch, {selected("interval_start")}, {selected("interval_end")},
                {"label" if has_labels else "null"}
            from {self._schema}.batches where {where}
        """

    def strays(self) -> str:
        where = self._where(
            agent="agent_id = %(agent)s",
            case="case_id = %(case)s",
            run0=self._in_runs("root_run_id"),
            start="signed_at >= %(start)s",
            end="signed_at <= %(end)s",
        )
        # A stray mention is of no period or agent, so only a search of everything has it.
        return f"""
            select * from (
                select distinct writer, batch, 'records' from {self._schema}.records where {where}
                union all
                select distinct writer, batch, 'mentions' from {self._schema}.mentions
                where {where == "true"}
            ) as held
            where not exists (
                select from {self._schema}.batches
                where (writer, batch) = (held.writer, held.batch))
        """
