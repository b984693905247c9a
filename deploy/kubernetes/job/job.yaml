# LAKE, such as s3://my-bucket, comes from the Secret distinf-storage.
input: ${LAKE}/flights/
output: ${LAKE}/models/flights/
analyses:
  delay_drivers:
    method: selective_lasso
    target: arr_delay
    features: [dep_delay, distance, carrier, origin]
