-- The relay gives each of YugabyteDB's own settings a dot.
DO $$ BEGIN
    EXECUTE format('ALTER DATABASE %1$I SET yb.read_from_followers = off;
        ALTER DATABASE %1$I SET yb.disable_transactional_writes = off;
        ALTER DATABASE %1$I SET yb.enable_upsert_mode = off', current_database());
END $$;

ALTER FUNCTION pg_catalog.pg_sequence_last_value RENAME TO lab_hidden_sequence_last_value;
CREATE FUNCTION pg_catalog.pg_sequence_last_value(regclass) RETURNS bigint LANGUAGE sql
AS 'SELECT NULL::bigint';

CREATE FUNCTION pg_catalog.yb_servers() RETURNS TABLE (host text, port bigint, node_type text)
STABLE LANGUAGE sql AS $$ SELECT host(inet_server_addr()), inet_server_port()::bigint, 'primary' $$;

CREATE SCHEMA yb_lab;
GRANT USAGE ON SCHEMA yb_lab TO PUBLIC;

CREATE FUNCTION yb_lab.is_follower_read() RETURNS boolean STABLE LANGUAGE sql AS $$
    SELECT current_setting('yb.read_from_followers')::boolean
        AND current_setting('transaction_read_only')::boolean $$;
-- It stands for the engine's own work, which no catalog shows.
COMMENT ON FUNCTION yb_lab.is_follower_read IS 'pgretry:plain';
