_target_: trainprep.tasks.CausalLM
label_smoothing: null
output: null
