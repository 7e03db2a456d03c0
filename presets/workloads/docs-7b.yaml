# Summaries of a few long documents.
shape: 7b
num_prompts: 8
input_len: 32000
output_len: 256
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_prompts: 3  # enough for `auto` to read them sparsely
warm_up_len: 40
repeats: 1
