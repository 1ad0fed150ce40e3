# A large model over the eight GPUs of one machine: `serve deploy configs/vllm.yaml`.
# Every node needs `pip install 'raysponse[vllm]'`.
http_options: {host: 127.0.0.1, port: 8000}  # 0.0.0.0 needs RAYSPONSE_API_KEY on the head node.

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
      replica_wait_s: 1800  # Loading these weights takes a while.
      models:
        - model: Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
          engine: vllm
          device: cuda
          tensor_parallel: 8
          context_tokens: 131072
          vllm_args:
            enable_expert_parallel: true  # An expert's FP8 blocks don't divide by eight, so experts stay whole.
          autoscaling: {min_replicas: 1, max_replicas: 2}
