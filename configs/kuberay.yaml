# Raysponse on Kubernetes, with GPU workers and PostgreSQL. See docs/cluster.md. It has not run on a cluster.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raysponse
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}  # The secret holds the API key that this needs.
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
          # An ingress holds its clients' connections, so it stays off the nodes that get preempted.
          ingress:
            ray_actor_options: {num_cpus: 1, resources: {steady: 1}}
            autoscaling: {min_replicas: 2, max_replicas: 8}
          parser:
            ray_actor_options: {num_cpus: 1}
            autoscaling: {min_replicas: 2, max_replicas: 8}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: raysponse:0.1.0  # Your build of configs/Dockerfile, here and below.
              envFrom:
                - secretRef: {name: raysponse}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: steady
        minReplicas: 1
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"steady\": 4}"'
        template:
          metadata:
            labels: {app: raysponse-steady}
          spec:
            containers:
              - name: ray-worker
                image: raysponse:0.1.0
                envFrom:
                  - secretRef: {name: raysponse}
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
            containers:
              - name: ray-worker
                image: raysponse:0.1.0
                envFrom:
                  - secretRef: {name: raysponse}
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
---
# KubeRay's own service also sends clients through the proxies on GPU pods, where a preemption would cut them off.
apiVersion: v1
kind: Service
metadata:
  name: raysponse-api
spec:
  selector: {app: raysponse-steady, ray.io/serve: "true"}
  ports:
    - port: 8000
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
              command: [pg_isready, --username=raysponse]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
