SELECT json_build_object('unattached', (
    SELECT json_agg(ARRAY[name, code]) FROM (
        SELECT proname::text AS name, prosrc::text AS code
        FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
        WHERE nspname NOT IN ('pg_catalog', 'information_schema', 'crdb_internal', 'pg_extension')
            AND coalesce(obj_description(p.oid, 'pg_proc'), '') NOT LIKE '%pgretry:plain%'
        UNION SELECT 'a view', definition::text FROM pg_catalog.pg_views
        WHERE schemaname NOT IN ('pg_catalog', 'information_schema', 'crdb_internal', 'pg_extension')
        UNION SELECT 'a default', column_default::text FROM information_schema.columns WHERE column_default IS NOT NULL
    ) AS found
))::text
