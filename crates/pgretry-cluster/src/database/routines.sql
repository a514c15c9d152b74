-- pgretry's own. It runs with each commit, so it qualifies its names and spares a SET clause.
CREATE OR REPLACE FUNCTION "pgretry".mark_token(
    expiry bigint, attempt pg_catalog.uuid, meant_for pg_catalog.uuid, ledger pg_catalog.oid, wait boolean
) RETURNS pg_catalog.void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT wait THEN
        LOCK "pgretry".commit_ledger IN ROW EXCLUSIVE MODE NOWAIT;
        LOCK "pgretry".installation IN ACCESS SHARE MODE NOWAIT;
    END IF;
    INSERT INTO "pgretry".commit_ledger SELECT expiry, attempt, true FROM "pgretry".installation
    WHERE only_row AND id OPERATOR(pg_catalog.=) meant_for
        AND '"pgretry".commit_ledger'::pg_catalog.regclass OPERATOR(pg_catalog.=) ledger;
    IF NOT FOUND THEN
        RAISE USING ERRCODE = '22P02', MESSAGE = 'pgretry_ledger_replaced';
    -- The expiry is checked after the insert, which may have waited while its fence was pruned.
    ELSIF pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) OPERATOR(pg_catalog.>=) expiry
        OR NOT :is_default_durability
    THEN
        PERFORM "pgretry".finish_marker(expiry, attempt);
    END IF;
END $$;

-- pgretry's own. As it is IMMUTABLE, a marker calls it when it is planned, and not for each commit.
CREATE OR REPLACE FUNCTION "pgretry".installation_id(wait boolean)
RETURNS pg_catalog.uuid LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
BEGIN
    IF NOT wait THEN
        PERFORM set_config('lock_timeout', '1ms', true);
    END IF;
    RETURN (SELECT id FROM "pgretry".installation WHERE only_row);
END $$;

-- pgretry's own. A marker calls it if its token has expired, or its durability may be unusual.
CREATE OR REPLACE FUNCTION "pgretry".finish_marker(expiry bigint, attempt pg_catalog.uuid)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    asked integer := :current_durability;
BEGIN
    IF pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) OPERATOR(pg_catalog.>=) expiry THEN
        RAISE USING ERRCODE = '22P02', MESSAGE = 'pgretry_token_expired';
    END IF;
    -- A second row tells the fence that this commit waits for no standby, or for their replay.
    IF asked OPERATOR(pg_catalog.<>) 0 THEN
        INSERT INTO "pgretry".commit_ledger VALUES (expiry OPERATOR(pg_catalog.+) asked, attempt, true);
    END IF;
    RETURN true;
END $$;

-- pgretry's own. It claims a key for the library, and gives NULL if another call has it.
CREATE OR REPLACE FUNCTION "pgretry".take_claim(
    claimed pg_catalog.text, within pg_catalog.text, request pg_catalog.text, caller pg_catalog.text,
    spread pg_catalog.text, seconds pg_catalog.text, millis pg_catalog.text
) RETURNS pg_catalog.text LANGUAGE plpgsql AS $$
DECLARE
    own_timeout pg_catalog.text := pg_catalog.current_setting('lock_timeout');
BEGIN
    INSERT INTO "pgretry".idempotency_keys :key_columns SELECT :claim_values
    -- The limit is set this late so that it is on the wait for the key, and not for the table.
    WHERE pg_catalog.set_config('lock_timeout', millis, true) IS NOT NULL
    ON CONFLICT (key, scope) DO NOTHING;
    RETURN CASE WHEN FOUND THEN pg_catalog.set_config('lock_timeout', own_timeout, true) END;
END $$;

-- pgretry's own. It stores the library's result, and gives the installation's id. It gives NULL if
-- another call has the key.
CREATE OR REPLACE FUNCTION "pgretry".fill_claim(
    claimed pg_catalog.text, within pg_catalog.text, request pg_catalog.text, caller pg_catalog.text,
    spread pg_catalog.text, seconds pg_catalog.text, stored pg_catalog.text, secret pg_catalog.text
) RETURNS pg_catalog.text LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO "pgretry".idempotency_keys AS k :key_columns VALUES (:claim_values)
    :fill_on_conflict;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    RETURN pg_catalog.concat((SELECT id FROM "pgretry".installation WHERE only_row));
END $$;

-- pgretry's own. It gives the installation's id.
CREATE OR REPLACE FUNCTION "pgretry".check_key(key pg_catalog.text, scope pg_catalog.text)
RETURNS pg_catalog.uuid LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    installed uuid;
BEGIN
    IF (octet_length(convert_to(key, 'UTF8')) BETWEEN 1 AND 1024) IS NOT TRUE THEN
        RAISE 'an idempotency key must have 1 to 1,024 bytes' USING ERRCODE = '22023';
    ELSIF (octet_length(convert_to(scope, 'UTF8')) <= 256) IS NOT TRUE THEN
        RAISE 'a scope must have 0 to 256 bytes, and not be NULL' USING ERRCODE = '22023';
    ELSIF current_setting('bdr.local_node_id', true) <> '' THEN
        RAISE 'these routines are not for PGD, where two nodes can commit the same key'
        USING ERRCODE = '0A000';
    END IF;
    SELECT id INTO installed FROM "pgretry".installation WHERE only_row AND version <= 2;
    IF NOT FOUND THEN
        RAISE 'the tables do not have format 2; run pgretry ledger install' USING ERRCODE = '55000';
    END IF;
    RETURN installed;
END $$;

-- Call it first in a transaction. The state is claimed, replayed, mismatch or incomplete.
CREATE OR REPLACE FUNCTION "pgretry".claim_key(
    key pg_catalog.text, scope pg_catalog.text DEFAULT '', fingerprint pg_catalog.text DEFAULT NULL,
    wait interval DEFAULT '5 seconds', OUT state pg_catalog.text, OUT result pg_catalog.text
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    installed uuid := "pgretry".check_key(key, scope);
    -- One for the transaction. It is in no reply, so that the proxy's replay gets the same replies.
    secret text := coalesce(nullif(current_setting('pgretry.claim', true), ''), gen_random_uuid()::text);
    caller uuid := encode(substr(sha256(convert_to(secret, 'UTF8')), 1, 16), 'hex');
    millis float8 := ceil(date_part('epoch', wait) * 1000);
    request text := lower(fingerprint);
    own_timeout text := current_setting('lock_timeout');
    stored text;
    -- A key's bucket holds its commit's durability, times 16.
    asked integer := :current_durability;
    wanted text;
BEGIN
    IF request !~ '^[0-9a-f]{64}$' THEN
        RAISE 'a fingerprint must be a SHA-256 in 64 hexadecimal digits' USING ERRCODE = '22023';
    ELSIF (millis BETWEEN 1 AND 2147483647) IS NOT TRUE THEN
        RAISE 'the wait must be from 1 ms to 24 days' USING ERRCODE = '22023';
    END IF;
    -- A key that is pruned between the two statements is claimed again.
    LOOP
        -- The limit is set this late so that it is on the wait for the key, and not for the table.
        INSERT INTO "pgretry".idempotency_keys (key, scope, fingerprint, token, bucket, expires)
        SELECT $1, $2, request, caller, get_byte(uuid_send(caller), 0) % 16 + 16 * asked,
            ceil(date_part('epoch', clock_timestamp()))::bigint + 86401
        WHERE set_config('lock_timeout', millis::bigint::text, true) IS NOT NULL
        ON CONFLICT ON CONSTRAINT idempotency_keys_pkey DO NOTHING;
        -- An assignment is cheaper than PERFORM, and leaves FOUND alone.
        own_timeout := set_config('lock_timeout', own_timeout, true);
        IF FOUND THEN
            secret := set_config('pgretry.claim', secret, true);
            state := 'claimed';
            RETURN;
        END IF;
        -- It rewrites the row, so that COMMIT waits until a synchronous standby has it.
        UPDATE "pgretry".idempotency_keys k SET token = k.token
        WHERE k.key = $1 COLLATE "default" AND k.scope = $2 COLLATE "default"
        RETURNING k.fingerprint, k.result, k.bucket / 16 INTO stored, result, asked;
        EXIT WHEN FOUND;
        asked := :current_durability;
    END LOOP;
    wanted := :sufficient_for_asked;
    wanted := set_config('synchronous_commit', wanted, true);
    IF stored <> request THEN
        state := 'mismatch';
        result := NULL;
    ELSE
        state := CASE WHEN result IS NULL THEN 'incomplete' ELSE 'replayed' END;
    END IF;
END $$;

-- Call it after the work, in the transaction that claimed the key. The result is JSON.
CREATE OR REPLACE FUNCTION "pgretry".store_result(
    key pg_catalog.text, result pg_catalog.text, scope pg_catalog.text DEFAULT '',
    retention interval DEFAULT '24 hours'
) RETURNS pg_catalog.void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    secret text := nullif(current_setting('pgretry.claim', true), '');
    caller uuid := encode(substr(sha256(convert_to(secret, 'UTF8')), 1, 16), 'hex');
    seconds float8 := date_part('epoch', retention);
    asked integer := :current_durability;
    is_stored boolean;
BEGIN
    PERFORM "pgretry".check_key(key, scope);
    IF (octet_length(convert_to(result, 'UTF8')) <= 1048576) IS NOT TRUE THEN
        RAISE 'a result must be JSON of at most 1 MiB, and not NULL' USING ERRCODE = '22023';
    ELSIF (seconds BETWEEN 0.001 AND 315360000) IS NOT TRUE THEN
        RAISE 'the retention must be from 1 ms to 3650 days' USING ERRCODE = '22023';
    END IF;
    PERFORM result::json;
    -- An UPDATE would read the index, and so make serializable transactions conflict.
    INSERT INTO "pgretry".idempotency_keys AS k (key, scope, token, bucket, expires)
    SELECT $1, $3, caller, 16 * asked,
        ceil(date_part('epoch', clock_timestamp()))::bigint + floor(seconds)::bigint + 1
    WHERE caller IS NOT NULL
    ON CONFLICT ON CONSTRAINT idempotency_keys_pkey DO UPDATE
    SET result = $2, expires = excluded.expires, bucket = k.bucket % 16 + excluded.bucket
    -- A claim that was made just before the migration has the secret itself for its token.
    WHERE k.token = excluded.token OR k.token::text = secret
    RETURNING k.result IS NOT NULL INTO is_stored;
    IF is_stored IS NOT TRUE THEN
        RAISE 'this transaction has not claimed the key' USING ERRCODE = '55000',
            HINT = 'Call claim_key and store_result in one transaction, with the same key and scope.';
    END IF;
END $$;

-- It gives no row for a key that is free, pruned, or held by a transaction that is still running.
-- After a row, COMMIT waits until a synchronous standby has it, so commit before you use it.
CREATE OR REPLACE FUNCTION "pgretry".look_up_key(key pg_catalog.text, scope pg_catalog.text DEFAULT '')
RETURNS TABLE (result pg_catalog.text, fingerprint pg_catalog.text, expires pg_catalog.timestamptz)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    asked integer;
    wanted text;
BEGIN
    PERFORM "pgretry".check_key(key, scope);
    SELECT k.result, k.fingerprint, to_timestamp(k.expires), k.bucket / 16
    INTO result, fingerprint, expires, asked
    FROM "pgretry".idempotency_keys k
    WHERE k.key = $1 COLLATE "default" AND k.scope = $2 COLLATE "default";
    IF NOT FOUND THEN
        RETURN;
    END IF;
    wanted := :sufficient_for_asked;
    IF current_setting('synchronous_standby_names') <> '' AND wanted <> 'local'
        AND NOT pg_is_in_recovery()
    THEN
        wanted := set_config('synchronous_commit', wanted, true);
        BEGIN
            -- COMMIT only waits after a write. This one locks no row, and works in READ ONLY too.
            PERFORM pg_logical_emit_message(true, 'pgretry', '');
        EXCEPTION WHEN insufficient_privilege THEN
            IF ("pgretry".claim_key(key, scope)).state = 'claimed' THEN
                RAISE 'the key was pruned while it was read' USING ERRCODE = '40001';
            END IF;
        END;
    END IF;
    RETURN NEXT;
END $$;

COMMENT ON FUNCTION "pgretry".look_up_key(pg_catalog.text, pg_catalog.text) IS 'pgretry:plain';

-- The outcome is committed, not_committed or unknown. An answer only holds once its fence has
-- committed, so this commits by itself, and cannot be called inside a transaction. That rules out a
-- SET clause, so names are qualified outside the fence's transaction.
CREATE OR REPLACE PROCEDURE "pgretry".resolve_ticket(
    ticket pg_catalog.text, INOUT outcome pg_catalog.text DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    parts pg_catalog.text[];
    found_commit boolean;
    is_fresh boolean;
    -- Only a commit leaves something that a standby could lack.
    asked integer := :local_durability;
    wanted pg_catalog.text;
    began pg_catalog.timestamptz := pg_catalog.now();
    time_limit pg_catalog.text := pg_catalog.current_setting('statement_timeout');
    times_out pg_catalog.timestamptz;
BEGIN
    COMMIT;
    -- Only at this level does an upsert that had to wait see what it waited for.
    SET LOCAL transaction_isolation = 'read committed';
    SET LOCAL search_path = pg_catalog, pg_temp;
    times_out := began + nullif(time_limit, '0')::interval;
    IF length(ticket) <= 1000 THEN
        parts := regexp_match(lower(ticket COLLATE "C"),
            '^[[:space:]]*(pgr1[.][-.0-9a-z]+)[.]([0-9a-f]{8})[[:space:]]*$');
    END IF;
    -- A mistyped token would be fenced, and reported as not committed.
    IF (left(encode(sha256(convert_to(parts[1], 'UTF8')), 'hex'), 8) = parts[2]) IS NOT TRUE THEN
        RAISE 'not a ticket: it was cut short or changed, or is from a later release of pgretry'
        USING ERRCODE = '22023';
    END IF;
    parts := regexp_match(parts[1], '^pgr1[.]l[.]([0-9a-f]{32})[.]([0-9]{1,18})[.]([0-9a-f]{32})$');
    -- It writes even if the row is there, so that COMMIT waits for a synchronous standby.
    INSERT INTO "pgretry".commit_ledger AS l (expires, token, committed)
    SELECT parts[2]::bigint, parts[3]::uuid, false FROM "pgretry".installation
    WHERE id = parts[1]::uuid AND version <= 2
        AND coalesce(current_setting('bdr.local_node_id', true), '') = ''
    ON CONFLICT (expires, token) DO UPDATE SET committed = l.committed
    RETURNING committed, date_part('epoch', clock_timestamp()) < expires
    INTO found_commit, is_fresh;
    IF found_commit THEN
        SELECT max(expires) - parts[2]::bigint INTO asked FROM "pgretry".commit_ledger
        WHERE token = parts[3]::uuid
            AND expires IN (parts[2]::bigint, parts[2]::bigint + 1, parts[2]::bigint + 2);
    END IF;
    wanted := :sufficient_for_asked;
    wanted := set_config('synchronous_commit', wanted, true);
    COMMIT;
    outcome := CASE
        -- The timeout ends COMMIT's wait for a standby with no more than a warning.
        WHEN pg_catalog.clock_timestamp() OPERATOR(pg_catalog.>=) times_out THEN 'unknown'
        WHEN found_commit THEN 'committed'
        -- Once the token has expired, its row may have been pruned, and a fence proves nothing.
        WHEN is_fresh THEN 'not_committed'
        ELSE 'unknown' END;
END $$;

-- The proxy would take its mention of pg_temp for a temporary table.
COMMENT ON PROCEDURE "pgretry".resolve_ticket(pg_catalog.text, pg_catalog.text) IS 'pgretry:plain';
