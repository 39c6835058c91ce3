defaults:
  - _self_
  - quantize: none
  - backend: torch
  - gpu: local
  - launcher: mpi
  - pipeline: default

model:
  source: null        # a Hub id or a folder
  revision: null
  adapter: null       # a PEFT adapter to merge: a folder, or a Hub id with an optional @REVISION
  dtype: auto
  rope_theta: null
  rope_scaling: null
  vocab_size: null
  overrides: {}       # values that replace the config's, or inferred ones
  config: null        # the contents of a config.json, for `plan` without a local source

quantize:
  group_size: null
  ignore: []          # patterns such as "*.down" or "layer-000.*"
  head: false
  calibration: null   # text, JSON Lines or Parquet: a path, or hf://datasets/OWNER/NAME/FILE
  column: null
  window: null        # 512 tokens, or 2048 for a model at least 2048 wide
  windows: null       # 32, or 128

parallel: {tp: 1, pp: 1, dp: 1}
device: auto

limits:
  max_batch_size: 256
  max_seq_len: null   # the model's own, up to 8192
  max_batch_tokens: 8192
  kv_dtype: auto

memory:
  host: null          # what is available
  gpu_fraction: 0.92  # of what is free

validate:
  text: null          # text, JSON Lines or Parquet: a path, or hf://datasets/OWNER/NAME/FILE
  column: null
  window: 512
  windows: 16
  max_length: 20480   # of the sequence that passes each sliding window and trained length
  max_kl: 1.0

benchmark:
  batch_sizes: null
  lengths: null

until: null
force: []
store: ${oc.env:SHARDWRIGHT_STORE,null}
output: null

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  job:
    name: shardwright
    chdir: false
  job_logging:
    formatters:
      bare: {format: "%(message)s"}
    handlers:
      console: {stream: "ext://sys.stderr", level: WARNING, formatter: bare}
  hydra_logging:
    handlers:
      console: {stream: "ext://sys.stderr"}
