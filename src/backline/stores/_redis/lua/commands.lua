-- A command costs far more than an argument does, so writes to one key are gathered into one command.
-- They keep their order, and are sent before that key is read.

-- Lua unpacks at most 8,000 values.
local MOST_ARGUMENTS = 2000
local gathered = {}

local function write(command, key, first, second)
  local queue = gathered[key]
  if queue then
    local size = queue.size
    if queue[1] == command and size < MOST_ARGUMENTS then
      queue[size + 1] = first
      if second then queue[size + 2], queue.size = second, size + 2 else queue.size = size + 1 end
      return
    end
    call(unpack(queue))
  end
  gathered[key] = {command, key, first, second, size = second and 4 or 3}
  tally.wrote = true
end

local function send(command, key, ...)
  local queue = gathered[key]
  if queue then
    gathered[key] = nil
    call(unpack(queue))
  end
  return call(command, key, ...)
end

local function flush()
  for _, queue in pairs(gathered) do call(unpack(queue)) end
  gathered = {}
end

-- The values of any number of a hash's fields, with false for those that are missing.
local function read_fields(key, fields)
  local count = #fields
  if count == 0 then return fields end
  local values = send('HMGET', key, unpack(fields, 1, math.min(count, MOST_ARGUMENTS)))
  for done = MOST_ARGUMENTS, count - 1, MOST_ARGUMENTS do
    local part = call('HMGET', key, unpack(fields, done + 1, math.min(count, done + MOST_ARGUMENTS)))
    for i = 1, #part do values[done + i] = part[i] end
  end
  return values
end

local function is_spent()
  return tally.runs >= MOST_RUNS or tally.bytes >= MOST_BYTES
end
