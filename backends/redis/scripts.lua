-- Every script is this preamble and one of the sections below, or survey.lua.
--
-- The one declared key is the namespace's prefix, and it never exists. It routes the script in a Cluster, and while
-- the slot is being moved it makes the old node refuse the whole script, which would otherwise see half of the keys.
local prefix, call = KEYS[1], redis.call

-- A claim is stored twice. Its own key expires, and so may be evicted, or go when the clock steps. Its entry in the
-- register, "<session> <record>", does not. The register is one key, so that it is kept whole or lost whole.
local register = prefix .. 'register'

-- A record is "<token> <data>". Its address is its key, or key/id if it is shared; so is its channel's name.
local function parse(record)
  return string.match(record or '', '^(%d+) {"id":"([^"]*)"')
end

local function parse_entry(entry)
  return string.match(entry or '', '^%S+ (%d+) {"id":"([^"]*)"')
end

local function peek(address)
  return parse(call('GETRANGE', prefix .. address, '0', '139'))
end

local function shared_key(address)
  return string.match(address, '^([^/]*/[^/]*)/')
end

local function microseconds()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end

local function digits(number) -- Lua itself would print an exponent
  return string.format('%d', number)
end

-- An ACL may forbid the channel, and a hint is not worth failing for.
local function announce(topic)
  redis.pcall('PUBLISH', prefix .. topic, '')
end

-- A replica would answer a script that only reads. This write changes nothing, and a replica refuses it.
local function require_primary()
  call('DEL', prefix)
end

-- The index of a key's shared records. It expires only if format 1 has said so, and then after the last of them.
local function index(key, id, ttl)
  local ids = prefix .. 'ids:' .. key
  call('SADD', ids, id)
  local left = call('PTTL', ids)
  if left >= 0 and left < tonumber(ttl) then call('PEXPIRE', ids, ttl) end
end

-- Asked here, INFO is that of the server which has the data, whatever a proxy in front of it says.
local function info(section)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text or ''
end

local function field(text, name)
  return string.match(text, '\n' .. name .. ':([^\r]*)')
end

-- A session's field in the register is "<ttl> <longest lease> <stamp> <time of the stamp>".
local function stamp(session, state)
  local now = microseconds()
  local number = digits(math.max(now, call('HGET', register, 'stamp') + 1))
  state = string.match(state, '^%d+ %d+') .. ' ' .. number .. ' ' .. digits(now / 1000)
  call('HSET', register, 'stamp', number, 'session:' .. session, state)
  call('SADD', prefix .. 'sessions', session)
  return number
end

-- The ms for which a session looks alive, and whether it is overdue. The clock may have stepped, so a survey decides.
local function by_the_clock(state)
  local ttl, time = string.match(state, '^(%d+) %d+ %d+ (%d+)')
  local silent = math.floor(microseconds() / 1000) - time
  return ttl + SLACK - silent, silent < -SLACK or silent > ttl + SLACK
end

-- The record at an address, given its key's value and its entry, and the ms for which it looks alive, or OVERDUE.
local function standing(address, value, entry)
  local session, record = string.match(entry or '', '^(%S+) (.*)')
  local state = session and call('HGET', register, 'session:' .. session)
  if state and (not value or select(2, parse(value)) == select(2, parse(record))) then
    local left, overdue = by_the_clock(state)
    return record, overdue and OVERDUE or left, session, state
  end
  if value then return value, call('PTTL', prefix .. address) end
  if entry and not parse_entry(entry) then return entry, -1 end -- what cannot be read may be a holder
end

-- `ttls` lists the silences after which a session may end, each with a stamp that no such session is below.
local function expect(silence, number)
  local ttls = call('HGET', register, 'ttls')
  for each, lowest in string.gmatch(ttls, '(%d+):(%d+)') do
    if each == silence and tonumber(lowest) <= tonumber(number) then return end
  end
  call('HSET', register, 'ttls', ttls .. ' ' .. silence .. ':' .. number)
end

local function remove(address, id)
  local token, holder = parse_entry(call('HGET', register, address))
  local found = holder == id and token
  if found then call('HDEL', register, address) end
  token, holder = peek(address)
  if holder == id then
    call('DEL', prefix .. address)
    found = token
  end
  if not found then return end
  local key = shared_key(address)
  if key then call('SREM', prefix .. 'ids:' .. key, id) end
  if found == '0' then return end -- announcing a withdrawn proposal would wake its own author, for ever
  announce(address)
  if key then announce(key) end
end

local function close(session)
  local claims = prefix .. 'session:' .. session
  local fields = call('HGETALL', claims)
  call('DEL', claims)
  call('HDEL', register, 'session:' .. session)
  call('SREM', prefix .. 'sessions', session)
  for i = 1, #fields, 2 do
    if fields[i] ~= ':ttl' then remove(fields[i + 1], fields[i]) end
  end
end

--- open(session, ttl, longest lease or 0) -> nil if there is no register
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
local session, ttl, lease = ARGV[1], ARGV[2], ARGV[3]
local longest = call('HGET', register, 'longest')
if not longest then return false end
call('HSET', prefix .. 'session:' .. session, ':ttl', ttl)
expect(ttl, stamp(session, ttl .. ' ' .. lease))
call('HSET', register, 'longest', math.max(longest, lease))
return 1

--- renew(session, stale ids...) -> the ids that stand, or nil if the session is gone
require_primary()
local session, claims = ARGV[1], prefix .. 'session:' .. ARGV[1]
local state, ttl = call('HGET', register, 'session:' .. session), call('HGET', claims, ':ttl')
if not (state and ttl) then return false end
for i = 2, #ARGV do
  local address = call('HGET', claims, ARGV[i])
  if address then remove(address, ARGV[i]) end
end
stamp(session, state)
local fields, kept = call('HGETALL', claims), {}

-- A key that has gone is put back. One that another has taken, which only format 1 would, is lost.
local function extend(address, id)
  local entry = call('HGET', register, address)
  if select(2, parse_entry(entry)) ~= id then return false end
  if select(2, peek(address)) == id then
    call('PEXPIRE', prefix .. address, ttl)
  elseif not call('SET', prefix .. address, string.sub(entry, #session + 2), 'NX', 'PX', ttl) then
    call('HDEL', register, address)
    return false
  end
  local key = shared_key(address)
  if key then index(key, id, ttl) end
  return true
end

for i = 1, #fields, 2 do
  local id = fields[i]
  if id ~= ':ttl' then
    if extend(fields[i + 1], id) then kept[#kept + 1] = id else call('HDEL', claims, id) end
  end
end
return table.concat(kept, ' ')

--- close(session)
close(ARGV[1])

--- claim(session, address, id, data, unless, guard, proposal) -> a token, {record, ms left}, nil, or a code
local session, address, id, proposal = ARGV[1], ARGV[2], ARGV[3], ARGV[7]
local state, entry, age, replid = unpack(call('HMGET', register, 'session:' .. session, address, 'age', 'replid'))
if not state then
  require_primary()
  return GONE
end
local name, key, counter, ttl = prefix .. address, shared_key(address), prefix .. 'token', string.match(state, '^%d+')
local value, reserved, last = unpack(call('MGET', name, prefix .. ARGV[5], counter))
-- Redlock's last renewal may have missed this server.
if proposal then stamp(session, state) end
if value or entry then
  local record, left, holder, holder_state = standing(address, value, entry)
  if record then
    require_primary()
    if select(2, parse(record)) == id then
      call('SET', name, record, 'PX', ttl)
    elseif left == OVERDUE then
      local lease, number = string.match(holder_state, '^%d+ (%d+) (%d+)')
      if lease ~= '0' then expect(lease, number) end
      if call('HGET', register, 'silence') == '0 0' then call('HSET', register, 'silence', number .. ' 0') end
      call('SADD', prefix .. 'sessions', holder) -- in case that has been evicted
      return OVERDUE
    end
    return {record, left}
  end
end
if reserved then
  require_primary()
  return false
end
-- Every restart and promotion changes the replication id, and need not break this caller's connection.
local guard = key and 0 or tonumber(ARGV[6])
if guard > 0 and (tonumber(age) < guard or not string.find(info('replication'), replid, 1, true)) then
  require_primary()
  return GUARDED
end
-- The clock keeps tokens rising when the counter is lost, and the counter when the clock goes back.
local token = math.max(microseconds(), (last or 0) + 1)
local record = (proposal and '0' or digits(token)) .. ' ' .. ARGV[4]
call('SET', counter, digits(token))
call('SET', name, record, 'NX', 'PX', ttl)
call('HSET', register, address, session .. ' ' .. record)
call('HSET', prefix .. 'session:' .. session, id, address)
if key then index(key, id, ttl) end
if not proposal then announce(key or address) end
return token

--- seal(address, id, token) -> whether the proposal stood, and so has become a record with this token
local address, counter = ARGV[1], prefix .. 'token'
if tonumber(call('GET', counter) or 0) < tonumber(ARGV[3]) then call('SET', counter, ARGV[3]) end
local entry = call('HGET', register, address)
if select(2, parse_entry(entry)) ~= ARGV[2] then return 0 end
local session, data = string.match(entry, '^(%S+) %d+ (.*)')
call('HSET', register, address, session .. ' ' .. ARGV[3] .. ' ' .. data)
if select(2, peek(address)) == ARGV[2] then call('SET', prefix .. address, ARGV[3] .. ' ' .. data, 'KEEPTTL') end
announce(shared_key(address) or address)
return 1

--- release(session, address, id)
call('HDEL', prefix .. 'session:' .. ARGV[1], ARGV[3])
remove(ARGV[2], ARGV[3])

--- read(key, last byte) -> {{record, ms left}, ...}
require_primary()
local key, found = ARGV[1], {}
local function collect(address)
  local record, left = standing(address, call('GET', prefix .. address), call('HGET', register, address))
  if record then found[#found + 1] = {string.sub(record, 1, ARGV[2]), left} end
  return record
end
collect(key)
for _, id in ipairs(call('SMEMBERS', prefix .. 'ids:' .. key)) do
  if not collect(key .. '/' .. id) then call('SREM', prefix .. 'ids:' .. key, id) end
end
return found

--- load(key) -> {token, sequence, value}
require_primary()
return call('HMGET', prefix .. 'value:' .. ARGV[1], 'token', 'sequence', 'value')

--- store(key, id, sequence, value, token) -> whether it is stored. With a token, it copies a value that already was.
require_primary()
local key, name = ARGV[1], prefix .. 'value:' .. ARGV[1]
local token, holder = parse((standing(key, call('GET', prefix .. key), call('HGET', register, key))))
if ARGV[5] then token = ARGV[5] elseif holder ~= ARGV[2] then return 0 end
local old = call('HMGET', name, 'token', 'sequence')
if tonumber(old[1] or 0) > tonumber(token) then return 0 end
-- A request that timed out may arrive after its successor.
if old[1] == token and tonumber(old[2]) > tonumber(ARGV[3]) then return 1 end
call('HSET', name, 'token', token, 'sequence', ARGV[3], 'value', ARGV[4])
announce(key)
return 1

--- scan(kind, cursor) -> {cursor, names}
require_primary()
return call('SCAN', ARGV[2], 'MATCH', prefix .. '*' .. ARGV[1] .. '/*', 'COUNT', 2000)

--- probe()
-- Something for WAIT to wait for. A full server lets a script that began with a deletion go on writing.
require_primary()
call('SET', prefix .. 'probe', '', 'PX', 1000)
