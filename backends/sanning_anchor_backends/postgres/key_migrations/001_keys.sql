-- The functions run with the caller's own rights.

create table sanning_key_migrations (version integer primary key);

create table keys (
    name text collate "C" primary key,
    key bytea not null
);

-- After a failover a writer sends its recent keys again. That must not bring back an erased one.
create table deleted_keys (name_hash bytea primary key);

-- The commit waits for the disk and for any synchronous standby, and warns if that wait is cut short.
create function commit_keys_durably() returns void language plpgsql as $$
begin
    if current_setting('synchronous_commit') in ('off', 'local') then
        set local synchronous_commit = on;
    end if;
    set local client_min_messages = warning;
    -- A commit that wrote nothing waits for nobody, though a retry may find a change that no standby
    -- has yet. So every call writes, if only an insert that is undone.
    begin
        insert into keys values ('/' || pg_backend_pid(), '');
        raise no_data_found;
    exception when no_data_found then
    end;
end $$;

-- True if it added the key.
create function put_key(name text, key bytea)
returns boolean language plpgsql set search_path from current as $$
begin
    perform commit_keys_durably();
    if exists (select from deleted_keys where name_hash = sha256(convert_to(name, 'UTF8'))) then
        return false;
    end if;
    insert into keys values (name, key) on conflict do nothing;
    return found;
end $$;

-- True if it deleted a key.
create function delete_key(name text)
returns boolean language plpgsql set search_path from current as $$
begin
    perform commit_keys_durably();
    insert into deleted_keys values (sha256(convert_to(name, 'UTF8'))) on conflict do nothing;
    delete from keys where keys.name = delete_key.name;
    return found;
end $$;
