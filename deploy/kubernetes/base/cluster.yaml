apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: distinf
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      # Service links would add variables such as DASK_PORT, which Dask reads as settings.
      enableServiceLinks: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      volumes: &scratch
        - {name: tmp, emptyDir: {}}
      containers:
        - name: scheduler
          image: dask-distinf
          # `args`, never `command`: the image's entry point installs the compiled kernels.
          args: [dask, scheduler, "--host=$(COMM_ADDRESS)", "--dashboard-address=$(HTTP_ADDRESS)", --no-dashboard]
          env:
            - {name: COMM_ADDRESS, value: "tcp://0.0.0.0:8786"}
            - {name: HTTP_ADDRESS, value: "0.0.0.0:8787"}
            # The operator scales through the HTTP API, which is independent of its Dask version.
            - name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES
              value: "['distributed.http.health', 'distributed.http.scheduler.api', 'distributed.http.scheduler.prometheus']"
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: &container-security
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &scratch-mount
            - {name: tmp, mountPath: /tmp}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: distinf
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: *pod-security
      volumes: *scratch
      containers:
        - name: worker
          image: dask-distinf
          # The operator sets DASK_SCHEDULER_ADDRESS and DASK_WORKER_NAME.
          args:
            - dask
            - worker
            - $(DASK_SCHEDULER_ADDRESS)
            - --name=$(DASK_WORKER_NAME)
            - --host=$(POD_IP)
            - --nthreads=$(CORES)
            - --memory-limit=$(MEMORY)
            - --dashboard-address=$(POD_IP):0
            - --no-dashboard
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: CORES, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
            - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
            # One task runs per core, so each gets one BLAS thread.
            - {name: OMP_NUM_THREADS, value: "1"}
            - {name: OPENBLAS_NUM_THREADS, value: "1"}
            - {name: MKL_NUM_THREADS, value: "1"}
          envFrom:
            - secretRef: {name: distinf-storage}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: *container-security
          volumeMounts: *scratch-mount
