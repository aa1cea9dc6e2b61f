-- Who waits for whom. A child's latest run counts its parents that have not succeeded (`unmet`) and those
-- of them that are failed or cancelled (`broken`), so a parent's end never reads a list of parents.

local function under(parent_id)
  return '[' .. parent_id .. SEPARATOR, '(' .. parent_id .. '\255'
end

-- Children are ordered by the seq of the run that they were added with, which later runs keep as `linked`.
local function edge(parent_id, child)
  return parent_id .. SEPARATOR .. tagged(child.more.linked or child.seq, child.id)
end

-- Keep the parents that are still stored from being pruned.
local function pin_parents(run, parent_ids)
  preload(parent_ids)
  for _, parent_id in ipairs(parent_ids) do
    local parent = loaded[parent_id]
    if parent then
      write('ZADD', PREFIX .. 'pins', '0', parent_id .. SEPARATOR .. run.id)
      if not parent.more.is_parent then
        parent.more.is_parent = true
        touch(parent)
      end
    end
  end
end

local function is_pinned(run)
  local low, high = under(run.id)
  return send('ZRANGE', PREFIX .. 'pins', low, high, 'BYLEX', 'LIMIT', 0, 1)[1] ~= nil
end

-- Parents that only this job has kept from being pruned go back on their shelves.
local function unpin_parents(run)
  local parent_ids = parents_of(run)
  preload(parent_ids)
  for _, parent_id in ipairs(parent_ids) do
    write('ZREM', PREFIX .. 'pins', parent_id .. SEPARATOR .. run.id)
    local parent = loaded[parent_id]
    if parent and parent.more.spared and not is_pinned(parent) then
      parent.more.spared = nil
      touch(parent)
      put_on_shelf(parent, true)
    end
  end
end

-- Tie a job that is about to be inserted to its parents. Return the first that is failed or cancelled.
local function link(run, parent_ids)
  local more, seen, culprit = run.more, {}, nil
  run.seq, more.unmet, more.broken = tally.seq + 1, 0, 0
  pin_parents(run, parent_ids)
  for _, parent_id in ipairs(parent_ids) do
    local state = loaded[parent_id].state
    if state ~= SUCCESS and not seen[parent_id] then
      seen[parent_id] = true
      write('ZADD', PREFIX .. 'edges', '0', edge(parent_id, run))
      more.unmet = more.unmet + 1
      if state > SUCCESS then more.broken, culprit = more.broken + 1, culprit or parent_id end
    end
  end
  return culprit
end

local function unlink(run)
  for _, parent_id in ipairs(parents_of(run)) do write('ZREM', PREFIX .. 'edges', edge(parent_id, run)) end
end

-- The ids of the jobs that count this one as unmet, in the order of their arrival. Their runs are loaded.
local function children_of(run)
  if not run.more.is_parent then return {} end
  local low, high = under(run.id)
  local ids = send('ZRANGE', PREFIX .. 'edges', low, high, 'BYLEX')
  for i = 1, #ids do ids[i] = ids[i]:sub(#run.id + 10) end
  preload(ids)
  tally.runs = tally.runs + #ids
  return ids
end
