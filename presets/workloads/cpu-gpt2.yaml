model: openai-community/gpt2
num_prompts: 32
input_len: [16, 128]
output_len: [16, 128]
sampling: {temperature: 0}
warm_up_len: 2
repeats: 2
