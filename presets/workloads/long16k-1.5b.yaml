# Extraction from many documents.
shape: 1.5b
num_prompts: 128
input_len: 16000
output_len: 128
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_prompts: 8  # enough for `auto` to read them sparsely
warm_up_len: 40
repeats: 1
