CREATE SCHEMA citus_lab;

INSERT INTO pg_extension (oid, extname, extowner, extnamespace, extrelocatable, extversion)
SELECT oid, 'citus', nspowner, oid, false, '13.0-1' FROM pg_namespace WHERE nspname = 'citus_lab';

-- No rollback undoes a draw, as none undoes a worker's commit.
CREATE SEQUENCE citus_lab.worker_rows;
CREATE TABLE citus_lab.crash (after_row bigint);

CREATE FUNCTION citus_lab.commit_on_worker() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS $$
DECLARE
    committed bigint := nextval('citus_lab.worker_rows');
BEGIN
    IF committed IN (SELECT after_row FROM citus_lab.crash) THEN
        PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60);
    END IF;
    RETURN NULL;
END $$;
-- It stands for the extension's own work, which no catalog shows.
COMMENT ON FUNCTION citus_lab.commit_on_worker IS 'pgretry:plain';
