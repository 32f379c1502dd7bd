-- Lets a role add evidence and read it back, and nothing else. Run it as the owner:
--   psql URL -v role=trail_writer -v schema=sanning_anchor -f writer.sql
\set ON_ERROR_STOP on
begin;
set local search_path = :"schema";
grant usage on schema :"schema" to :"role";
grant select on sanning_migrations to :"role";
-- A retry reads what is there, to tell its own earlier write from another's.
grant insert, select on batches, mentions, records, links to :"role";
grant execute on function
    append_batch(text, bigint, text, timestamptz, timestamptz,
                 text, bytea, bytea, bytea, bytea, jsonb, jsonb, bytea[], bytea[]),
    place_link, commit_durably, await_earlier_commits
    to :"role";
-- What writers of release 0.1 call.
grant execute on function
    append_batch(text, bigint, text, timestamptz, timestamptz,
                 bytea, bytea, bytea, bytea, jsonb, jsonb, bytea[], bytea[]),
    create_link
    to :"role";
commit;
