# Evaluation or labelling: every row starts with the same examples.
shape: 7b
num_prompts: 1024
prefix_len: 2000
input_len: 100
output_len: 200
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_prompts: 128
warm_up_len: 40
repeats: 1
