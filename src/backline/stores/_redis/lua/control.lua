-- Operations by which a user steers one job or one processor.

local function withdraw(run)
  local line = line_of(run.processor)
  if run.spot == IN_LINE then
    line.in_line = line.in_line - 1
    save_newcomers(line)
    write('ZREM', line.key, tagged(run.place, run.id))
  elseif run.spot == ON_LAST_CHANCE then
    line.on_last_chance = line.on_last_chance - 1
    write('ZREM', PREFIX .. 'last:' .. run.processor, tagged(run.place, run.id))
  elseif run.spot == DELAYED then
    leave_delayed(run, line)
    find_next_due(run.processor, line)
  end
  run.spot = NOWHERE
end

function operations.cancel(id)
  local run, doomed = latest(id), {}
  if not run then return {refused = 'unknown', id = id} end
  if run.state > RUNNING then return {false, doomed} end
  if run.state == RUNNING then
    revoked[#revoked + 1] = id
    if run.more.key then ties.begin_hold(run) else write('ZREM', LEASES, tagged(run.seq, id)) end
  end
  withdraw(run)
  finish(run, CANCELLED, doomed)
  spend(run)
  return {export({run}), doomed}
end

function operations.release(id)
  local run = latest(id)
  if not run then return {refused = 'unknown', id = id} end
  if run.state ~= PENDING or not run.more.held then return {refused = 'not_held', run = export({run})} end
  run.more.held = nil
  touch(run)
  if not run.more.unmet then ties.unblock(run) end
  spend(run)
  return export({run})
end

local function why_not_retry(run)
  if run.state < FAILED then return 'not_retryable' end
  if run.more.broken then return 'parent_has_failed' end
  if run.more.key and ties.key_of(run.processor, run.more.key).next then return 'key_is_taken' end
end

function operations.retry(id)
  local ended = latest(id)
  if not ended then return {refused = 'unknown', id = id} end
  local reason = why_not_retry(ended)
  if reason then return {refused = reason, run = export({ended})} end
  ended.more.held = nil
  local run = ties.start_afresh(ended)
  ties.revive_dependents(run)
  spend(run)
  return export({run})
end

function operations.pause(processor, paused)
  line_of(processor).paused, work[processor] = paused, true
  return {}
end
