# For `ray up cluster.yaml`, run in a clone after `pip wheel --no-deps --wheel-dir dist .`; docs/cluster.md has the rest.
cluster_name: redraft
max_workers: 16
idle_timeout_minutes: 2
upscaling_speed: 4.0

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # spot instances can't be stopped

auth:
  ssh_user: ubuntu

docker:
  container_name: redraft
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # keeps the model off it
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: redraft-head} # roles, so that no key stands in this file
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6e.xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: redraft-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}

file_mounts:
  ~/dist: ./dist

setup_commands:
  - pip install "ray[default]==2.61.0" torch==2.13.0 transformers==5.27.1 "$HOME/dist/redraft-0.1.0-py3-none-any.whl[s3]"
head_setup_commands:
  - pip install "boto3>=1.34,<2"
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
