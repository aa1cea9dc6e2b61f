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

-- The job's next run, with the same attempt and stalls. It is not stored yet.
local function successor_of(run, run_at)
  local more = copy(run.more)
  more.number = (more.number or 1) + 1
  more.progress, more.failure, more.culprit, more.stalled, more.doomed = nil, nil, nil, nil, nil
  more.backoff, more.spared = nil, nil
  more.linked = more.after and (more.linked or run.seq)
  return new_run(run.id, run.processor, run.size, run_at, more)
end

local function conclude(run, state)
  move(run, state)
  run.finished = now
end

-- File a job whose latest run has just been concluded.
local function shelve(run)
  put_on_shelf(run)
  if run.more.key then ties.give_up_key(run) end
  if run.more.after then ties.unpin_parents(run) end
end

-- End a job, and list in `doomed` those that fail with it.
local function finish(run, state, doomed)
  conclude(run, state)
  shelve(run)
  if run.more.is_parent then ties.tell_dependents(run, doomed) end
end

local function fail_and_follow(run, successor)
  conclude(run, FAILED)
  supersede(run)
  insert(successor)
end
