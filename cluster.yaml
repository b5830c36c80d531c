# An autoscaling GPU cluster on AWS. docs/clusters.md says how to use it.
cluster_name: shiftdet
max_workers: 16
upscaling_speed: 16
idle_timeout_minutes: 5

# Ray's security group admits SSH from anywhere, and all else from the cluster's own machines only.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: true  # `ray down` stops the head and keeps its disk, with the data and runs
auth: {ssh_user: ubuntu}
auth_mode: token  # `ray up` makes a token in ~/.ray and copies it to each machine

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it drives the runs, serves the storage and draws the report
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeType: gp3, VolumeSize: 2000, Throughput: 500, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge  # one L40S, and memory enough to cache a benchmark's images
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeType: gp3, VolumeSize: 150, Encrypted: true}

# Run `ray up` from the top of the checkout. Naming the parts keeps your data and runs off the list.
# A folder named ~/shiftdet would hide the package from the scripts that `ray submit` puts beside it.
file_mounts:
  ~/shiftdet-code/.python-version: .python-version
  ~/shiftdet-code/LICENSE: LICENSE
  ~/shiftdet-code/README.md: README.md
  ~/shiftdet-code/pyproject.toml: pyproject.toml
  ~/shiftdet-code/models: models
  ~/shiftdet-code/pipelines: pipelines
  ~/shiftdet-code/search_spaces: search_spaces
  ~/shiftdet-code/src: src
  ~/shiftdet-code/studies: studies
rsync_exclude: [__pycache__]

setup_commands:
  - cloud-init status --wait || true
  - sudo add-apt-repository -yn ppa:deadsnakes/ppa  # Ubuntu 24.04's own Python is too old
  - sudo apt-get -q -o DPkg::Lock::Timeout=600 update
  - sudo apt-get -qy -o DPkg::Lock::Timeout=600 install python3.14-venv python3.14-dev nfs-common
  - sudo install -d -o ubuntu -g ubuntu /shared
head_setup_commands:
  - sudo apt-get -qy -o DPkg::Lock::Timeout=600 install nfs-kernel-server
  - echo '/shared *(rw,sync,no_subtree_check)' | sudo tee /etc/exports && sudo exportfs -ra
  - bash ~/shiftdet-code/pipelines/node.sh install head /shared SHIFTDET_PRESET=full
  - mkdir -p /shared/data
worker_setup_commands:
  - &mount mountpoint -q /shared || sudo mount -t nfs4 -o lookupcache=positive,actimeo=1 "$RAY_HEAD_IP:/shared" /shared
  - bash ~/shiftdet-code/pipelines/node.sh install worker /shared

head_start_ray_commands:
  # Workers get the head's own image. Ray's role for the head may not read the parameter above.
  - sed -i "s|[r]esolve:ssm:[a-z0-9_./-]*|$(cloud-init query -f '{{ds.meta_data.ami_id}}')|g" ~/ray_bootstrap_config.yaml
  - bash ~/shiftdet-code/pipelines/node.sh start head
worker_start_ray_commands:
  - *mount
  - bash ~/shiftdet-code/pipelines/node.sh start worker
