-- PostgreSQL refuses updates of a published table whose replica identity is gone, or has an unpublished column. This repairs that.
DO $setup$ BEGIN
  CREATE SCHEMA "{guard}";
  CREATE FUNCTION "{guard}".keep_updatable() RETURNS event_trigger
  LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $guard$
  DECLARE
    broken record;
  BEGIN
    FOR broken IN
      WITH RECURSIVE changed (oid) AS (
        SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass
        UNION SELECT inhrelid FROM changed JOIN pg_inherits ON inhparent = changed.oid
      )
      SELECT c.oid::regclass AS name, prrelid::regclass AS listed, has_key, has_unpublished
      FROM changed JOIN pg_class c USING (oid)
      JOIN pg_publication_rel ON prrelid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid)))
      JOIN pg_publication p ON p.oid = prpubid,
      LATERAL (SELECT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) AS has_key,
        EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND (attgenerated = 'v' OR attgenerated = 's'
          AND EXISTS (SELECT FROM pg_publication other WHERE to_jsonb(other) ->> 'pubgencols' = 'n'))) AS has_unpublished) AS facts
      WHERE pubname = '{publication}' AND relkind = 'r'
        AND ((relreplident = 'f' AND has_unpublished) OR (relreplident = 'd' AND NOT has_key))
    LOOP
      IF broken.has_key OR NOT broken.has_unpublished THEN
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY %s', broken.name, CASE WHEN broken.has_key THEN 'DEFAULT' ELSE 'FULL' END);
      ELSIF EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
          WHERE pubname = '{publication}' AND prrelid = broken.listed) THEN
        EXECUTE format('ALTER PUBLICATION "{publication}" DROP TABLE ONLY %s', broken.listed);
      END IF;
    END LOOP;
  END $guard$;
  CREATE EVENT TRIGGER "{guard}" ON ddl_command_end WHEN TAG IN ('ALTER TABLE', 'CREATE TABLE')
    EXECUTE FUNCTION "{guard}".keep_updatable();
EXCEPTION WHEN insufficient_privilege THEN
  RAISE WARNING 'run this block again as an administrator, or a later migration can make updates fail';
END $setup$;
