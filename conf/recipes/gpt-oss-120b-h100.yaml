# gpt-oss-120b on one H100, with its experts in the MXFP4 that they are published in.
gpu: h100-80gb
limits: {max_batch_size: 64, max_seq_len: 32768}
model:
  source: openai/gpt-oss-120b
  config:  # lets `plan` work with no network. The other keys have this model's values by default
    model_type: gpt_oss
    quantization_config:
      quant_method: mxfp4
      modules_to_not_convert: ["model.layers.*.self_attn", lm_head]
