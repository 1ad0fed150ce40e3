# Run with `raysponse serve --config serve_config.yaml` or `serve run serve_config.yaml`.
# Every key is described in docs/configuration.md.
http_options:
  host: 127.0.0.1
  port: 8000

# Under Ray's own commands, these make Serve's proxies as fast as they are under `raysponse serve`.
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
        - model: ibm-granite/granite-4.0-350m  # Calls tools. A request that names no model gets the first.
          autoscaling: {min_replicas: 1}
        - model: HuggingFaceTB/SmolLM2-360M-Instruct  # Starts on its first request.
          autoscaling: {min_replicas: 0, downscale_to_zero_delay_s: 900}
        - model: HuggingFaceTB/SmolLM3-3B  # Reasons and calls tools. Starts on its first request.
          autoscaling: {min_replicas: 0, downscale_to_zero_delay_s: 900}
        - model: sentence-transformers/all-MiniLM-L6-v2  # Embeds. Starts on its first request.
          task: embed
          device: cpu  # So that it takes no share of a GPU.
          autoscaling: {min_replicas: 0, downscale_to_zero_delay_s: 900}
      ingress:
        autoscaling: {min_replicas: 1, max_replicas: 4}
      parser:
        autoscaling: {min_replicas: 1, max_replicas: 4}
