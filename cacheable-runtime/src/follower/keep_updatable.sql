-- PostgreSQL refuses updates of a published table whose replica identity is gone, or has a virtual column. This repairs that.
DO $setup$ BEGIN
  CREATE SCHEMA IF NOT EXISTS cacheable;
  CREATE OR REPLACE FUNCTION cacheable.{guard}() RETURNS event_trigger
  LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $guard$
  DECLARE
    broken record;
  BEGIN
    FOR broken IN
      SELECT DISTINCT c.oid::regclass AS name, prrelid::regclass AS listed, has_key, has_virtual
      FROM pg_event_trigger_ddl_commands() AS command,
      LATERAL (SELECT objid UNION SELECT relid FROM pg_partition_tree(objid)) AS changed (oid)
      JOIN pg_class c USING (oid)
      JOIN pg_publication_rel ON prrelid = c.oid OR prrelid IN (SELECT relid FROM pg_partition_ancestors(c.oid))
      JOIN pg_publication p ON p.oid = prpubid,
      LATERAL (SELECT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) AS has_key,
        EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v') AS has_virtual) AS facts
      WHERE command.classid = 'pg_class'::regclass AND pubname = '{publication}' AND relkind = 'r'
        AND ((relreplident = 'f' AND has_virtual) OR (relreplident = 'd' AND NOT has_key))
    LOOP
      IF broken.has_key OR NOT broken.has_virtual THEN
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY %s', broken.name, CASE WHEN broken.has_key THEN 'DEFAULT' ELSE 'FULL' END);
      ELSIF EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
          WHERE pubname = '{publication}' AND prrelid = broken.listed) THEN
        EXECUTE format('ALTER PUBLICATION "{publication}" DROP TABLE ONLY %s', broken.listed);
      END IF;
    END LOOP;
  END $guard$;
  CREATE EVENT TRIGGER {guard} ON ddl_command_end WHEN TAG IN ('ALTER TABLE', 'CREATE TABLE') EXECUTE FUNCTION cacheable.{guard}();
EXCEPTION WHEN insufficient_privilege THEN
  RAISE WARNING 'run this block again as an administrator, or a later migration can make updates fail';
END $setup$;
