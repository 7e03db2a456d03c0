# DeepSeek-V2-Lite: 16 billion parameters, latent attention and experts, in the terms of config.json.
model_type: deepseek_v2
num_hidden_layers: 27
hidden_size: 2048
intermediate_size: 10944
num_attention_heads: 16
q_lora_rank: null
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
first_k_dense_replace: 1
n_routed_experts: 64
n_shared_experts: 2
num_experts_per_tok: 6
moe_intermediate_size: 1408
vocab_size: 102400
max_position_embeddings: 32768
