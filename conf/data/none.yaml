# @package _global_
data: null
