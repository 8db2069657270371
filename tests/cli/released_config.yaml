source: tests/cli/cli_project.py:Everything
module:
  size: 3
  hub:
    api_key: '***'
    retries: 3
  name: 'off'
  kind: LARGE
  folder: data
  sizes:
  - 1
  - 2
  password: null
optimizer:
  class_path: adamw
  init_args:
    weight_decay: 0.01
schedule:
  class_path: Cosine
  init_args:
    peak: 0.01
    warmup: 5
update: null
callbacks:
- CSVLog
- class_path: EarlyStopping
  init_args:
    patience: 5
accelerator: auto
devices: auto
precision: null
compile: auto
max_epochs: null
max_steps: null
max_time: null
steps_per_epoch: null
batch_size: null
shuffle: true
accumulate: 1
clip_norm: null
lazy_embeddings: false
max_bad_steps: 0
spike_factor: null
seed: null
run_dir: null
log_every: 100
validate_every: 1 epoch
validate_on:
- val
validation_steps: null
checkpoint_every: 5 min
keep_checkpoints: 3
progress: true
workers: 1
