# 64 questions on each of 4 documents.
shape: 7b
num_prompts: 256
num_prefixes: 4
prefix_len: 32000
input_len: 64
output_len: 256
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_prompts: 128
warm_up_len: 40
repeats: 1
