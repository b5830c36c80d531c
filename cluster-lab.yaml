# A cluster of your own machines. docs/clusters.md says what they need.
# Change the addresses, the user, the key, and /shared to a folder that they all mount.
cluster_name: shiftdet-lab

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: shiftdet
  ssh_private_key: ~/.ssh/shiftdet  # Ray copies it to the head, so make one for this purpose
auth_mode: token  # `ray up` makes a token in ~/.ray and copies it to each machine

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

head_setup_commands:
  - bash ~/shiftdet-code/pipelines/node.sh install head /shared SHIFTDET_PRESET=full
worker_setup_commands:
  - bash ~/shiftdet-code/pipelines/node.sh install worker /shared

head_start_ray_commands:
  - bash ~/shiftdet-code/pipelines/node.sh start head
worker_start_ray_commands:
  - bash ~/shiftdet-code/pipelines/node.sh start worker
