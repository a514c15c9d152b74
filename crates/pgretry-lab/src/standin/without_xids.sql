-- Calls to a built-in function bypass the catalog, so each is renamed and a new one takes its name.
ALTER FUNCTION pg_catalog.version() RENAME TO lab_hidden_version;
CREATE FUNCTION pg_catalog.version() RETURNS text STABLE LANGUAGE sql AS $$ SELECT '{version}' $$;

DO $do$
DECLARE
    f record;
BEGIN
    FOR f IN
        SELECT proname, pg_get_function_arguments(oid) AS arguments,
               pg_get_function_result(oid) AS result
        FROM pg_proc
        WHERE proname ~ '^(txid_|pg_current_xact_id|pg_current_snapshot|pg_xact_status)'
          AND proname !~ '_(in|out|recv|send)$'
    LOOP
        EXECUTE format('ALTER FUNCTION pg_catalog.%I(%s) RENAME TO %I',
                       f.proname, f.arguments, 'lab_hidden_' || f.proname);
        -- The log counts a call that is caught, rolled back or made in a read-only transaction.
        EXECUTE format($f$
            CREATE FUNCTION pg_catalog.%1$I(%2$s) RETURNS %3$s LANGUAGE plpgsql AS $$
            BEGIN
                RAISE LOG 'xid function called in %%.', current_database();
                RAISE USING ERRCODE = '{code}', MESSAGE = '{message}';
            END $$ $f$, f.proname, f.arguments, f.result);
    END LOOP;
END $do$;
