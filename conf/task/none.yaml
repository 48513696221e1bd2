# @package _global_
task: null
