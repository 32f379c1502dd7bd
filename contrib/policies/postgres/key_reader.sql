-- Lets a role read keys, and so open contents. Run it as the owner:
--   psql URL -v role=key_reader -v schema=keys -f key_reader.sql
\set ON_ERROR_STOP on
begin;
set local search_path = :"schema";
grant usage on schema :"schema" to :"role";
grant select on sanning_key_migrations to :"role";
grant select on keys to :"role";
commit;
