# A large model over the eight GPUs of one machine: `serve deploy configs/vllm.yaml`.
# Every node needs `pip install 'raysponse[vllm]'`.
http_options: {host: 127.0.0.1, port: 8000}  # 0.0.0.0 needs RAYSPONSE_API_KEY on the head node.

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
