-- Who waits for whom. A child's latest run counts its parents that have not succeeded (`unmet`) and those
-- of them that are failed or cancelled (`broken`), so a parent's end never reads a list of parents.
-- A count of 0 is left out of the record.

local EDGES, PINS = PREFIX .. 'edges', PREFIX .. 'pins'

local function adjust(run, name, step)
  local total = (run.more[name] or 0) + step
  run.more[name] = total ~= 0 and total or nil
end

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
      write('ZADD', PINS, '0', parent_id .. SEPARATOR .. run.id)
      if not parent.more.is_parent then
        parent.more.is_parent = true
        touch(parent)
      end
    end
  end
end

function ties.is_pinned(run)
  local low, high = under(run.id)
  return send('ZRANGE', PINS, low, high, 'BYLEX', 'LIMIT', 0, 1)[1] ~= nil
end

-- Parents that only this job has kept from being pruned go back on their shelves.
function ties.unpin_parents(run)
  local parent_ids = parents_of(run)
  preload(parent_ids)
  for _, parent_id in ipairs(parent_ids) do
    write('ZREM', PINS, parent_id .. SEPARATOR .. run.id)
    local parent = loaded[parent_id]
    if parent and parent.more.spared and not ties.is_pinned(parent) then
      parent.more.spared = nil
      touch(parent)
      put_on_shelf(parent, true)
    end
  end
end

-- Tie a job that is about to be inserted to its parents. Return the first that is failed or cancelled.
local function link(run, parent_ids)
  local seen, culprit = {}, nil
  run.seq = tally.seq + 1
  pin_parents(run, parent_ids)
  for _, parent_id in ipairs(parent_ids) do
    local state = loaded[parent_id].state
    if state ~= SUCCESS and not seen[parent_id] then
      seen[parent_id] = true
      write('ZADD', EDGES, '0', edge(parent_id, run))
      adjust(run, 'unmet', 1)
      if state > SUCCESS then
        adjust(run, 'broken', 1)
        culprit = culprit or parent_id
      end
    end
  end
  return culprit
end

function ties.unlink(run)
  for _, parent_id in ipairs(parents_of(run)) do write('ZREM', EDGES, edge(parent_id, run)) end
end

-- The job is being deleted. Its children go on counting it as what it last was.
function ties.orphan_children(run)
  send('ZREMRANGEBYLEX', EDGES, under(run.id))
end

-- Visit the jobs that count this one as unmet, in the order of their arrival.
local function for_each_child(run, visit)
  if not run.more.is_parent then return end
  local low, high = under(run.id)
  while true do
    local ids = send('ZRANGE', EDGES, low, high, 'BYLEX', 'LIMIT', '0', RUNS_AT_A_TIME)
    if #ids == 0 then return end
    low = '(' .. ids[#ids]
    for i = 1, #ids do ids[i] = ids[i]:sub(#run.id + 10) end
    local borrowed = preload(ids)
    for i = 1, #ids do visit(loaded[ids[i]]) end
    tally.runs = tally.runs + #ids
    if #ids < RUNS_AT_A_TIME then return end
    unload(borrowed)
  end
end
