# Qwen3.5's text model of 9 billion parameters, in the terms of config.json. Of each four layers,
# three are recurrent.
model_type: qwen3_5_text
num_hidden_layers: 32
hidden_size: 4096
intermediate_size: 12288
num_attention_heads: 16
num_key_value_heads: 4
head_dim: 256
linear_num_key_heads: 16
linear_num_value_heads: 32
vocab_size: 248320
max_position_embeddings: 131072
rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25}
