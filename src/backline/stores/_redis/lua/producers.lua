-- An operation answers with a list, or with a table that names why it was `refused` and did nothing.
--
-- `add` takes columns: ids, payloads, and for each job the number of its shape. A shape is what jobs can
-- share: processor, and unless the terms are the default, terms, delay, at and after.

local function duplicate_of(id, shape)
  if not shape.terms then return false end
  if shape.terms.key then
    local waiting = key_of(shape.processor, shape.terms.key).next
    return waiting and latest(waiting)
  end
  local known = latest(id)
  return known and known.state ~= CANCELLED and known
end

local function check_admission(ids, shape_numbers, shapes, limits)
  local earlier, keys_taken = {}, {}
  for i = 1, #ids do
    local shape = shapes[shape_numbers[i]]
    local limit = limits[shape.processor]
    if shape.after then
      for _, parent_id in ipairs(shape.after) do
        if not (earlier[parent_id] or latest(parent_id)) then return {refused = 'unknown', id = parent_id} end
      end
    elseif limit and line_of(shape.processor)[WAITING] >= limit then
      if not (shape.terms and shape.terms.held or duplicate_of(ids[i], shape)) then
        return {refused = 'queue_full', processor = shape.processor, limit = limit}
      end
    end
    -- A job that merges into another is never stored under its own id, so it cannot be a parent.
    local key = shape.terms and shape.terms.key and key_of(shape.processor, shape.terms.key)
    if not (key and (key.next or keys_taken[key])) then earlier[ids[i]] = true end
    if key then keys_taken[key] = true end
  end
end

local function merge(run, payload, headers)
  -- Earlier runs keep the payload that they had.
  run.more.edition, run.more.headers, run.size = run.more.number, headers, #payload
  touch(run)
  write('HSET', PAYLOADS, field_of(run.id, run.more.edition), payload)
end

local function insert_with_terms(id, size, shape)
  local more = copy(shape.terms)
  local run = new_run(id, shape.processor, size, shape.at or now + (shape.delay or 0), more)
  local cancelled, culprit = latest(id), nil
  if cancelled then
    if cancelled.more.after then unlink(cancelled) end
    more.number = (cancelled.more.number or 1) + 1
    more.edition = more.number
  end
  if shape.after then
    write('HSET', PARENTS, field_of(id, more.edition), cmsgpack.pack(shape.after))
    culprit = link(run, shape.after)
  end
  if more.held or more.unmet then run.state = PENDING end
  if more.key then take_key(run) end
  if cancelled then
    more.is_parent = cancelled.more.is_parent
    reopen(cancelled)
  end
  insert(run)
  if culprit then doom(run, culprit) elseif cancelled then revive_dependents(run) end
  return run
end

-- The client takes each new run to be a waiting first run with the next seq, unless `stamps` says otherwise.
local function add_one(index, id, payload, shape, stamps)
  local expected_seq, run = tally.seq + 1, nil
  if shape.terms then
    run = insert_with_terms(id, #payload, shape)
  else
    run = new_run(id, shape.processor, #payload, now, {})
    insert(run)
  end
  local more = run.more
  write('HSET', PAYLOADS, field_of(id, more.edition), payload)
  if run.state ~= WAITING or more.number then
    local revived = tally.seq - expected_seq
    stamps[#stamps + 1] = {index, run.state, more.number or 1, more.culprit or false, revived}
  end
end

function operations.add(ids, payloads, shape_numbers, shapes, limits, has_terms)
  if tally.full and #ids > 0 then return {refused = 'memory_full'} end
  local refusal = (has_terms or next(limits)) and check_admission(ids, shape_numbers, shapes, limits)
  if refusal then return refusal end
  local last_seq, stamps, duplicates, known_ids, known_numbers = tally.seq, {}, {}, {}, {}
  for first = 1, #ids, RUNS_AT_A_TIME do
    local last = math.min(first + RUNS_AT_A_TIME - 1, #ids)
    if first > 1 then unload() end
    if has_terms then preload(ids, first, last) end
    for i = first, last do
      local shape = shapes[shape_numbers[i]]
      local known = duplicate_of(ids[i], shape)
      if known then
        if shape.terms.key then merge(known, payloads[i], shape.terms.headers) end
        if not known_numbers[known.id] then
          known_ids[#known_ids + 1] = known.id
          known_numbers[known.id] = #known_ids
        end
        duplicates[#duplicates + 1] = {i - 1, known_numbers[known.id] - 1}
      else
        add_one(i - 1, ids[i], payloads[i], shape, stamps)
      end
    end
  end
  tally.runs = tally.runs + #ids
  if #duplicates == 0 then return {now, last_seq, stamps, duplicates, false} end
  preload(known_ids)
  local known = {}
  for i, id in ipairs(known_ids) do known[i] = loaded[id] end
  return {now, last_seq, stamps, duplicates, export(known)}
end

function operations.advance(name, expected, value, jobs)
  local current, added = send('HGET', PREFIX .. 'cursors', name), false
  if value and current == expected then
    added = operations.add(unpack(jobs))
    if added.refused then return added end
    write('HSET', PREFIX .. 'cursors', name, value)
    current = value
  end
  return {current, now, added}
end
