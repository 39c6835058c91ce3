# A 70B Llama in float16 on four A100s: four requests of 98,000 tokens in and 4,096 out.
# Add model.source=<your checkpoint>.
gpu: a100-80gb
parallel: {tp: 4}
limits: {max_batch_size: 4, max_seq_len: 102096}
model:
  dtype: float16
  rope_theta: 500000
  rope_scaling: {rope_type: dynamic, factor: 4}
  config:  # lets `plan` work with no files
    model_type: llama
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    vocab_size: 39424
    max_position_embeddings: 8192
