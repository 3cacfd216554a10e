--- survey(new generation, doubted generation, highest token seen, evidence...) -> see Register.report
-- Starts a new generation if the register may have lost something, and acts on a witness's evidence.
-- It follows the preamble of scripts.lua.
require_primary()

local server, replication, commands = info('server'), info('replication'), info('commandstats')
local run, promotion = field(server, 'run_id'), field(replication, 'master_replid2')
local swaps = string.match(commands, 'cmdstat_swapdb:calls=(%d+)') or 0
local history = run and promotion and run .. ' ' .. promotion .. ' ' .. swaps or ''
local replid = string.match(replication, 'master_replid:%x+') or ''

-- The ms for which this server can prove that it has lost no register.
local function intact_for()
  local policy = field(info('memory'), 'maxmemory_policy')
  if history == '' or string.find(promotion, '[^0]') or not (policy and string.find(commands, 'cmdstat_')) then
    return 0
  end
  if string.find(policy, '^allkeys') and field(info('stats'), 'evicted_keys') ~= '0' then return 0 end
  -- Redis 6.2 does not say which subcommand of CONFIG it was.
  for _, command in ipairs({'flush', 'swapdb', 'config|resetstat', 'config:'}) do
    if string.find(commands, 'cmdstat_' .. command, 1, true) then return 0 end
  end
  return math.max((field(server, 'uptime_in_seconds') or 0) - 1, 0) * 1000 -- a difference of two whole seconds
end

local highest, counter = tonumber(ARGV[3]), tonumber(call('GET', prefix .. 'token') or 0)
-- A release that changes the register's layout says so in `v`, which is absent until then.
local generation, recorded, version = unpack(call('HMGET', register, 'generation', 'history', 'v'))
if version or (not generation and #call('HGETALL', register) > 0) then
  return redis.error_reply('FORMAT the register is in a format that this release of leaderlib cannot read')
end
if not generation then
  local age = highest == 0 and intact_for() or 0 -- a caller that has been here before knows that this is a loss
  call('HSET', register, 'generation', ARGV[1], 'history', history, 'age', digits(age))
  call('HSET', register, 'stamp', 0, 'ttls', '', 'longest', 0, 'swept', 0, 'silence', '0 0')
elseif generation == ARGV[2] or (history ~= '' and history ~= recorded) then -- this may be an older copy
  call('HSET', register, 'generation', ARGV[1], 'history', history, 'age', 0, 'silence', '0 0')
end
-- A first replica changes the replication id too, with nothing lost.
if call('HGET', register, 'replid') ~= replid then call('HSET', register, 'replid', replid) end
-- If the counter is lost while the clock is behind it, go past what may have been granted since the caller looked.
if counter < highest and microseconds() < highest then
  counter = highest + 1000000
  call('SET', prefix .. 'token', digits(counter))
end

local function is_idle(session)
  local fields = call('HGETALL', prefix .. 'session:' .. session)
  return #fields == 2 and fields[1] == ':ttl' -- without that field, its list of claims has been evicted
end

-- A session ends once it has been witnessed silent for its TTL. If it is overdue too, its longest lease is enough, and
-- nothing is needed if it has no claims.
local function sweep(expired, now)
  local lowest, longest, first_overdue, last_overdue = {}, 0, math.huge, 0
  for _, session in ipairs(call('SMEMBERS', prefix .. 'sessions')) do
    local state = call('HGET', register, 'session:' .. session)
    local ttl, lease, number = string.match(state or '', '^(%d+) (%d+) (%d+)')
    local overdue = state and select(2, by_the_clock(state))
    local needed = overdue and lease ~= '0' and lease or ttl
    if not state or tonumber(number) <= math.max(expired[ttl] or -1, expired[needed] or -1)
      or (overdue and is_idle(session)) then
      close(session)
    else
      for _, each in ipairs({ttl, needed}) do lowest[each] = math.min(lowest[each] or number, number) end
      longest = math.max(longest, lease)
      if overdue then first_overdue, last_overdue = math.min(first_overdue, number), math.max(last_overdue, number) end
    end
  end
  if first_overdue > tonumber(string.match(call('HGET', register, 'silence'), '^%d+')) then
    call('HSET', register, 'silence', digits(last_overdue) .. ' 0')
  end
  local ttls = ''
  for ttl, number in pairs(lowest) do ttls = ttls .. ' ' .. ttl .. ':' .. digits(number) end
  call('HSET', register, 'ttls', ttls, 'longest', longest, 'swept', digits(now))
end

local age, ttls, swept, silence
generation, age, ttls, swept, silence = unpack(call('HMGET', register, 'generation', 'age', 'ttls', 'swept', 'silence'))
local expired, now = {}, microseconds() / 1000
for i = 4, #ARGV do -- "<generation> <age> <silent stamp> <its ms> <ttl>:<stamp> ..."
  local subject, witnessed, silent, ms = string.match(ARGV[i], '^(%S+) (%d+) (%d+) (%d+)')
  if subject == generation then
    if tonumber(age) < math.min(witnessed, LONGEST_GUARD) then call('HSET', register, 'age', witnessed) end
    if silent ~= '0' and tonumber(string.match(silence, '^' .. silent .. ' (%d+)') or ms) < tonumber(ms) then
      call('HSET', register, 'silence', silent .. ' ' .. ms)
    end
    for ttl, number in string.gmatch(ARGV[i], '(%d+):(%d+)') do expired[ttl] = tonumber(number) end
  end
end
-- The sessions are read only when one may have ended, or every ten seconds, however many processes survey them.
local due = math.abs(now - swept) > 10000
for ttl, lowest in string.gmatch(ttls, '(%d+):(%d+)') do due = due or tonumber(lowest) <= (expired[ttl] or -1) end
if due then sweep(expired, now) end
return {counter, unpack(call('HMGET', register, 'generation', 'history', 'age', 'stamp', 'ttls', 'longest', 'silence'))}
