-- Lets a role verify, query and copy the evidence, and change nothing. Run it as the owner:
--   psql URL -v role=trail_reader -v schema=sanning_anchor -f reader.sql
\set ON_ERROR_STOP on
begin;
set local search_path = :"schema";
grant usage on schema :"schema" to :"role";
grant select on sanning_migrations, batches, mentions, records, links to :"role";
commit;
