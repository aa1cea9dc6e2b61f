-- Coalescing keys. Each has up to three entries: `begun`, the job that has been claimed and has not
-- ended; `next`, the job that has never been claimed; and `lingers`, if `begun` was cancelled while
-- running and its handler may still be at work.

local keys = {}

local function key_named(name)
  local key = keys[name]
  if not key then
    local stored = send('HGET', PREFIX .. 'keys', name)
    key = stored and cmsgpack.unpack(stored) or {}
    keys[name] = key
  end
  return key
end

function ties.key_of(processor, text)
  local name = processor .. SEPARATOR .. text
  return key_named(name), name
end

local function save_key(key, name)
  if next(key) then
    write('HSET', PREFIX .. 'keys', name, cmsgpack.pack(key))
  else
    write('HDEL', PREFIX .. 'keys', name)
  end
end

function ties.is_behind_key(run)
  local key = ties.key_of(run.processor, run.more.key)
  return key.begun and key.next == run.id
end

local function take_key(run)
  local key, name = ties.key_of(run.processor, run.more.key)
  key.next = run.id
  save_key(key, name)
end

function ties.begin_key(run)
  local key, name = ties.key_of(run.processor, run.more.key)
  if key.next == run.id then
    key.begun, key.next = run.id, nil
    save_key(key, name)
  end
end

local function pass_key_on(key, name)
  key.begun, key.lingers = nil, nil
  save_key(key, name)
  if key.next then enqueue(latest(key.next)) end
end

function ties.give_up_key(run)
  local key, name = ties.key_of(run.processor, run.more.key)
  if key.next == run.id then
    key.next = nil
    save_key(key, name)
  elseif not key.lingers then
    pass_key_on(key, name)
  end
end

-- A hold stands apart from its run, which may be followed or pruned while the handler is still at work.
function ties.begin_hold(run)
  local key, name = ties.key_of(run.processor, run.more.key)
  local line = line_of(run.processor)
  key.lingers, line.holds = true, line.holds + 1
  save_key(key, name)
  local hold = {key = name, processor = run.processor, lease = run.lease}
  write('HSET', PREFIX .. 'holds', tagged(run.seq, run.id), cmsgpack.pack(hold))
end

function ties.hold_of(seq, id)
  local stored = send('HGET', PREFIX .. 'holds', tagged(seq, id))
  return stored and cmsgpack.unpack(stored)
end

function ties.end_hold(seq, id)
  local hold = ties.hold_of(seq, id)
  if not hold then return end
  local line = line_of(hold.processor)
  line.holds = line.holds - 1
  write('HDEL', PREFIX .. 'holds', tagged(seq, id))
  write('ZREM', LEASES, tagged(seq, id))
  changed[#changed + 1] = id
  pass_key_on(key_named(hold.key), hold.key)
end
