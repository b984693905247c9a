# A peer that reaches a Dask port can run code with the workers' credentials, so ingress is restricted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distinf
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: distinf}
  policyTypes: [Ingress]
  ingress:
    # Pods of the same Dask cluster.
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: distinf}
    # The operator, to scale the cluster.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
      ports:
        - port: 8786
        - port: 8787
    # Pods of this namespace that are labeled as clients, such as Airflow's workers.
    - from:
        - podSelector:
            matchLabels: {dask-distinf/client-of: distinf}
      ports:
        - port: 8786
