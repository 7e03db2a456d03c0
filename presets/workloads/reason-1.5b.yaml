shape: 1.5b
num_prompts: 128
input_len: 256
output_len: 12288
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_len: 2560  # long enough for `auto` to turn sparse, and rectify
repeats: 1
