-- Signed bytes are bytea. Every other column repeats something in them, and verify compares it.
-- Text is in the "C" collation, which is the quickest and lets an index serve a prefix.

create table sanning_migrations (version integer primary key);

create table batches (
    writer text collate "C",
    batch bigint,
    agent_id text collate "C" not null,
    interval_start timestamptz not null,
    interval_end timestamptz not null,
    checkpoint bytea not null,
    signature bytea not null,
    batch_index bytea not null,
    contents bytea not null,
    primary key (writer, batch)
);
-- Already zstd. Out of line, so that only a query that names the column reads it.
alter table batches alter contents set storage external;
create index on batches (interval_end);
create index on batches (agent_id, interval_end);

-- The runs and cases in a batch's index, which include those of lost records.
create table mentions (
    writer text collate "C",
    batch bigint,
    kind text collate "C",
    value text collate "C",
    primary key (writer, batch, kind, value)
);
create index on mentions (kind, value);

-- No foreign key: it costs a lookup for each row, and verify reports a row without a batch.
create table records (
    writer text collate "C",
    batch bigint,
    position integer,
    event_id uuid,
    signed_at timestamptz,
    agent_id text collate "C",
    event_type text collate "C",
    case_id text collate "C",
    root_run_id text collate "C",
    run_id text collate "C",
    seq bigint,
    thread_id text collate "C",
    model text collate "C",
    tool text collate "C",
    envelope bytea not null,
    record bytea not null,
    primary key (writer, batch, position)
);
create index on records (signed_at);
create index on records (agent_id, signed_at);
create index on records (event_type);
create index on records (case_id) where case_id is not null;
create index on records (root_run_id) where root_run_id is not null;
create index on records (run_id) where run_id is not null;
create index on records (thread_id) where thread_id is not null;
create index on records (model) where model is not null;
create index on records (tool) where tool is not null;

create table links (
    chain text collate "C",
    number bigint,
    data bytea not null,
    primary key (chain, number)
);

create function refuse_change() returns trigger language plpgsql as $$
begin
    raise exception '%.% is write-once: % is refused', tg_table_schema, tg_table_name, tg_op
        using errcode = 'insufficient_privilege';
end $$;

do $$
declare
    name text;
begin
    foreach name in array '{sanning_migrations,batches,mentions,records,links}'::text[] loop
        execute format(
            'create trigger write_once before update or delete or truncate on %I '
            'for each statement execute function refuse_change()', name);
        -- "Always" holds under session_replication_role = replica too.
        execute format('alter table %I enable always trigger write_once', name);
    end loop;
end $$;
