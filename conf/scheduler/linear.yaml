_target_: trainprep.schedules.linear
warmup: null  # steps, or below 1 a share of all steps
floor: null  # the last rate, as a share of the peak
