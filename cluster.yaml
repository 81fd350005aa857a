# For `ray up cluster.yaml`, run in a clone after `pip wheel --no-deps --wheel-dir dist .`; docs/cluster.md has the rest.
cluster_name: redraft
max_workers: 16
idle_timeout_minutes: 2
upscaling_speed: 4.0
auth_mode: token # `ray up` makes ~/.ray/auth_token if there is none, and sends it to every node

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # spot instances can't be stopped

auth:
  ssh_user: ubuntu

docker:
  container_name: redraft
  head_image: rayproject/ray:2.61.0-py311-cpu
  # Unlike the CPU image, this one has gcc. Its own CUDA isn't used, since torch brings one.
  worker_image: rayproject/ray:2.61.0-py311-gpu
  worker_run_options: [--gpus=all] # Ray passes the GPUs on only if Docker lists NVIDIA's runtime

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # keeps the model off it
    node_config:
      InstanceType: m6i.xlarge
      # EC2 resolves this to the region's newest Deep Learning Base AMI, with Docker and NVIDIA's driver.
      # Ray's default is an image of 2023, and torch needs driver 580 or later.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: redraft-head} # roles, so that no key stands in this file
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6e.xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: redraft-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}

file_mounts:
  ~/dist: ./dist
rsync_exclude: ["*.tar.gz"] # a source archive holds all that git doesn't ignore, your documents too

setup_commands:
  # The autoscaler's boto3 and s3fs's aiobotocore each pin botocore, so one command installs both. aiobotocore
  # stands first, or pip would keep the newest boto3 and search in vain for an s3fs that fits.
  - >-
    pip install "ray[default]==2.61.0" torch==2.13.0 transformers==5.27.1 aiobotocore boto3
    "$HOME/dist/redraft-0.1.0-py3-none-any.whl[s3,fp8]"
head_setup_commands: [] # Ray's default installs boto3 by itself
worker_setup_commands:
  # Triton compiles against Python's headers, so a node that can't must not join.
  - echo '#include <Python.h>' | gcc -fsyntax-only -x c $(python3-config --includes) -

head_start_ray_commands:
  - ray stop
  # With usage statistics off, Ray still sends one report, so that goes nowhere.
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
