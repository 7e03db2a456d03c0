# A Qwen3 with experts: 30 billion parameters, of which a token uses 3, in the terms of config.json.
model_type: qwen3_moe
num_hidden_layers: 48
hidden_size: 2048
intermediate_size: 6144
num_attention_heads: 32
num_key_value_heads: 4
head_dim: 128
num_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 768
norm_topk_prob: true
vocab_size: 151936
tie_word_embeddings: false
max_position_embeddings: 32768
rope_theta: 1000000.0
