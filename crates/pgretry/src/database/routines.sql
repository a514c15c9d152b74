-- pgretry's own. It does what mark_commit does, but pg_stat_statements counts all its calls as one.
CREATE OR REPLACE FUNCTION "pgretry".mark_token(
    expiry bigint, attempt uuid, meant_for uuid, ledger oid, wait boolean
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT wait THEN
        LOCK "pgretry".commit_ledger IN ROW EXCLUSIVE MODE NOWAIT;
        LOCK "pgretry".installation IN ACCESS SHARE MODE NOWAIT;
    END IF;
    INSERT INTO "pgretry".commit_ledger SELECT expiry, attempt, true FROM "pgretry".installation
    WHERE only_row AND id = meant_for AND '"pgretry".commit_ledger'::regclass = ledger;
    -- The expiry is checked after the insert, which may have waited while its fence was pruned.
    IF NOT FOUND OR pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) >= expiry THEN
        RAISE USING ERRCODE = '22P02',
            MESSAGE = CASE WHEN FOUND THEN 'pgretry_token_expired' ELSE 'pgretry_ledger_replaced' END;
    END IF;
END $$;

-- pgretry's own. Texts come as UTF-8 bytes, which no setting of the session can reinterpret.
CREATE OR REPLACE FUNCTION "pgretry".take_key(
    key_bytes bytea, scope_bytes bytea, request text, caller uuid, seconds bigint,
    wait_millis text, meant_for uuid, must_win boolean, restore_role boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    setting text := pg_catalog.current_setting('lock_timeout');
    is_the_table boolean;
BEGIN
    -- The limit is set this late so that it is on the wait for the key, and not for the table.
    INSERT INTO "pgretry".idempotency_keys (key, scope, fingerprint, token, bucket, expires)
    SELECT pg_catalog.convert_from(key_bytes, 'UTF8'), pg_catalog.convert_from(scope_bytes, 'UTF8'),
        request, caller, pg_catalog.get_byte(pg_catalog.uuid_send(caller), 0) % 16,
        pg_catalog.ceil(pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()))::bigint + seconds
    WHERE pg_catalog.set_config('lock_timeout', wait_millis, true) IS NOT NULL
    ON CONFLICT (key, scope) DO NOTHING
    RETURNING EXISTS (SELECT FROM "pgretry".installation WHERE only_row AND id = meant_for)
    INTO is_the_table;
    -- Either the row went into tables that were made anew, or the key is another call's.
    IF is_the_table IS NOT TRUE THEN
        IF FOUND THEN
            RAISE 'pgretry_ledger_replaced' USING ERRCODE = '22P02';
        ELSIF must_win THEN
            RAISE 'pgretry_key_taken' USING ERRCODE = '22P02',
                HINT = 'A request was repeated, and gets its first result. Nothing is wrong.';
        END IF;
    END IF;
    -- An assignment is cheaper than PERFORM, and leaves FOUND alone.
    setting := pg_catalog.set_config('lock_timeout', setting, true);
    IF restore_role THEN
        setting := pg_catalog.set_config('role', pg_catalog.current_setting('pgretry.role'), true);
    END IF;
    RETURN FOUND;
END $$;

-- pgretry's own. An UPDATE would read the index, and so make serializable transactions conflict.
CREATE OR REPLACE FUNCTION "pgretry".fill_key(
    key_bytes bytea, scope_bytes bytea, request text, caller uuid, seconds bigint,
    result_bytes bytea, restore_role boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    is_stored boolean;
BEGIN
    -- It only inserts, without a result, if the claim was rolled back.
    INSERT INTO "pgretry".idempotency_keys AS k (key, scope, fingerprint, token, bucket, expires)
    VALUES (pg_catalog.convert_from(key_bytes, 'UTF8'), pg_catalog.convert_from(scope_bytes, 'UTF8'),
        request, caller, 0,
        pg_catalog.ceil(pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()))::bigint + seconds)
    ON CONFLICT (key, scope) DO UPDATE
    SET result = pg_catalog.convert_from(result_bytes, 'UTF8'), expires = excluded.expires
    WHERE k.token = excluded.token
    RETURNING k.result IS NOT NULL INTO is_stored;
    IF NOT FOUND THEN
        RAISE 'pgretry_key_lost' USING ERRCODE = '22P02';
    ELSIF restore_role THEN
        request := pg_catalog.set_config('role', pg_catalog.current_setting('pgretry.role'), true);
    END IF;
    RETURN is_stored;
END $$;

-- pgretry's own. It gives the installation's id.
CREATE OR REPLACE FUNCTION "pgretry".check_key(key text, scope text)
RETURNS uuid LANGUAGE plpgsql STABLE AS $$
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
    SELECT id INTO installed FROM "pgretry".installation WHERE only_row AND version = 1;
    IF NOT FOUND THEN
        RAISE 'the tables do not have format 1; run pgretry ledger install' USING ERRCODE = '55000';
    END IF;
    RETURN installed;
END $$;

-- Call it first in a transaction. The state is claimed, replayed, mismatch or incomplete.
CREATE OR REPLACE FUNCTION "pgretry".claim_key(
    key text, scope text DEFAULT '', fingerprint text DEFAULT NULL,
    wait interval DEFAULT '5 seconds', OUT state text, OUT result text
) LANGUAGE plpgsql AS $$
DECLARE
    installed uuid := "pgretry".check_key(key, scope);
    -- One for the transaction. It is in no reply, so that the proxy's replay gets the same replies.
    caller uuid := coalesce(nullif(current_setting('pgretry.claim', true), '')::uuid,
        gen_random_uuid());
    millis float8 := ceil(date_part('epoch', wait) * 1000);
    request text := lower(fingerprint);
    stored text;
BEGIN
    IF request !~ '^[0-9a-f]{64}$' THEN
        RAISE 'a fingerprint must be a SHA-256 in 64 hexadecimal digits' USING ERRCODE = '22023';
    ELSIF (millis BETWEEN 1 AND 2147483647) IS NOT TRUE THEN
        RAISE 'the wait must be from 1 ms to 24 days' USING ERRCODE = '22023';
    END IF;
    -- A key that is pruned between the two statements is claimed again.
    LOOP
        IF "pgretry".take_key(convert_to(key, 'UTF8'), convert_to(scope, 'UTF8'), request, caller,
            86401, millis::bigint::text, installed, false, false)
        THEN
            PERFORM set_config('pgretry.claim', caller::text, true);
            state := 'claimed';
            RETURN;
        END IF;
        -- It rewrites the row, so that COMMIT waits until a synchronous standby has it.
        UPDATE "pgretry".idempotency_keys k SET token = k.token
        WHERE k.key = $1 COLLATE "default" AND k.scope = $2 COLLATE "default"
        RETURNING k.fingerprint, k.result INTO stored, result;
        EXIT WHEN FOUND;
    END LOOP;
    IF stored <> request THEN
        state := 'mismatch';
        result := NULL;
    ELSE
        state := CASE WHEN result IS NULL THEN 'incomplete' ELSE 'replayed' END;
    END IF;
END $$;

-- Call it after the work, in the transaction that claimed the key. The result is JSON.
CREATE OR REPLACE FUNCTION "pgretry".store_result(
    key text, result text, scope text DEFAULT '', retention interval DEFAULT '24 hours'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    caller uuid := nullif(current_setting('pgretry.claim', true), '');
    seconds float8 := date_part('epoch', retention);
BEGIN
    PERFORM "pgretry".check_key(key, scope);
    IF (octet_length(convert_to(result, 'UTF8')) <= 1048576) IS NOT TRUE THEN
        RAISE 'a result must be JSON of at most 1 MiB, and not NULL' USING ERRCODE = '22023';
    ELSIF (seconds BETWEEN 0.001 AND 315360000) IS NOT TRUE THEN
        RAISE 'the retention must be from 1 ms to 3650 days' USING ERRCODE = '22023';
    END IF;
    PERFORM result::json;
    IF caller IS NOT NULL THEN
        IF "pgretry".fill_key(convert_to(key, 'UTF8'), convert_to(scope, 'UTF8'), NULL, caller,
            floor(seconds)::bigint + 1, convert_to(result, 'UTF8'), false)
        THEN
            RETURN;
        END IF;
    END IF;
    RAISE 'this transaction has not claimed the key' USING ERRCODE = '55000',
        HINT = 'Call claim_key and store_result in one transaction, with the same key and scope.';
END $$;

-- It gives no row for a key that is free, pruned, or held by a transaction that is still running.
-- As any SELECT can, it may show a row that a synchronous standby lacks, which claim_key waits for.
CREATE OR REPLACE FUNCTION "pgretry".look_up_key(key text, scope text DEFAULT '')
RETURNS TABLE (result text, fingerprint text, expires timestamptz) LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM "pgretry".check_key(key, scope);
    RETURN QUERY SELECT k.result, k.fingerprint, to_timestamp(k.expires)
    FROM "pgretry".idempotency_keys k
    WHERE k.key = $1 COLLATE "default" AND k.scope = $2 COLLATE "default";
END $$;

-- The outcome is committed, not_committed or unknown. An answer only holds once its fence has
-- committed, so this commits by itself, and cannot be called inside a transaction.
CREATE OR REPLACE PROCEDURE "pgretry".resolve_ticket(ticket text, INOUT outcome text DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    parts text[];
    found_commit boolean;
    is_fresh boolean;
    times_out timestamptz := now() + nullif(current_setting('statement_timeout'), '0')::interval;
BEGIN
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
    COMMIT;
    -- Only at this level does an upsert that had to wait see what it waited for.
    SET LOCAL transaction_isolation = 'read committed';
    -- It writes even if the row is there, so that COMMIT waits for a synchronous standby.
    INSERT INTO "pgretry".commit_ledger AS l (expires, token, committed)
    SELECT parts[2]::bigint, parts[3]::uuid, false FROM "pgretry".installation
    WHERE id = parts[1]::uuid AND version = 1
        AND coalesce(current_setting('bdr.local_node_id', true), '') = ''
    ON CONFLICT (expires, token) DO UPDATE SET committed = l.committed
    RETURNING committed, date_part('epoch', pg_catalog.clock_timestamp()) < expires
    INTO found_commit, is_fresh;
    COMMIT;
    outcome := CASE
        -- The timeout ends COMMIT's wait for a standby with no more than a warning.
        WHEN clock_timestamp() >= times_out THEN 'unknown'
        WHEN found_commit THEN 'committed'
        -- Once the token has expired, its row may have been pruned, and a fence proves nothing.
        WHEN is_fresh THEN 'not_committed'
        ELSE 'unknown' END;
END $$;
