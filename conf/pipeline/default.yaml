# Raise a stage's version whenever a change to the code changes what it writes.
stages:
  download:
    _target_: shardwright.stages.download.run
    survey: shardwright.stages.download.survey
    version: 3
    settings:
      source: ${model.source}
      revision: ${model.revision}
  convert:
    _target_: shardwright.stages.convert.run
    survey: shardwright.stages.convert.survey
    version: 5
    needs: [download]
    settings:
      adapter: ${model.adapter}
      dtype: ${model.dtype}
      rope_theta: ${model.rope_theta}
      rope_scaling: ${model.rope_scaling}
      vocab_size: ${model.vocab_size}
      overrides: ${model.overrides}
  quantize:
    _target_: shardwright.stages.quantize.run
    survey: shardwright.stages.quantize.survey
    version: 3
    needs: [convert]
    settings:
      recipe: ${quantize}
      device: ${device}
  shard:
    _target_: shardwright.stages.shard.run
    survey: shardwright.stages.shard.survey
    version: 2
    needs: [convert, quantize]
    settings:
      tp: ${parallel.tp}
      pp: ${parallel.pp}
  build:
    _target_: shardwright.stages.build.run
    survey: shardwright.stages.build.survey
    version: 3
    needs: [convert, quantize, shard]
    settings:
      backend: ${backend.name}
      device: ${device}
      gpu: ${gpu}
      parallel: ${parallel}
      limits: ${limits}
      gpu_fraction: ${memory.gpu_fraction}
  validate:
    _target_: shardwright.stages.validate.run
    survey: shardwright.stages.validate.survey
    version: 4
    needs: [convert, quantize, shard, build]
    files: ["${validate.text}"]
    settings:
      device: ${device}
      checks: ${validate}
  benchmark:
    _target_: shardwright.stages.benchmark.run
    survey: shardwright.stages.benchmark.survey
    version: 3
    needs: [convert, shard, build, validate]
    settings:
      device: ${device}
      sweep: ${benchmark}
