WITH part (classid, objid, name, access, tree) AS (
    SELECT 'pg_trigger'::regclass, t.oid, c.relname, 'write', t.tgqual::text
    FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
    UNION ALL SELECT 'pg_attrdef'::regclass, d.oid, c.relname, 'write', d.adbin::text
    FROM pg_attrdef d JOIN pg_class c ON c.oid = d.adrelid
    UNION ALL SELECT 'pg_constraint'::regclass, k.oid, c.relname, 'write', k.conbin::text
    FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid WHERE k.contype = 'c'
    UNION ALL SELECT 'pg_constraint'::regclass, k.oid, t.typname, 'any', k.conbin::text
    FROM pg_constraint k JOIN pg_type t ON t.oid = k.contypid WHERE k.oid >= 16384
    UNION ALL SELECT 'pg_type'::regclass, oid, typname, 'any', typdefaultbin::text
    FROM pg_type WHERE typtype = 'd' AND oid >= 16384
    UNION ALL SELECT 'pg_rewrite'::regclass, r.oid, c.relname,
        CASE WHEN r.ev_type = '1' AND c.relkind <> 'm' THEN 'any' ELSE 'write' END, concat(r.ev_qual, r.ev_action)
    FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class WHERE r.oid >= 16384
    UNION ALL SELECT 'pg_policy'::regclass, p.oid, c.relname, 'read', concat(p.polqual, p.polwithcheck)
    FROM pg_policy p JOIN pg_class c ON c.oid = p.polrelid
    UNION ALL SELECT 'pg_class'::regclass, oid, relname, 'write', NULL
    FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p')
    UNION ALL SELECT 'pg_operator'::regclass, oid, oprname, 'any', NULL FROM pg_operator WHERE oid >= 16384
    UNION ALL SELECT 'pg_proc'::regclass, oid, proname, CASE WHEN provolatile = 'v' THEN 'call' ELSE 'stable call' END,
        CASE WHEN prosrc = '' THEN p::text END
    FROM pg_proc p WHERE oid >= 16384 AND coalesce(obj_description(oid, 'pg_proc'), '') !~ 'pgretry:(plain|pins|external)'
), edge (name, access, target, is_routine) AS (
    SELECT part.name, part.access, coalesce(p.proname, c.relname, o.oprname, t.typname), p.oid IS NOT NULL
    FROM part JOIN pg_depend d USING (classid, objid)
    LEFT JOIN pg_proc p ON d.refclassid = 'pg_proc'::regclass AND p.oid = d.refobjid
    LEFT JOIN pg_class c ON d.refclassid = 'pg_class'::regclass AND c.oid = d.refobjid AND c.relname <> part.name
        AND part.classid <> 'pg_class'::regclass
    LEFT JOIN pg_operator o ON d.refclassid = 'pg_operator'::regclass AND o.oid = d.refobjid
    LEFT JOIN pg_type t ON d.refclassid = 'pg_type'::regclass AND t.oid = d.refobjid AND t.typtype = 'd'
    -- No dependency is recorded on a built-in function.
    UNION SELECT part.name, part.access, p.proname, true
    FROM part, regexp_matches(part.tree, ':funcid ([0-9]+) ', 'g') AS called (id)
    JOIN pg_proc p ON p.oid = called.id[1]::oid
    WHERE p.oid < 16384 AND p.provolatile = 'v'
    UNION SELECT parent.relname, 'any', child.relname, false
    FROM pg_inherits JOIN pg_class parent ON parent.oid = inhparent JOIN pg_class child ON child.oid = inhrelid
    WHERE child.relkind IN ('r', 'p', 'f')
    UNION SELECT parent.relname, 'write', child.relname, false
    FROM pg_constraint JOIN pg_class parent ON parent.oid = confrelid JOIN pg_class child ON child.oid = conrelid
    WHERE confupdtype NOT IN ('a', 'r') OR confdeltype NOT IN ('a', 'r')
)
SELECT json_build_object(
    'edges', (SELECT json_agg(json_build_array(name, access, target, is_routine)) FROM edge WHERE target IS NOT NULL),
    'routines', (
        SELECT json_agg(json_build_array(proname, provolatile = 'v', lanname,
            CASE WHEN lanname IN ('sql', 'plpgsql') THEN prosrc END, obj_description(p.oid, 'pg_proc')))
        FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE p.oid >= 16384),
    'foreign', (SELECT json_agg(relname) FROM pg_class WHERE relkind = 'f'),
    'unlogged', (SELECT json_agg(relname) FROM pg_class WHERE relpersistence = 'u' AND relkind IN ('r', 'p'))
)::text
