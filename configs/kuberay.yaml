# Raysponse on Kubernetes, with GPU workers, PostgreSQL and Redis. It needs KubeRay 1.6 or later. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raysponse
spec:
  # KubeRay points this service at one cluster at a time, and moves it once a new cluster's models are loaded.
  serveService:
    metadata: {name: raysponse-api}
    spec:
      ports:
        - {name: serve, port: 8000, targetPort: serve}  # By name, so it leaves out the GPU pods, which get preempted.
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: 600  # The old cluster's time to finish its streams.
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}  # The secret holds the API key that this needs.
    # These make Serve's proxies as fast as they are under `raysponse serve`.
    controller_options:
      runtime_env:
        env_vars:
          RAY_worker_niceness: "0"
          RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
          RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
          RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
          RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S: "1"
          RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
          RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
    applications:
      - name: raysponse
        import_path: raysponse.deployments.graph:build
        args:
          retention_scope: store  # The database is this app's alone, and each new image brings a new cluster.
          models:
            - model: HuggingFaceTB/SmolLM3-3B
              device: cuda
              ray_actor_options: {num_gpus: 1}
              autoscaling: {min_replicas: 2, max_replicas: 8}
          # An ingress holds its clients' connections. A steady pod has one `steady`, so room for one.
          ingress:
            ray_actor_options: {num_cpus: 1, resources: {steady: 1}}
            autoscaling: {min_replicas: 2, max_replicas: 8}
          parser:
            ray_actor_options: {num_cpus: 1}
            autoscaling: {min_replicas: 2, max_replicas: 8}
        deployments:
          - name: parser
            max_replicas_per_node: 1  # Else a lost pod's parser moves in with the other, and the next loss takes both.
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token, secretName: raysponse-ray}
    gcsFaultToleranceOptions:  # A new head takes over from Redis, and the workers serve meanwhile.
      redisAddress: raysponse-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: raysponse-ray, key: redis_password}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: REGISTRY/raysponse:0.1.0  # Your build of configs/Dockerfile, here and below.
              envFrom:
                - secretRef: {name: raysponse}
              env:
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # The image's `all` would take other pods' GPUs.
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: steady
        replicas: 2
        minReplicas: 2
        maxReplicas: 10  # An update starts a quarter more ingresses before it stops any.
        resources: {steady: "1"}
        rayStartParams: {}
        template:
          spec:
            topologySpreadConstraints:
              - topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {ray.io/group: steady}
            containers:
              - name: ray-worker
                image: REGISTRY/raysponse:0.1.0
                envFrom:
                  - secretRef: {name: raysponse}
                env:
                  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "4", memory: 8Gi}
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            securityContext: {fsGroup: 100}  # The group of the image's user, which must write to the volume.
            containers:
              - name: ray-worker
                image: REGISTRY/raysponse:0.1.0
                envFrom:
                  - secretRef: {name: raysponse}
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: weights, mountPath: /cache}
            volumes:
              - name: weights  # A disk of the pod's own. With a ReadWriteMany claim, all pods would share one download.
                ephemeral:
                  volumeClaimTemplate:
                    spec:
                      accessModes: [ReadWriteOnce]
                      resources:
                        requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: raysponse-postgres
spec:
  clusterIP: None
  selector: {app: raysponse-postgres}
  ports:
    - port: 5432
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: raysponse-postgres
spec:
  serviceName: raysponse-postgres
  selector:
    matchLabels: {app: raysponse-postgres}
  template:
    metadata:
      labels: {app: raysponse-postgres}
    spec:
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: raysponse}
            - {name: PGDATA, value: /data/postgres}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: raysponse, key: POSTGRES_PASSWORD}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=raysponse]  # During its first setup it has no TCP.
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: raysponse-redis
spec:
  selector: {app: raysponse-redis}
  ports:
    - port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: raysponse-redis
spec:
  serviceName: raysponse-redis
  selector:
    matchLabels: {app: raysponse-redis}
  template:
    metadata:
      labels: {app: raysponse-redis}
    spec:
      containers:
        - name: redis
          image: redis:7.4
          args: [redis-server, --appendonly, "yes", --dir, /data, --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: raysponse-ray, key: redis_password}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
