# A small run.
shape: 7b
num_prompts: 8
input_len: 512
output_len: 1024
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_len: 40
repeats: 1
