input: ${LAKE}/flights/
output: ${LAKE}/checks/flights/
analyses:
  last_day:
    method: drift_test
    features: [dep_delay, arr_delay, distance, carrier, origin]
    compare:
      column: date
      baseline: {start: "${START}", end: "${SPLIT}"}
      current: {start: "${SPLIT}", end: "${END}"}
    fail_below: 0.001
