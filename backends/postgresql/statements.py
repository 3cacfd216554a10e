"""The SQL of each operation on sessions, claims and values."""

from leaderlib.contract import WITNESS_SLACK

from .generations import CURRENT, GUARD, IS_CURRENT, IS_UNCHANGED

# Sessions

# Only a hint, since the wall clock may have stepped. False for one that looks expired, or renewed in the future.
_LOOKS_ALIVE = f"(expires - clock_timestamp() BETWEEN '-{WITNESS_SLACK} s' AND ttl + '{WITNESS_SLACK} s')"
_HAS_NO_CLAIMS = "NOT EXISTS (SELECT FROM public.leaderlib_claims WHERE session = leaderlib_sessions.id)"

OPEN = f"""
    INSERT INTO public.leaderlib_sessions SELECT %(session)s, %(ttl)s, clock_timestamp() + %(ttl)s
    WHERE {IS_CURRENT} RETURNING 1;"""

# A process that is shorter than a TTL witnesses nothing. But a session with no claims needs no evidence, since ending
# it frees no key. The rows are locked first, so that the second statement sees every claim that they will ever have.
SWEEP = f"""
    SELECT set_config('leaderlib.overdue', ARRAY(
        SELECT id FROM public.leaderlib_sessions WHERE NOT {_LOOKS_ALIVE} AND {_HAS_NO_CLAIMS} AND {IS_CURRENT}
        FOR UPDATE SKIP LOCKED)::text, true);
    DELETE FROM public.leaderlib_sessions
    WHERE id = ANY (current_setting('leaderlib.overdue')::text[]) AND {_HAS_NO_CLAIMS};"""

RENEW = f"""
    UPDATE public.leaderlib_sessions SET expires = clock_timestamp() + ttl
    WHERE id = %(session)s AND {IS_CURRENT} RETURNING 1;"""

STANDING = "SELECT string_agg(id, ' ') FROM public.leaderlib_claims WHERE session = %(session)s"

# Deleting a session is what frees its keys.
_END = """
    WITH ended AS (DELETE FROM public.leaderlib_sessions WHERE {} RETURNING id)
    SELECT count(pg_notify(hash, seat)) FROM public.leaderlib_claims WHERE session IN (SELECT id FROM ended);"""

CLOSE = _END.format("id = %(session)s")

# A session's stamp is the id of the transaction that last wrote its row, whichever release of leaderlib that was.
# The row keeps only 32 bits of it, and the snapshot gives the rest.
_NEXT_ID = "txid_snapshot_xmax(txid_current_snapshot())"
# `seconds` is the silence that ends it. For one of ours that is overdue too, its longest lease is enough.
_STAMPED = f"""
    SELECT id, xmin AS version, NOT {_LOOKS_ALIVE} AS overdue,
        least(extract(epoch FROM ttl)::float8, CASE WHEN strpos(id, '.') > 0 AND NOT {_LOOKS_ALIVE} THEN {GUARD} END)
            AS seconds,
        {_NEXT_ID} - (({_NEXT_ID} - xmin::text::bigint) & 4294967295) AS stamp
    FROM public.leaderlib_sessions"""

SURVEY = f"""
    SELECT ({CURRENT}), (
        SELECT json_agg(json_build_array(ttl, oldest, newest)) FROM (
            SELECT seconds AS ttl, min(stamp) AS oldest, max(stamp) AS newest FROM ({_STAMPED}) AS stamped GROUP BY 1
        ) AS by_ttl), (
        SELECT json_build_array(min(stamp), max(stamp)) FROM ({_STAMPED}) AS stamped WHERE overdue)"""

# A row is locked and its version tested again, so this cannot cross a renewal.
EXPIRE = _END.format(f"""id IN (
    WITH lapsed AS MATERIALIZED (
        SELECT id, version FROM ({_STAMPED}) AS stamped, json_each_text(%(expired)s) AS evidence
        WHERE seconds <= evidence.key::float8 AND stamp <= evidence.value::bigint AND {IS_UNCHANGED})
    SELECT id FROM public.leaderlib_sessions AS session JOIN lapsed USING (id) WHERE session.xmin = lapsed.version
    FOR UPDATE OF session SKIP LOCKED)""")

# Claims

_EXPIRES_IN = f"""(
    SELECT extract(epoch FROM expires - clock_timestamp()) FROM public.leaderlib_sessions
    WHERE id = claim.session AND {_LOOKS_ALIVE})"""

READ = f"SELECT id, token, data, session, {_EXPIRES_IN} FROM public.leaderlib_claims AS claim WHERE hash = %(hash)s"

HOLDER = f"{READ} AND seat = %(seat)s"

# The token is drawn under the key's lock: one drawn earlier could be overtaken by a rival's whole tenure.
CLAIM = f"""
    SELECT pg_advisory_xact_lock(hashtextextended(%(hash)s, 0));
    WITH session AS (SELECT id FROM public.leaderlib_sessions WHERE id = %(session)s AND {IS_CURRENT}),
    won AS (
        INSERT INTO public.leaderlib_claims (hash, seat, namespace, key, id, session, data)
        SELECT %(hash)s, %(seat)s, %(namespace)s, %(key)s, %(id)s, id, %(data)s FROM session
        WHERE NOT %(waiting)s AND NOT EXISTS (
            SELECT FROM public.leaderlib_claims AS claim
            WHERE hash = %(unless)s AND seat = '' AND {_EXPIRES_IN} IS NOT NULL)
        ON CONFLICT DO NOTHING RETURNING token, pg_notify(hash, ''))
    SELECT (SELECT token FROM won) FROM session;"""

# Only a transaction that writes waits for the synchronous standby, which then has all earlier commits too.
CONFIRM = f"""
    UPDATE public.leaderlib_claims SET id = id
    WHERE hash = %(hash)s AND seat = %(seat)s AND id = %(id)s AND {IS_CURRENT} RETURNING 1;"""

RELEASE = """
    DELETE FROM public.leaderlib_claims WHERE hash = %(hash)s AND seat = %(seat)s AND id = %(id)s
    RETURNING pg_notify(hash, seat);"""

# Values

LOAD = "SELECT value FROM public.leaderlib_values WHERE hash = %(hash)s"

_IS_GUARD = f"hash = %(hash)s AND seat = '' AND id = %(id)s AND {IS_CURRENT}"

GUARD_VERSION = f"SELECT xmin FROM public.leaderlib_claims WHERE {_IS_GUARD}"

# Rewriting the guard keeps it standing until the commit, and outdates every store that read it earlier.
STORE = f"""
    WITH guard AS (
        UPDATE public.leaderlib_claims SET id = id WHERE {_IS_GUARD} AND xmin = %(version)s
        RETURNING hash, namespace, key)
    INSERT INTO public.leaderlib_values SELECT hash, namespace, key, %(value)s FROM guard
    ON CONFLICT (hash) DO UPDATE SET value = excluded.value RETURNING pg_notify(hash, '');"""

KEYS = """
    SELECT key FROM public.leaderlib_claims WHERE namespace = %(namespace)s AND starts_with(key, %(prefix)s) UNION
    SELECT key FROM public.leaderlib_values WHERE namespace = %(namespace)s AND starts_with(key, %(prefix)s)"""

POLL = """
    SELECT hash, id FROM public.leaderlib_claims WHERE hash = ANY (%(hashes)s) UNION ALL
    SELECT hash, 'value ' || xmin FROM public.leaderlib_values WHERE hash = ANY (%(hashes)s)"""
