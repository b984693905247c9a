# The scheduler, the workers and their network policy. Apply ../job or ../cluster, not this directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cluster.yaml
  - network-policy.yaml
