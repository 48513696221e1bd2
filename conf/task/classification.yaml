_target_: trainprep.tasks.Classification
label_smoothing: null
output: null
