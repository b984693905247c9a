apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distinf-job
spec:
  cluster:
    spec: {}  # filled in from ../base/cluster.yaml
  job:
    spec:
      # The operator's default, OnFailure, would keep the cluster running for a job that always fails.
      restartPolicy: Never
      activeDeadlineSeconds: 21600
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: job, configMap: {name: distinf-job}}
      containers:
        - name: runner
          image: dask-distinf
          # The operator sets DASK_SCHEDULER_ADDRESS.
          args: [dask-distinf, run, /etc/distinf/job.yaml, --verbose]
          env:
            # The scheduler's Pod may still be waiting for a node.
            - {name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s}
          envFrom:
            - secretRef: {name: distinf-storage}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: job, mountPath: /etc/distinf, readOnly: true}
