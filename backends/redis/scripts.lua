-- Every script is this preamble and one of the sections below.
--
-- The one declared key is the namespace's prefix, and it never exists. It routes the script in a Cluster, and while
-- the slot is being moved it makes the old node refuse the whole script, which would otherwise see half of the keys.
local prefix, call = KEYS[1], redis.call

-- A record is "<token> <data>". Its address is its key, or key/id if it is shared; so is its channel's name.
local function parse(record)
  return string.match(record or '', '^(%d+) {"id":"([^"]*)"')
end

local function peek(address)
  return parse(call('GETRANGE', prefix .. address, '0', '139'))
end

local function shared_key(address)
  return string.match(address, '^([^/]*/[^/]*)/')
end

-- An ACL may forbid the channel, and a hint is not worth failing for.
local function announce(topic)
  redis.pcall('PUBLISH', prefix .. topic, '')
end

-- A replica would answer a script that only reads. This write changes nothing, and a replica refuses it.
local function require_primary()
  call('DEL', prefix)
end

-- The index of a key's shared records outlives the last of them, whatever their TTLs.
local function index(key, id, ttl)
  local ids = prefix .. 'ids:' .. key
  call('SADD', ids, id)
  if call('PTTL', ids) < tonumber(ttl) then call('PEXPIRE', ids, ttl) end
end

local function remove(address, id)
  local token, holder = peek(address)
  if holder ~= id then return end
  local key = shared_key(address)
  call('DEL', prefix .. address)
  if key then call('SREM', prefix .. 'ids:' .. key, id) end
  if token == '0' then return end -- announcing a withdrawn proposal would wake its own author, for ever
  announce(address)
  if key then announce(key) end
end

--- open(session, ttl)
-- A script that is refused halfway is not undone, so a missing right must show before anything is claimed.
for _, command in ipairs(redis.acl_check_cmd and {
  {'GET', prefix}, {'GETRANGE', prefix, 0, 0}, {'SET', prefix, ''}, {'DEL', prefix}, {'MGET', prefix},
  {'PTTL', prefix}, {'PEXPIRE', prefix, 1}, {'HGET', prefix, ''}, {'HMGET', prefix, ''}, {'HGETALL', prefix},
  {'HSET', prefix, '', ''}, {'HDEL', prefix, ''}, {'SADD', prefix, ''}, {'SREM', prefix, ''}, {'SMEMBERS', prefix},
  {'TIME'},
} or {}) do
  if not redis.acl_check_cmd(unpack(command)) then
    return redis.error_reply('NOPERM this user may not run ' .. command[1])
  end
end
local session = prefix .. 'session:' .. ARGV[1]
call('HSET', session, ':ttl', ARGV[2])
return call('PEXPIRE', session, ARGV[2])

--- renew(session, stray ids...) -> the ids that stand, or nil if the session is gone
require_primary()
local session = prefix .. 'session:' .. ARGV[1]
local ttl = call('HGET', session, ':ttl')
if not ttl then return false end
for i = 2, #ARGV do call('HDEL', session, ARGV[i]) end
call('PEXPIRE', session, ttl)
local fields, standing = call('HGETALL', session), {}
for i = 1, #fields, 2 do
  local id, address = fields[i], fields[i + 1]
  if id ~= ':ttl' then
    if select(2, peek(address)) == id then
      call('PEXPIRE', prefix .. address, ttl)
      local key = shared_key(address)
      if key then index(key, id, ttl) end
      standing[#standing + 1] = id
    else
      call('HDEL', session, id)
    end
  end
end
return table.concat(standing, ' ')

--- close(session)
local session = prefix .. 'session:' .. ARGV[1]
local fields = call('HGETALL', session)
call('DEL', session)
for i = 1, #fields, 2 do
  if fields[i] ~= ':ttl' then remove(fields[i + 1], fields[i]) end
end

--- claim(session, address, id, data, unless, guarded, proposal) -> a token, {record, ms left}, nil, GONE or GUARDED
local session, address, id = prefix .. 'session:' .. ARGV[1], ARGV[2], ARGV[3]
local ttl = call('HGET', session, ':ttl')
if not ttl then
  require_primary()
  return -1
end
local name, key, counter = prefix .. address, shared_key(address), prefix .. 'token'
local record, reserved, last = unpack(call('MGET', name, prefix .. ARGV[5], counter))
if record then
  require_primary()
  if select(2, parse(record)) == id then
    call('PEXPIRE', name, ttl)
    call('HSET', session, id, address)
  end
  return {record, call('PTTL', name)}
end
if reserved then
  require_primary()
  return false
end
if ARGV[6] == '1' and not key then return -2 end
-- The clock keeps tokens rising when the counter is lost, and the counter when the clock goes back.
local time = call('TIME')
local token = math.max(time[1] * 1000000 + time[2], (last or 0) + 1)
local digits = string.format('%d', token) -- Lua itself would print an exponent
call('SET', counter, digits)
call('SET', name, (ARGV[7] and '0' or digits) .. ' ' .. ARGV[4], 'NX', 'PX', ttl)
call('HSET', session, id, address)
if key then index(key, id, ttl) end
if not ARGV[7] then announce(key or address) end
return token

--- seal(address, id, token) -> whether the proposal stood, and so has become a record with this token
local address, counter = ARGV[1], prefix .. 'token'
if tonumber(call('GET', counter) or 0) < tonumber(ARGV[3]) then call('SET', counter, ARGV[3]) end
local record = call('GET', prefix .. address)
local token, holder = parse(record)
if holder ~= ARGV[2] then return 0 end
call('SET', prefix .. address, ARGV[3] .. string.sub(record, #token + 1), 'KEEPTTL')
announce(shared_key(address) or address)
return 1

--- release(session, address, id)
call('HDEL', prefix .. 'session:' .. ARGV[1], ARGV[3])
remove(ARGV[2], ARGV[3])

--- read(key, last byte) -> {{record, ms left}, ...}
require_primary()
local key, found = ARGV[1], {}
local function collect(name)
  local left = call('PTTL', name)
  if left ~= -2 then found[#found + 1] = {call('GETRANGE', name, 0, ARGV[2]), left} end
  return left ~= -2
end
collect(prefix .. key)
for _, id in ipairs(call('SMEMBERS', prefix .. 'ids:' .. key)) do
  if not collect(prefix .. key .. '/' .. id) then call('SREM', prefix .. 'ids:' .. key, id) end
end
return found

--- load(key) -> {token, sequence, value}
require_primary()
return call('HMGET', prefix .. 'value:' .. ARGV[1], 'token', 'sequence', 'value')

--- store(key, id, sequence, value, token) -> whether it is stored. With a token, it copies a value that already was.
require_primary()
local name, token, holder = prefix .. 'value:' .. ARGV[1], peek(ARGV[1])
if ARGV[5] then token = ARGV[5] elseif holder ~= ARGV[2] then return 0 end
local old = call('HMGET', name, 'token', 'sequence')
if tonumber(old[1] or 0) > tonumber(token) then return 0 end
-- A request that timed out may arrive after its successor.
if old[1] == token and tonumber(old[2]) > tonumber(ARGV[3]) then return 1 end
call('HSET', name, 'token', token, 'sequence', ARGV[3], 'value', ARGV[4])
announce(ARGV[1])
return 1

--- scan(kind, cursor) -> {cursor, names}
require_primary()
return call('SCAN', ARGV[2], 'MATCH', prefix .. '*' .. ARGV[1] .. '/*', 'COUNT', 2000)

--- probe()
-- Something for WAIT to wait for. A full server lets a script that began with a deletion go on writing.
require_primary()
call('SET', prefix .. 'probe', '', 'PX', 1000)

--- epoch(replication id) -> the ms since this script first saw that id
require_primary()
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local id, since = string.match(call('GET', prefix .. 'epoch') or '', '^(%x+) (%d+)$')
if id == ARGV[1] and now >= tonumber(since) then return now - since end
call('SET', prefix .. 'epoch', string.format('%s %d', ARGV[1], now))
return 0
