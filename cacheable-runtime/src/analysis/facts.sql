WITH RECURSIVE attributes AS (
    SELECT * FROM pg_attribute WHERE attrelid = ANY ({relations}) AND attnum > 0 AND NOT attisdropped
), types (oid) AS (
    SELECT unnest({types}) UNION SELECT atttypid FROM attributes
    UNION SELECT unnest(ARRAY[typbasetype, typelem]) FROM types JOIN pg_type USING (oid)
), indexes AS (
    SELECT indrelid, indkey[0] AS first, indcollation[0] AS collation, opcfamily, amname, indisprimary, indisreplident,
        (indkey::int2[])[0:indnkeyatts - 1] AS keys, indisunique AND indnkeyatts = 1 AS is_unique
    FROM pg_index JOIN pg_opclass o ON o.oid = indclass[0] JOIN pg_am a ON a.oid = opcmethod
    WHERE indrelid = ANY ({relations}) AND indisvalid AND indpred IS NULL AND amname IN ('btree', 'hash')
)
SELECT json_strip_nulls(json_build_object(
    'is_utf8', getdatabaseencoding() = 'UTF8',
    'loose_collations', ARRAY(SELECT oid::int8 FROM pg_collation WHERE NOT collisdeterministic),
    'json_casts', ARRAY(SELECT proname FROM pg_cast c JOIN pg_proc p ON p.oid = castfunc JOIN pg_language l ON l.oid = prolang
        WHERE c.oid >= 16384 AND casttarget = 'json'::regtype AND (lanname NOT IN ('c', 'internal') OR provolatile <> 'i')),
    'labels', (SELECT json_object_agg(oid, enumlabel) FROM pg_enum WHERE oid = ANY ({labels})),
    'operators', (SELECT json_object_agg(o.oid, json_build_object(
            'function', oprcode::oid::int8, 'sql', format('OPERATOR(%I.%s)', nspname, oprname)))
        FROM pg_operator o JOIN pg_namespace n ON n.oid = oprnamespace WHERE o.oid = ANY ({operators})),
    'functions', (SELECT json_object_agg(p.oid, json_build_object(
            'name', proname, 'volatility', provolatile,
            'has_zoned_time', 'timetz'::regtype = ANY (proargtypes::oid[] || prorettype)
                OR 'time'::regtype = ANY (proargtypes::oid[]),
            'is_compiled', NOT EXISTS (SELECT FROM pg_proc part JOIN pg_language l ON l.oid = part.prolang
                WHERE part.oid IN (p.oid, aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn)
                    AND (lanname NOT IN ('c', 'internal') OR part.provolatile <> 'i'))))
        FROM pg_proc p LEFT JOIN pg_aggregate ON aggfnoid = p.oid
        WHERE p.oid = ANY ({functions} || ARRAY(SELECT oprcode::oid FROM pg_operator WHERE oid = ANY ({operators})))),
    'types', (SELECT json_object_agg(t.oid, json_build_object(
            'name', typname, 'sql', format_type(t.oid, -1), 'category', typcategory, 'base', nullif(typbasetype, 0)::int8,
            'element', CASE WHEN typcategory = 'A' THEN nullif(typelem, 0)::int8 END, 'has_fixed_input', provolatile = 'i'))
        FROM types JOIN pg_type t USING (oid) JOIN pg_proc p ON p.oid = typinput),
    'relations', (SELECT json_object_agg(c.oid, json_build_object(
            'schema', nspname, 'name', relname, 'kind', relkind, 'persistence', relpersistence,
            'has_row_security', relrowsecurity,
            'may_read', has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'),
            'columns', (SELECT json_object_agg(attnum, json_build_object(
                    'name', attname, 'type_id', atttypid::int8, 'collation', attcollation::int8, 'is_generated', attgenerated <> '',
                    'is_indexed', EXISTS (SELECT FROM indexes i
                        WHERE indrelid = c.oid AND first = attnum AND i.collation = attcollation),
                    'is_key', EXISTS (SELECT FROM indexes WHERE indrelid = c.oid AND first = attnum AND indisprimary AND is_unique),
                    'sends_old', relreplident = 'f' OR relkind = 'p' OR EXISTS (SELECT FROM indexes
                        WHERE indrelid = c.oid AND attnum = ANY (keys)
                            AND CASE relreplident WHEN 'd' THEN indisprimary ELSE indisreplident END),
                    -- An index says nothing of the rows of a table's children.
                    'unique_under', ARRAY(SELECT amopopr::int8 FROM indexes i JOIN pg_amop ON amopfamily = opcfamily
                        WHERE indrelid = c.oid AND first = attnum AND is_unique AND amname = 'btree' AND amopstrategy = 3
                            AND i.collation = attcollation AND (relkind = 'p' OR NOT relhassubclass))))
                FROM attributes WHERE attrelid = c.oid)))
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ({relations}))
))
