# gpt-oss of 21 billion parameters, of which a token uses 3.6, in the terms of config.json. Its
# experts are in MXFP4, and every other layer sees only the last 128 tokens.
model_type: gpt_oss
num_hidden_layers: 24
hidden_size: 2880
intermediate_size: 2880
num_attention_heads: 64
num_key_value_heads: 8
head_dim: 64
sliding_window: 128
num_local_experts: 32
num_experts_per_tok: 4
swiglu_limit: 7.0
vocab_size: 201088
max_position_embeddings: 131072
quantization_config: {quant_method: mxfp4}
