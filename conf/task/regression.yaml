_target_: trainprep.tasks.Regression
loss: null  # mse, l1 or huber
output: null
