"""What leaderlib creates in a database. Every statement says `public.`, which stands for the chosen schema."""

# A key may be too long for a btree, so rows are found by `hash`, which is also the channel of their notifications.
# An exclusive claim sits on the seat '' of its key, and a shared one on a seat named by its id.
TABLES = """\
CREATE TABLE IF NOT EXISTS public.leaderlib_sessions (
    id text PRIMARY KEY, ttl interval NOT NULL, expires timestamptz NOT NULL);
CREATE TABLE IF NOT EXISTS public.leaderlib_claims (
    hash text, seat text, namespace text NOT NULL, key text NOT NULL, id text NOT NULL,
    token bigint GENERATED ALWAYS AS IDENTITY (CACHE 1),
    session text NOT NULL REFERENCES public.leaderlib_sessions ON DELETE CASCADE,
    data text NOT NULL, PRIMARY KEY (hash, seat));
CREATE INDEX IF NOT EXISTS leaderlib_claims_by_session ON public.leaderlib_claims (session);
CREATE TABLE IF NOT EXISTS public.leaderlib_values (
    hash text PRIMARY KEY, namespace text NOT NULL, key text NOT NULL, value text NOT NULL);
"""

VIEW = "public.leaderlib_tables_must_be_excluded_from_migrations"
MARKER = "public.leaderlib_first_tables"

TABLE_IDS = """'public.leaderlib_sessions'::regclass::bigint
        + 'public.leaderlib_claims'::regclass::bigint + 'public.leaderlib_values'::regclass::bigint"""

# The view makes a plain DROP TABLE fail, with the cure in its name. The sequence outlives DROP TABLE ... CASCADE,
# and its start tells the tables that it was made with from their replacements.
PROTECTION = f"""\
CREATE OR REPLACE VIEW {VIEW} AS
    SELECT 1 AS unused FROM public.leaderlib_sessions, public.leaderlib_claims, public.leaderlib_values WHERE false;
DO $marker$ BEGIN
    EXECUTE 'CREATE SEQUENCE IF NOT EXISTS {MARKER} START ' || {TABLE_IDS};
END $marker$;
"""

# IF NOT EXISTS fails when two transactions say it at once, and takes table locks even when they do.
_ALONE = "SELECT pg_advisory_xact_lock(hashtextextended('leaderlib', 0));"

CREATE = f"""{_ALONE}
    DO $$ BEGIN IF (
        SELECT count(*) < 3 FROM pg_tables
        WHERE schemaname = (parse_ident('public.any'))[1] AND tablename ~ '^leaderlib_(sessions|claims|values)$')
    THEN {TABLES} {PROTECTION} END IF; END $$;"""

PROTECT = f"{_ALONE} {PROTECTION}"
