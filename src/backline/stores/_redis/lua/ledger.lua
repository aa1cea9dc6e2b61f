-- What follows from each change to a job. The rules are those of the memory store's ledger.

local function copy(original)
  local duplicate = {}
  for name, value in pairs(original) do duplicate[name] = value end
  return duplicate
end

-- Store a run, waiting or pending, as the latest of its job.
local function insert(run)
  local line = line_of(run.processor)
  tally.seq = tally.seq + 1
  run.seq, loaded[run.id] = tally.seq, run
  line[run.state] = line[run.state] + 1
  touch(run)
  if run.state == WAITING then enqueue(run) end
end

-- Take a job's latest run out of the counts, to make way for another.
local function supersede(run)
  local line = line_of(run.processor)
  line[run.state] = line[run.state] - 1
  archive(run)
end

local function reopen(ended)
  write('ZREM', shelf_of(ended.processor, ended.state), ended.id)
  supersede(ended)
end

-- The job's next run, with the same attempt and stalls. It is not stored yet.
local function successor_of(run, run_at)
  local more = copy(run.more)
  more.number = (more.number or 1) + 1
  more.progress, more.failure, more.culprit, more.stalled, more.doomed = nil, nil, nil, nil, nil
  more.backoff, more.spared = nil, nil
  more.linked = more.after and (more.linked or run.seq)
  return new_run(run.id, run.processor, run.size, run_at, more)
end

local function start_afresh(ended)
  local run = successor_of(ended, now)
  local more = run.more
  more.attempt, more.stalls, more.last_chance = nil, nil, nil
  if more.after then
    pin_parents(run, parents_of(run))
    if more.unmet then run.state = PENDING end
  end
  if more.key then take_key(run) end
  reopen(ended)
  insert(run)
  return run
end

local function revive_dependents(run)
  local revived = {run}
  for _, parent in ipairs(revived) do
    for_each_child(parent, function(child)
      adjust(child, 'broken', -1)
      touch(child)
      if child.more.doomed and not child.more.broken then
        local successor = start_afresh(child)
        if successor.more.is_parent then revived[#revived + 1] = successor end
      end
    end)
  end
end

local function unblock(run)
  move(run, WAITING)
  enqueue(run)
end

local function conclude(run, state)
  move(run, state)
  run.finished = now
end

-- File a job whose latest run has just been concluded.
local function shelve(run)
  put_on_shelf(run)
  if run.more.key then give_up_key(run) end
  if run.more.after then unpin_parents(run) end
end

local function doom(run, culprit)
  run.more.culprit, run.more.doomed = culprit, true
  conclude(run, FAILED)
  shelve(run)
end

local function meet(child)
  adjust(child, 'unmet', -1)
  touch(child)
  if child.state == PENDING and not (child.more.unmet or child.more.held) then unblock(child) end
end

local function doom_dependents(run, doomed)
  local broken = {run}
  for _, parent in ipairs(broken) do
    for_each_child(parent, function(child)
      adjust(child, 'broken', 1)
      touch(child)
      if child.state == PENDING then
        doom(child, parent.id)
        doomed[#doomed + 1] = child.id
        if child.more.is_parent then broken[#broken + 1] = child end
      end
    end)
  end
end

-- End a job, and list in `doomed` those that fail with it.
local function finish(run, state, doomed)
  conclude(run, state)
  shelve(run)
  if not run.more.is_parent then return end
  if state == SUCCESS then for_each_child(run, meet) else doom_dependents(run, doomed) end
end

local function fail_and_follow(run, successor)
  conclude(run, FAILED)
  supersede(run)
  insert(successor)
end
