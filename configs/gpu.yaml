# Two models on a cluster that starts with no GPU node: `serve deploy configs/gpu.yaml`. It has not run on GPUs.
http_options: {host: 127.0.0.1, port: 8000}  # 0.0.0.0 needs RAYSPONSE_API_KEY on the head node.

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
      parser:
        autoscaling: {min_replicas: 2}
    deployments:
      - name: ingress
        user_config:  # Deploying a change here restarts nothing.
          defaults:
            HuggingFaceTB/SmolLM3-3B: {max_output_tokens: 8192}
