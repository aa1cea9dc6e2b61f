-- What the end of a job, or its return, does to the jobs that wait for it.

local function reopen(ended)
  write('ZREM', shelf_of(ended.processor, ended.state), ended.id)
  supersede(ended)
end

function ties.start_afresh(ended)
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

function ties.revive_dependents(run)
  local revived = {run}
  for _, parent in ipairs(revived) do
    for_each_child(parent, function(child)
      adjust(child, 'broken', -1)
      touch(child)
      if child.more.doomed and not child.more.broken then
        local successor = ties.start_afresh(child)
        if successor.more.is_parent then revived[#revived + 1] = successor end
      end
    end)
  end
end

function ties.unblock(run)
  move(run, WAITING)
  enqueue(run)
end

local function doom(run, culprit)
  run.more.culprit, run.more.doomed = culprit, true
  conclude(run, FAILED)
  shelve(run)
end

local function meet(child)
  adjust(child, 'unmet', -1)
  touch(child)
  if child.state == PENDING and not (child.more.unmet or child.more.held) then ties.unblock(child) end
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

function ties.tell_dependents(run, doomed)
  if run.state == SUCCESS then for_each_child(run, meet) else doom_dependents(run, doomed) end
end
