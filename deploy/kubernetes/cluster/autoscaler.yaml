apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: distinf
spec:
  cluster: distinf
  minimum: 1
  maximum: 10
