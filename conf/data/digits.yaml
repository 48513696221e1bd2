# 1,797 handwritten digits of 8 x 8 pixels, from scikit-learn: the extra [digits].
# By E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits",
# UCI Machine Learning Repository.
_target_: trainprep.data.digits
flat: true  # 64 values; false gives 1 x 8 x 8
val_fraction: 0.2
