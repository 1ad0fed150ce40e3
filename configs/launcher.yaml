# A cluster on AWS for `ray up`, with spot GPU workers. See docs/cluster.md.
cluster_name: raysponse
max_workers: 11
idle_timeout_minutes: 10
auth_mode: token  # `ray up` copies this machine's token to every node.

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/raysponse:0.1.0  # Your build of configs/Dockerfile.
  container_name: raysponse
  run_options:  # The launcher removes a container that stops. These volumes stay.
    - --volume raysponse-cache:/cache
    - --volume raysponse-data:/data
    - --ulimit nofile=65536:65536

file_mounts:
  ~/raysponse-secrets: ~/raysponse-secrets

head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image AMI_ID  # With Docker and NVIDIA's driver 580 or later. Ray's default is too old for torch.
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
    resources: {CPU: 8, steady: 1}
  steady:  # For more ingresses.
    min_workers: 1
    max_workers: 3
    node_config:
      InstanceType: m7i.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
    resources: {CPU: 4, steady: 1}
  gpu:
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk
    resources: {CPU: 8, GPU: 1}

# These run on each machine before it pulls the image: log in to a private registry here.
initialization_commands: []
# The image has everything, and Ray's defaults would install packages.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    source ~/raysponse-secrets/env &&
    ray start --head --port=6379 --metrics-export-port=8080 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - source ~/raysponse-secrets/env && ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
