input: ${LAKE}/flights/
output: ${LAKE}/models/flights/
window: {column: date, end: "${END}"}
analyses:
  delay_drivers:
    method: selective_lasso
    target: arr_delay
    features: [dep_delay, distance, carrier, origin]
