-- A write is one call: one round trip and one transaction, with plans that the server keeps even
-- behind pgbouncer. The functions run with the caller's own rights.

-- Leaves a stricter setting, such as remote_apply, as it is.
create function commit_durably() returns void language plpgsql as $$
begin
    if current_setting('synchronous_commit') = 'off' then
        set local synchronous_commit = on;
    end if;
end $$;

-- False if there is a batch of that name already.
create function append_batch(
    writer text, batch bigint, agent_id text, interval_start timestamptz, interval_end timestamptz,
    checkpoint bytea, signature bytea, batch_index bytea, contents bytea,
    mentioned jsonb, promoted jsonb, envelopes bytea[], records bytea[]
) returns boolean language plpgsql set search_path from current as $$
begin
    perform commit_durably();
    insert into batches
    values (writer, batch, agent_id, interval_start, interval_end,
            checkpoint, signature, batch_index, contents)
    on conflict do nothing;
    if not found then
        return false;
    end if;

    insert into mentions
    select writer, batch, pair ->> 0, pair ->> 1 from jsonb_array_elements(mentioned) as pair;

    insert into records
    select writer, batch, place - 1, (cells ->> 0)::uuid, (cells ->> 1)::timestamptz,
           cells ->> 2, cells ->> 3, cells ->> 4, cells ->> 5, cells ->> 6, (cells ->> 7)::bigint,
           cells ->> 8, cells ->> 9, cells ->> 10, envelope, record
    from rows from (jsonb_array_elements(promoted), unnest(envelopes), unnest(records))
        with ordinality as given (cells, envelope, record, place);
    return true;
end $$;

-- True if the place holds these bytes afterwards.
create function create_link(chain text, number bigint, data bytea)
returns boolean language plpgsql set search_path from current as $$
begin
    perform commit_durably();
    insert into links values (chain, number, data) on conflict do nothing;
    return found or exists (
        select from links
        where (links.chain, links.number, links.data)
            = (create_link.chain, create_link.number, create_link.data));
end $$;
