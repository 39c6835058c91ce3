# DeepSeek V3 on eight H200s, in the block FP8 that it is published in.
# model.source=deepseek-ai/DeepSeek-R1 has the same shapes.
gpu: h200
parallel: {tp: 8}
limits: {max_batch_size: 128, max_seq_len: 65536}
model:
  source: deepseek-ai/DeepSeek-V3
  config:  # lets `plan` work with no network. The other sizes are this model's by default
    model_type: deepseek_v3
    max_position_embeddings: 163840
    quantization_config: {quant_method: fp8, activation_scheme: dynamic, weight_block_size: [128, 128]}
