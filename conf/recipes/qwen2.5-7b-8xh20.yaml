# Four replicas of Qwen2.5-7B on eight H20s, each sampling 1,024 requests at once.
gpu: h20-96gb
parallel: {tp: 2, dp: 4}
limits: {max_batch_size: 1024}
model:
  source: Qwen/Qwen2.5-7B-Instruct
  config:  # lets `plan` work with no network
    model_type: qwen2
    hidden_size: 3584
    intermediate_size: 18944
    num_hidden_layers: 28
    num_attention_heads: 28
    num_key_value_heads: 4
    vocab_size: 152064
