-- For wrk: post the image that follows `--`, then print the answers, the failures and the median microseconds.
function init(arguments)
  wrk.method, wrk.body = "POST", assert(io.open(arguments[1], "rb")):read("*a")
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(string.format("%d %d %d", summary.requests, failed, latency:percentile(50)))
end
