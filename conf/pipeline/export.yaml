# A Hugging Face checkpoint in place of an engine.
defaults:
  - default

stages:
  shard: null
  build: null
  validate: null
  benchmark: null
  export:
    _target_: shardwright.stages.export.run
    version: 2
    needs: [convert, quantize]
