# Two models on the cluster of configs/launcher.yaml, or on your own machines. See docs/cluster.md.
http_options: {host: 0.0.0.0, port: 8000}  # This needs RAYSPONSE_API_KEY on the head node.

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
      models:
        - model: HuggingFaceTB/SmolLM3-3B
          device: cuda
          ray_actor_options: {num_gpus: 1}
          autoscaling: {min_replicas: 2, max_replicas: 6}
        - model: HuggingFaceTB/SmolLM2-360M-Instruct
          device: cuda
          ray_actor_options: {num_gpus: 0.25}
          autoscaling: {min_replicas: 0, max_replicas: 4}
      # An ingress holds its clients' connections. A node that is never preempted has one `steady`, so room for one.
      ingress:
        ray_actor_options: {resources: {steady: 1}}
        autoscaling: {min_replicas: 2, max_replicas: 4}
      parser:
        ray_actor_options: {num_cpus: 0.5}
        autoscaling: {min_replicas: 2, max_replicas: 4}
    deployments:
      - name: parser
        max_replicas_per_node: 1  # Else a lost node's parser moves in with the other, and the next loss takes both.
        max_surge_percent: 0
      - name: ingress
        max_surge_percent: 0  # An update replaces one ingress at a time, and needs no spare node.
        user_config:  # Deploying a change here restarts nothing.
          defaults:
            HuggingFaceTB/SmolLM3-3B: {max_output_tokens: 8192}
