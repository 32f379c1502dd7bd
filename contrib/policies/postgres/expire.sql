-- Deletes, for good, the batches that ended before a moment. Run it as the owner:
--   psql URL -v before=2020-01-01T00:00Z -v schema=sanning_anchor -f expire.sql
-- Links stay, since an expired link would free its number. Writers wait until this commits, and
-- no other session ever sees the triggers disabled.
\set ON_ERROR_STOP on
begin;
set local search_path = :"schema";
set local time zone 'UTC';
alter table batches disable trigger write_once;
alter table mentions disable trigger write_once;
alter table records disable trigger write_once;

with expired as (
    delete from batches where interval_end < :'before' returning writer, batch
), unmentioned as (
    delete from mentions where (writer, batch) in (select * from expired)
)
delete from records where (writer, batch) in (select * from expired);

alter table batches enable always trigger write_once;
alter table mentions enable always trigger write_once;
alter table records enable always trigger write_once;
commit;
