-- Format 2. Writers of release 0.1 that are running go on with their own append_batch.

-- Null for a batch of format 1.
alter table batches add column label text collate "C";

-- The commit waits for the disk and for any synchronous standby, and warns if that wait is cut short.
create or replace function commit_durably() returns void language plpgsql as $$
begin
    if current_setting('synchronous_commit') in ('off', 'local') then
        set local synchronous_commit = on;
    end if;
    set local client_min_messages = warning;
end $$;

-- A retry may find a row that no standby has yet, and a commit that wrote nothing waits for nobody.
-- An insert that is undone makes this commit wait, and so covers every commit before it.
create function await_earlier_commits() returns void language plpgsql as $$
begin
    insert into links values ('', -pg_backend_pid(), '');
    raise no_data_found;
exception when no_data_found then
end $$;

-- False if there is a batch of that name already.
create function append_batch(
    writer text, batch bigint, agent_id text, interval_start timestamptz, interval_end timestamptz,
    label text, checkpoint bytea, signature bytea, batch_index bytea, contents bytea,
    mentioned jsonb, promoted jsonb, envelopes bytea[], records bytea[]
) returns boolean language plpgsql set search_path from current as $$
begin
    perform commit_durably();
    insert into batches
    values (writer, batch, agent_id, interval_start, interval_end,
            checkpoint, signature, batch_index, contents, label)
    on conflict do nothing;
    if not found then
        perform await_earlier_commits();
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

-- True if it added the link, false if the place held these bytes already, null if it holds others.
create function place_link(chain text, number bigint, data bytea)
returns boolean language plpgsql set search_path from current as $$
begin
    perform commit_durably();
    insert into links values (chain, number, data) on conflict do nothing;
    if found then
        return true;
    end if;
    perform from links
    where (links.chain, links.number, links.data)
        = (place_link.chain, place_link.number, place_link.data);
    if not found then
        return null;
    end if;
    perform await_earlier_commits();
    return false;
end $$;
